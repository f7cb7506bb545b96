"""Observers watch tokens and change none. This module declares them, without PyTorch or vLLM.

Another package adds one by naming its `ObserverDeclaration` in the entry point group
`ENTRY_POINTS`. A server offers it if `observers` in `--decoding-config` lists it.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt

from eaacd_vllm.declarations import OptionalPath, OptionalShare, OptionSet, installed
from eaacd_vllm.errors import UserError

ENTRY_POINTS = "eaacd_vllm.observers"
_ROLE = "(system|developer|tool|user|assistant)"
_Text = Annotated[str, Field(max_length=10_000, description="a text of up to 10,000 characters")]


@dataclass(frozen=True)
class ObserverDeclaration:
    name: str
    implementation: str  # "module:class", of an `observers.base.Observer`
    options: type[OptionSet] | None = None  # one is called `name`, and is "off" by default
    startup: type[OptionSet] | None = None  # options that only `--decoding-config` may set
    # Whether these values of `--decoding-config` offer it. Without this, `observers` must list it.
    offered_by: Callable[[Mapping[str, Any]], bool] | None = None
    how_to_offer: str = ""  # ends "NAME=report needs ..."

    def __post_init__(self) -> None:
        switch = self.options and self.options.model_fields.get(self.name)
        if self.options and getattr(switch, "default", None) != "off":
            raise UserError(f'The observer needs an option {self.name}, whose default is "off".')


class _Risk(OptionSet):
    risk: Literal["off", "report", "decline"] = "off"
    risk_threshold: OptionalShare = None
    risk_tool_calls: Literal["judge", "pass"] = "pass"
    decline_text: _Text = "I don't know."


class _RiskStartup(OptionSet):
    risk_model: OptionalPath = Field(
        default=None, description="the path of a file from `eaacd tune --risk`"
    )


class _Grounding(OptionSet):
    grounding: Literal["off", "report", "withhold", "decline"] = "off"
    grounding_threshold: OptionalShare = None
    grounding_roles: str = Field(
        default="system,developer,tool",
        pattern=rf"^({_ROLE}(,{_ROLE})*)?$",
        description="any of system, developer, tool, user and assistant, with commas between",
    )
    withheld_text: _Text = "Part of this answer was left out, since the sources do not support it."


class _GroundingStartup(OptionSet):
    grounding_checker: OptionalPath = Field(
        default=None, description="the path of a file from `eaacd tune --checker`"
    )
    grounding_model: OptionalPath = Field(default=None, description="the path of a probe's file")


class _TraceStartup(OptionSet):
    risk_layers: list[Annotated[StrictInt, Field(ge=0, lt=2**31)]] = Field(
        default=[], description="a list of layer numbers"
    )


_GROUNDING_KEYS = (*_Grounding.model_fields, *_GroundingStartup.model_fields)

BUILT_IN = (
    ObserverDeclaration(
        "trace",
        "eaacd_vllm.observers.trace:Trace",
        startup=_TraceStartup,
        offered_by=lambda _: True,
    ),
    ObserverDeclaration(
        "risk",
        "eaacd_vllm.observers.risk.observer:Risk",
        _Risk,
        _RiskStartup,
        offered_by=lambda config: config.get("risk_model") is not None,
        how_to_offer="a risk_model in --decoding-config; `eaacd tune --risk` fits one",
    ),
    ObserverDeclaration(
        "grounding",
        "eaacd_vllm.observers.grounding.observer:Grounding",
        _Grounding,
        _GroundingStartup,
        offered_by=lambda config: any(key in config for key in _GROUNDING_KEYS),
        how_to_offer='a grounding key in --decoding-config, even "grounding": "off"',
    ),
)


@functools.cache
def observer_declarations() -> dict[str, ObserverDeclaration]:
    """Every installed observer, by name."""
    return installed(BUILT_IN, ENTRY_POINTS, "an observer")
