"""A method from outside the package, added by the steps in docs/architecture.md and no others."""

from pydantic import Field

from eaacd_vllm.declarations import Declaration, OptionSet

ENTRY_POINTS = {"eaacd_vllm.methods": {"toy": "tests.support.toy:TOY"}}


class ToyOptions(OptionSet):
    toy_weight: float = Field(default=0.5, ge=0, le=10, description="a number from 0 to 10")
    toy_rank: int = Field(default=3, ge=1, le=4, description="a whole number from 1 to 4")


TOY = Declaration("toy", "tests.support.toy.method:Toy", ToyOptions, weak_rank="toy_rank")
