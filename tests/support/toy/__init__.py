"""A method and an observer from outside the package, added by the documented steps alone."""

from typing import Literal

from pydantic import Field

from eaacd_vllm.declarations import Declaration, OptionSet
from eaacd_vllm.observers import ObserverDeclaration

ENTRY_POINTS = {
    "eaacd_vllm.methods": {"toy": "tests.support.toy:TOY"},
    "eaacd_vllm.observers": {"gauge": "tests.support.toy:GAUGE"},
}


class ToyOptions(OptionSet):
    toy_weight: float = Field(default=0.5, ge=0, le=10, description="a number from 0 to 10")
    toy_rank: int = Field(default=3, ge=1, le=4, description="a whole number from 1 to 4")


TOY = Declaration("toy", "tests.support.toy.method:Toy", ToyOptions, weak_rank="toy_rank")


class GaugeOptions(OptionSet):
    gauge: Literal["off", "report"] = Field(default="off", description="off or report")


GAUGE = ObserverDeclaration("gauge", "tests.support.toy.observer:Gauge", GaugeOptions)
