"""What each method offers and needs; all else follows from this. Imports neither vLLM nor PyTorch.

Another package adds a method by naming its `Declaration` in the entry point group `ENTRY_POINTS`.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from eaacd_vllm.errors import UserError

ENTRY_POINTS = "eaacd_vllm.methods"
PLAIN = "plain"  # stock vLLM
DEFAULT = "eaacd"
MOST_GROUPS = 64
# Options meet float32 tensors, where a larger factor could overflow the logits.
_LARGE = 1e6
# A start-up option of this type may name a file or folder beside the configuration file.
PATH = "path"
OptionalPath = Annotated[str | None, PATH]

Factor = Annotated[float, Field(ge=0, le=_LARGE, description="a number from 0 to 1e6")]
OptionalShare = Annotated[float | None, Field(ge=0, le=1, description="a number from 0 to 1")]


class OptionSet(BaseModel):
    """Some options. Each needs a default. Unless it is a `Literal`, it also needs bounds, and a
    description that ends "KEY must be ..."."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans(cls, value: Any) -> Any:
        if isinstance(value, bool):  # else True would pass as 1
            raise ValueError
        return value


@dataclass(frozen=True)
class Declaration:
    name: str
    implementation: str  # "module:class", of a `methods.base.Method`
    options: type[OptionSet] | None = None  # each key begins with the name and "_"
    owns_prefix: bool = True  # an unknown key that begins so is a mistake, not another plugin's
    startup: type[OptionSet] | None = None  # options that only `--decoding-config` may set
    caps: Mapping[str, str] = field(default_factory=dict)  # option: the start-up one that bounds it
    always_offered: bool = False
    cutoff: float = 0.0  # the default `plausibility`
    grid: tuple[str, ...] = ()  # what `eaacd tune` tries by default, such as "eaacd:beta=2"
    traced: Mapping[str, Any] = field(default_factory=dict)  # options that a trace overrides

    # What it may ask of its `Rows`, besides the residual layers that its class lists.
    logits_only: bool = False  # it only projects its rows' own states, so any LM head will do
    experts: bool = False
    attention: bool = False
    shadow: str | None = None  # the option that holds query, reencode or none
    passage: bool = False  # without one, a request has nothing to contrast
    weak_rank: str | None = None  # the option that ranks the one expert of a weak routing
    amateur: str | None = None  # the start-up option that names a second model

    def __post_init__(self) -> None:
        if strays := [key for key in self.keys if not key.startswith(f"{self.name}_")]:
            raise UserError(f"The option {strays[0]} must begin with {self.name}_.")

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(self.options.model_fields) if self.options else ()

    @property
    def has_weak_model(self) -> bool:
        return bool(self.weak_rank or self.amateur)

    def shadow_of(self, options: OptionSet) -> str:
        return getattr(options, self.shadow) if self.shadow else "none"

    def rank_of(self, options: OptionSet) -> int:
        return getattr(options, self.weak_rank) if self.weak_rank else 0

    def cache_salt(self, options: OptionSet) -> str | None:
        """A cached block holds a second KV cache only if the same weak model filled it."""
        return f"{self.name}-{self.rank_of(options)}" if self.has_weak_model else None


class _Eaacd(OptionSet):
    eaacd_shadow: Literal["query", "reencode", "none"] = "query"
    eaacd_groups: int = Field(
        default=3, ge=2, le=MOST_GROUPS, description="a whole number from 2 to max_groups"
    )
    eaacd_beta: float = Field(
        default=3.0, gt=0, le=_LARGE, description="a number above 0, at most 1e6"
    )
    eaacd_threshold: OptionalShare = None
    eaacd_flatten: Literal["auto", "on", "off"] = "auto"
    eaacd_gates: Literal["group", "raw"] = "group"
    eaacd_experts: Literal["all", "routed"] = "all"
    eaacd_reliability: Literal["full", "confidence", "consistency", "router"] = "full"
    eaacd_entropies: Literal["needed", "always"] = "needed"
    eaacd_skip: Literal["on", "off"] = "on"
    eaacd_min_lambda: float = Field(default=0.0, ge=0, le=1, description="a number from 0 to 1")


class _EaacdStartup(OptionSet):
    max_groups: int = Field(
        default=8, ge=2, le=MOST_GROUPS, description=f"a whole number from 2 to {MOST_GROUPS}"
    )


class _Cad(OptionSet):
    cad_alpha: Annotated[float, Field(ge=0, le=_LARGE)] | Literal["adaptive"] = Field(
        default=0.5, description="a number from 0 to 1e6, or adaptive"
    )
    cad_shadow: Literal["query", "reencode"] = "query"
    cad_skip: Literal["on", "off"] = "off"


class _Cd(OptionSet):
    cd_temperature: float = Field(
        default=0.5, ge=1e-3, le=_LARGE, description="a number from 0.001 to 1e6"
    )


class _Dola(OptionSet):
    dola_layers: Literal["low", "high"] = "low"


class _End(OptionSet):
    end_lambda: Factor = 1.0


class _Scmoe(OptionSet):
    scmoe_beta: Factor = 0.5
    scmoe_rank: int = Field(
        default=2, ge=1, le=2**16, description="a whole number from 1 to the number of experts"
    )


BUILT_IN = (
    Declaration(PLAIN, "eaacd_vllm.methods.plain:Plain", always_offered=True, logits_only=True),
    Declaration(
        "temper",
        "eaacd_vllm.methods.plain:Temper",
        always_offered=True,
        grid=("temper",),
        logits_only=True,
    ),
    Declaration(
        "eaacd",
        "eaacd_vllm.methods.eaacd:Eaacd",
        _Eaacd,
        startup=_EaacdStartup,
        caps={"eaacd_groups": "max_groups"},
        grid=(*(f"eaacd:beta={beta}" for beta in (1, 2, 3, 5)), "eaacd:shadow=none"),
        traced={"eaacd_entropies": "always"},  # a trace reports T_j itself, not just the winner
        experts=True,
        attention=True,
        shadow="eaacd_shadow",
    ),
    Declaration(
        "cad",
        "eaacd_vllm.methods.cad:ContextAware",
        _Cad,
        grid=tuple(f"cad:alpha={alpha}" for alpha in (0.25, 0.5, 1, "adaptive")),
        shadow="cad_shadow",
        passage=True,
    ),
    Declaration(
        "cd",
        "eaacd_vllm.methods.cd:ContrastiveDecoding",
        _Cd,
        cutoff=0.1,
        grid=("cd:temperature=0.5", "cd:temperature=1"),
        amateur="cd_amateur",
    ),
    Declaration(
        "dola",
        "eaacd_vllm.methods.dola:Dola",
        _Dola,
        cutoff=0.1,
        grid=("dola:layers=low", "dola:layers=high"),
    ),
    Declaration(
        "end",
        "eaacd_vllm.methods.end:End",
        _End,
        owns_prefix=False,  # an ordinary word
        cutoff=0.01,
        grid=("end:lambda=0.5", "end:lambda=1"),
    ),
    Declaration(
        "scmoe",
        "eaacd_vllm.methods.scmoe:Scmoe",
        _Scmoe,
        cutoff=0.1,
        grid=("scmoe:beta=0.1", "scmoe:beta=0.5"),
        weak_rank="scmoe_rank",
    ),
)


def installed(built_in: Iterable[Any], group: str, kind: str) -> dict[str, Any]:
    """By name: our declarations, and those that other packages list in this entry point group."""
    found = {declared.name: declared for declared in built_in}
    for entry in entry_points(group=group):
        declared = entry.load()
        if found.setdefault(declared.name, declared) is not declared:
            raise UserError(f"{entry.value} declares {declared.name}, which is already {kind}.")
    return found


@functools.cache
def declarations() -> dict[str, Declaration]:
    """Every installed method, by name."""
    return installed(BUILT_IN, ENTRY_POINTS, "a method")
