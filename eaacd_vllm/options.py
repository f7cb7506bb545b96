"""Reads and validates the options that methods declare. Imports neither vLLM nor PyTorch."""

import difflib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from eaacd_vllm.declarations import MOST_GROUPS, PLAIN, Declaration, OptionSet, declarations
from eaacd_vllm.errors import UserError

METHOD_NAMES: tuple[str, ...] = tuple(declarations())
MethodName: Any = Literal[METHOD_NAMES]
ALWAYS_OFFERED = (PLAIN, "temper")
CONFIG_VERSION = 1

_DECLARED = declarations().values()


class _Shared(OptionSet):
    decoding: MethodName = Field(default="eaacd", description=f"one of {', '.join(METHOD_NAMES)}")
    plausibility: float | None = Field(default=None, ge=0, le=1, description="a number from 0 to 1")
    score_from: int = Field(default=0, ge=0, lt=2**31, description="a token index, 0 or more")


class Options(*(d.options for d in reversed(_DECLARED) if d.options), _Shared):  # type: ignore[misc]
    """What a request may set."""

    @property
    def declaration(self) -> Declaration:
        return declarations()[self.decoding]

    @property
    def cutoff(self) -> float:
        """`plausibility`, or the method's own default where it is unset."""
        return self.declaration.cutoff if self.plausibility is None else self.plausibility


_AMATEUR: Any = (str | None, Field(default=None, description="a model name or path"))
_Amateurs: Any = create_model(
    "_Amateurs", __base__=OptionSet, **{d.amateur: _AMATEUR for d in _DECLARED if d.amateur}
)


class StartupOptions(_Amateurs):
    """What loads or sizes something, so only `--decoding-config` may set it."""

    risk_model: str | None = Field(
        default=None, description="the path of a file from `eaacd tune --risk`"
    )
    max_groups: int = Field(
        default=8, ge=2, le=MOST_GROUPS, description=f"a whole number from 2 to {MOST_GROUPS}"
    )
    max_reencode_len: int = Field(default=2048, ge=1, description="a whole number above 0")
    max_reencode_tokens: int = Field(default=262_144, ge=1, description="a whole number above 0")


_KEYS = (*Options.model_fields, *StartupOptions.model_fields)
# Not `end_`, which begins ordinary words that other plugins may use.
_OUR_PREFIXES = ("eaacd", *(f"{d.name}_" for d in _DECLARED if d.options and d.name != "end"))
_Model = TypeVar("_Model", bound=OptionSet)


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

    @property
    def declarations(self) -> list[Declaration]:
        return [declarations()[name] for name in self.methods]

    def for_request(self, xargs: Mapping[str, Any] | None) -> Options:
        """A request's options: its own keys over the server's defaults."""
        asked = our_keys(xargs)
        if not asked and self.defaults.decoding != PLAIN:
            return self.defaults
        values = self.defaults.model_dump() | asked
        if values["decoding"] not in self.methods:
            raise UserError(
                f"decoding must be one of {', '.join(self.methods)} on this server, "
                f"not {values['decoding']!r:.80}; --decoding lists what is offered."
            )
        if values["decoding"] == PLAIN:  # stock vLLM, whatever the server's cut-off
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
    for method in _DECLARED:
        if method.amateur and (method.name in names) == (getattr(startup, method.amateur) is None):
            raise UserError(
                f"--decoding {method.name} and {method.amateur} in --decoding-config need each "
                "other."
            )

    groups = min(Options().eaacd_groups, startup.max_groups)
    server = ServerOptions(
        methods=tuple(dict.fromkeys([*names, *ALWAYS_OFFERED])),
        defaults=parse_options({"decoding": names[0], "eaacd_groups": groups} | values),
        startup=startup,
    )
    server.for_request(values)  # the defaults obey the limits that a request does
    return server
