"""Every option, with its type, range and default. Imports neither vLLM nor PyTorch."""

import difflib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from eaacd_vllm.errors import UserError

MethodName = Literal["plain", "temper", "eaacd", "cd", "dola", "end", "scmoe"]
METHOD_NAMES: tuple[str, ...] = get_args(MethodName)
ALWAYS_OFFERED = ("plain", "temper")
CONFIG_VERSION = 1

_DEFAULT_PLAUSIBILITY = {"cd": 0.1, "dola": 0.1, "end": 0.01, "scmoe": 0.1}
# Options meet float32 tensors, where a larger factor could overflow the logits.
_LARGE = 1e6


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans(cls, value: Any) -> Any:
        return str(value) if isinstance(value, bool) else value  # else True would pass as 1


class Options(_Strict):
    """What a request may set. Each description completes "KEY must be ..."."""

    decoding: MethodName = Field(default="eaacd", description=f"one of {', '.join(METHOD_NAMES)}")
    plausibility: float | None = Field(default=None, ge=0, le=1, description="a number from 0 to 1")
    score_from: int = Field(default=0, ge=0, lt=2**31, description="a token index, 0 or more")

    eaacd_shadow: Literal["query", "reencode", "none"] = Field(
        default="query", description="query, reencode or none"
    )
    eaacd_groups: int = Field(default=3, ge=2, description="a whole number from 2 to max_groups")
    eaacd_beta: float = Field(
        default=3.0, gt=0, le=_LARGE, description="a number above 0, at most 1e6"
    )
    eaacd_threshold: float | None = Field(
        default=None, ge=0, le=1, description="a number from 0 to 1"
    )
    eaacd_gates: Literal["group", "raw"] = Field(default="group", description="group or raw")
    eaacd_experts: Literal["all", "routed"] = Field(default="all", description="all or routed")
    eaacd_reliability: Literal["full", "confidence", "consistency", "router"] = Field(
        default="full", description="full, confidence, consistency or router"
    )
    eaacd_entropies: Literal["needed", "always"] = Field(
        default="needed", description="needed or always"
    )

    cd_temperature: float = Field(
        default=0.5, ge=1e-3, le=_LARGE, description="a number from 0.001 to 1e6"
    )
    dola_layers: Literal["low", "high"] = Field(default="low", description="low or high")
    end_lambda: float = Field(default=1.0, ge=0, le=_LARGE, description="a number from 0 to 1e6")
    scmoe_beta: float = Field(default=0.5, ge=0, le=_LARGE, description="a number from 0 to 1e6")
    scmoe_rank: int = Field(
        default=2, ge=1, description="a whole number from 1 to the number of experts"
    )

    @property
    def cutoff(self) -> float:
        """`plausibility`, or the method's own default where it is unset."""
        if self.plausibility is not None:
            return self.plausibility
        return _DEFAULT_PLAUSIBILITY.get(self.decoding, 0.0)


class StartupOptions(_Strict):
    """What loads or sizes something, so only `--decoding-config` may set it."""

    cd_amateur: str | None = Field(default=None, description="a model name or path")
    risk_model: str | None = Field(
        default=None, description="the path of a file from `eaacd tune --risk`"
    )
    max_groups: int = Field(default=8, ge=2, le=64, description="a whole number from 2 to 64")
    max_reencode_len: int = Field(default=2048, ge=1, description="a whole number above 0")
    max_reencode_tokens: int = Field(default=262_144, ge=1, description="a whole number above 0")


_KEYS = (*Options.model_fields, *StartupOptions.model_fields)
_OUR_PREFIXES = ("eaacd", "cd_", "dola_", "scmoe_")
_Model = TypeVar("_Model", bound=_Strict)


def _validated(model: type[_Model], values: Mapping[str, Any]) -> _Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
    if key in model.model_fields:
        allowed = model.model_fields[key].description
        raise UserError(f"{key} must be {allowed}, not {values[key]!r:.80}.")
    if key in StartupOptions.model_fields:
        raise UserError(f"{key} is set at start-up only, in --decoding-config.")
    close = difflib.get_close_matches(key[:80], _KEYS, n=1)
    hint = f" (did you mean {close[0]}?)" if close else ""
    raise UserError(
        f"Unknown option {key!r:.80}{hint}; the options are {', '.join(Options.model_fields)}."
    )


def parse_options(values: Mapping[str, Any]) -> Options:
    """Validate per-request options, or raise `UserError` naming the key at fault."""
    return _validated(Options, values)


def our_keys(xargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """The part of `vllm_xargs` meant for us, misspellings included; the rest is other plugins'."""
    return {
        key: value
        for key, value in (xargs or {}).items()
        if str(key).lower() in _KEYS or str(key).lower().startswith(_OUR_PREFIXES)
    }


class ServerOptions(BaseModel):
    """`--decoding` and `--decoding-config`, validated."""

    model_config = ConfigDict(frozen=True)

    methods: tuple[str, ...]
    defaults: Options
    startup: StartupOptions

    def for_request(self, xargs: Mapping[str, Any] | None) -> Options:
        """A request's options: its own keys over the server's defaults."""
        asked = our_keys(xargs)
        if not asked and self.defaults.decoding != "plain":
            return self.defaults
        values = self.defaults.model_dump() | asked
        if values["decoding"] not in self.methods:
            raise UserError(
                f"decoding must be one of {', '.join(self.methods)} on this server, "
                f"not {values['decoding']!r:.80}; --decoding lists what is offered."
            )
        if values["decoding"] == "plain":  # stock vLLM, whatever the server's cut-off
            values["plausibility"] = asked.get("plausibility")
        options = parse_options(values)
        if options.eaacd_groups > self.startup.max_groups:
            raise UserError(
                f"eaacd_groups must be from 2 to max_groups ({self.startup.max_groups}), "
                f"not {options.eaacd_groups}."
            )
        return options


def _read_config(config: str | Path | Mapping[str, Any] | None) -> dict[str, Any]:
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    try:
        inline = str(config).lstrip().startswith(("{", "["))
        values = json.loads(str(config) if inline else Path(config).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f"--decoding-config must be a JSON object or the path of one: {error}."
        ) from None
    if not isinstance(values, dict):
        raise UserError("--decoding-config must be a JSON object of options.")
    return values


def parse_server_options(
    decoding: str | Sequence[str], config: str | Path | Mapping[str, Any] | None = None
) -> ServerOptions:
    """Validate the two flags. `config` is a mapping, JSON text or the path of a JSON file."""
    listed = decoding if isinstance(decoding, str) else ",".join(decoding)
    names = [name.strip() for name in listed.split(",")]
    for name in names:
        if name not in METHOD_NAMES:
            raise UserError(f"--decoding takes any of {', '.join(METHOD_NAMES)}, not {name!r}.")

    values = _read_config(config)
    if str(version := values.pop("version", CONFIG_VERSION)) != str(CONFIG_VERSION):
        raise UserError(
            f"--decoding-config has version {version!r}; this release reads {CONFIG_VERSION}."
        )
    startup = _validated(
        StartupOptions,
        {key: values.pop(key) for key in StartupOptions.model_fields if key in values},
    )
    if ("cd" in names) != (startup.cd_amateur is not None):
        raise UserError("--decoding cd and cd_amateur in --decoding-config need each other.")

    groups = min(Options().eaacd_groups, startup.max_groups)
    server = ServerOptions(
        methods=tuple(dict.fromkeys([*names, *ALWAYS_OFFERED])),
        defaults=parse_options({"decoding": names[0], "eaacd_groups": groups} | values),
        startup=startup,
    )
    server.for_request(values)  # the defaults obey the limits that a request does
    return server
