"""Reads and validates what methods and observers declare. Imports neither vLLM nor PyTorch."""

import difflib
import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, create_model

from eaacd_vllm.declarations import (
    DEFAULT,
    PATH,
    PLAIN,
    Declaration,
    OptionalPath,
    OptionalShare,
    OptionSet,
    declarations,
)
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers import ObserverDeclaration, observer_declarations
from eaacd_vllm.observers.fitted import beside

METHOD_NAMES: tuple[str, ...] = tuple(declarations())
MethodName: Any = Literal[METHOD_NAMES]
CONFIG_VERSION = 1
MARKS = ("passage", "passage_tag", "passage_tokens")  # the ways to mark a passage

_DECLARED = declarations().values()
_OBSERVERS = observer_declarations().values()
ALWAYS_OFFERED = tuple(d.name for d in _DECLARED if d.always_offered)
_CAPS = {key: cap for d in _DECLARED for key, cap in d.caps.items()}

_Text = Annotated[str, Field(min_length=1)]
_Index = Annotated[StrictInt, Field(ge=0, lt=2**31)]


class _Shared(OptionSet):
    decoding: MethodName = Field(default=DEFAULT, description=f"one of {', '.join(METHOD_NAMES)}")
    plausibility: OptionalShare = None
    score_from: int = Field(default=0, ge=0, lt=2**31, description="a token index, 0 or more")

    passage: _Text | Annotated[list[_Text], Field(min_length=1)] | None = Field(
        default=None, description="a text or a list of texts, none of them empty"
    )
    passage_tag: str | None = Field(
        default=None, pattern=r"^[^<>/\s]{1,64}$", description="a tag's name alone, such as doc"
    )
    passage_tokens: list[_Index] | None = Field(
        default=None, min_length=2, description="a list of token indices: start, end, start, end"
    )


_ALL: list[Declaration | ObserverDeclaration] = [*_DECLARED, *_OBSERVERS]
_REQUEST_SETS = [d.options for d in reversed(_ALL) if d.options]
_STARTUP_SETS = [d.startup for d in _ALL if d.startup]


class Options(*_REQUEST_SETS, _Shared):  # type: ignore[misc]
    """What a request may set."""

    @property
    def declaration(self) -> Declaration:
        return declarations()[self.decoding]

    @property
    def cutoff(self) -> float:
        """`plausibility`, or the method's own default where it is unset."""
        return self.declaration.cutoff if self.plausibility is None else self.plausibility


# What stock vLLM does, whatever a server's defaults.
STOCK = {"decoding": PLAIN} | {d.name: "off" for d in _OBSERVERS if d.options}

_AMATEUR: Any = (OptionalPath, Field(default=None, description="a model name or path"))
_Amateurs: Any = create_model(
    "_Amateurs", __base__=OptionSet, **{d.amateur: _AMATEUR for d in _DECLARED if d.amateur}
)


class StartupOptions(*_STARTUP_SETS, _Amateurs):  # type: ignore[misc]
    """What loads or sizes something, so only `--decoding-config` may set it."""

    observers: list[str] = Field(default=[], description="a list of observers' names")
    self_check: Literal["refuse", "warn"] = "refuse"
    max_reencode_len: int = Field(default=2048, ge=1, description="a whole number above 0")
    max_reencode_tokens: int = Field(default=262_144, ge=1, description="a whole number above 0")


_KEYS = (*Options.model_fields, *StartupOptions.model_fields)
_SWITCHES = [k for k, field in Options.model_fields.items() if "off" in get_args(field.annotation)]
_PATHS = [key for key, field in StartupOptions.model_fields.items() if PATH in field.metadata]
_OUR_PREFIX = re.compile(
    "|".join(rf"{re.escape(d.name)}(\b|_)" for d in _DECLARED if d.options and d.owns_prefix)
)
_ONE_TYPO = 0.85  # difflib's ratio: "decodnig" is 0.88 from "decoding"
_WORDS = ("encoding", "recoding")  # real words, though as near to "decoding" as a typo
_MOST_COMPARED = 256  # difflib is slow, and a request may hold any number of keys
_Model = TypeVar("_Model", bound=OptionSet)


def _validated(model: type[_Model], values: Mapping[str, Any]) -> _Model:
    for key in (str(key) for key in values if key not in model.model_fields):
        raise _unknown(key)
    try:
        return model.model_validate(values)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
    field = model.model_fields[key]
    choices = ", ".join(map(str, get_args(field.annotation)))
    allowed = field.description or " or ".join(choices.rsplit(", ", 1))
    raise UserError(f"{key} must be {allowed}, not {reprlib.repr(values[key])}.")


def _unknown(key: str) -> UserError:
    if key in StartupOptions.model_fields:
        return UserError(f"{key} is set at start-up only, in --decoding-config.")
    close = difflib.get_close_matches(key[:80].lower(), _KEYS, n=1)
    hint = f" (did you mean {close[0]}?)" if close else ""
    return UserError(
        f"Unknown option {key!r:.80}{hint}; the options are {', '.join(Options.model_fields)}."
    )


def parse_options(values: Mapping[str, Any]) -> Options:
    """Validate per-request options, or raise `UserError` naming the key at fault."""
    return _validated(Options, values)


def our_keys(xargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """The part of `vllm_xargs` meant for us, misspellings included; the rest is other plugins'."""
    return {
        key: value
        for position, (key, value) in enumerate((xargs or {}).items())
        if (name := str(key)[:80].lower()) in _KEYS
        or _OUR_PREFIX.match(name)
        or (position < _MOST_COMPARED and _is_typo(name))
    }


def _is_typo(name: str) -> bool:
    # By ratio alone, "temperature" would be a typo for "cd_temperature".
    alike = [key for key in _KEYS if abs(len(key) - len(name)) <= 2]
    if any(sorted(key) == sorted(name) for key in alike):  # swapped letters in a short key
        return True
    return name not in _WORDS and bool(difflib.get_close_matches(name, alike, 1, _ONE_TYPO))


class ServerOptions(BaseModel):
    """`--decoding` and `--decoding-config`, validated."""

    model_config = ConfigDict(frozen=True)

    methods: tuple[str, ...]
    observer_names: tuple[str, ...]
    defaults: Options
    startup: StartupOptions

    @property
    def declarations(self) -> list[Declaration]:
        return [declarations()[name] for name in self.methods]

    @property
    def observers(self) -> list[ObserverDeclaration]:
        """Those on offer."""
        return [declared for declared in _OBSERVERS if declared.name in self.observer_names]

    @property
    def switches(self) -> list[str]:
        """The options that switch an offered observer on."""
        return [declared.name for declared in self.observers if declared.options]

    def for_request(self, xargs: Mapping[str, Any] | None) -> Options:
        """A request's options: its own keys over the server's defaults."""
        asked = our_keys(xargs)
        if not asked and self.defaults.decoding != PLAIN:
            return self.defaults
        values = self.defaults.model_dump()
        if asked.keys() & MARKS:  # a request's own way replaces the server's
            values |= dict.fromkeys(MARKS)
        values |= asked
        if values["decoding"] not in self.methods:
            raise UserError(
                f"decoding must be one of {', '.join(self.methods)} on this server, "
                f"not {reprlib.repr(values['decoding'])}; --decoding lists what is offered."
            )
        if values["decoding"] == PLAIN:  # stock vLLM, whatever the server's cut-off
            values["plausibility"] = asked.get("plausibility")
        options = parse_options(values)
        if len(ways := [key for key in MARKS if getattr(options, key)]) > 1:
            raise UserError(f"Mark the passage in one way, not with {' and '.join(ways)}.")
        for observer in (d for d in _OBSERVERS if d.options and d not in self.observers):
            if (mode := getattr(options, observer.name)) != "off":
                listed = f'"observers": ["{observer.name}"] in --decoding-config'
                raise UserError(f"{observer.name}={mode} needs {observer.how_to_offer or listed}.")
        for key, cap in _CAPS.items():
            if (value := getattr(options, key)) > (most := getattr(self.startup, cap)):
                raise UserError(f"{key} must be at most {cap} ({most}), not {value}.")
        return options


def _read_config(config: str | Path | Mapping[str, Any] | None) -> dict[str, Any]:
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    inline = str(config).lstrip().startswith(("{", "["))
    try:
        values = json.loads(str(config) if inline else Path(config).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise UserError(
            "--decoding-config must be a JSON object or the path of one; "
            f"cannot read {'the text' if inline else config}: {cause}."
        ) from None
    if not isinstance(values, dict):
        raise UserError("--decoding-config must be a JSON object of options.")
    for key in (key for key in _PATHS if not inline and isinstance(values.get(key), str)):
        values[key] = beside(config, values[key])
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
    for key in (key for key in _SWITCHES if isinstance(values.get(key), bool)):
        values[key] = "on" if values[key] else "off"  # YAML reads these words as booleans
    if str(version := values.pop("version", CONFIG_VERSION)) != str(CONFIG_VERSION):
        raise UserError(
            f"--decoding-config has version {version!r}; this release reads {CONFIG_VERSION}."
        )
    configured = [d.name for d in _OBSERVERS if d.offered_by and d.offered_by(values)]
    startup = _validated(
        StartupOptions,
        {key: values.pop(key) for key in StartupOptions.model_fields if key in values},
    )
    listable = [d.name for d in _OBSERVERS if not d.offered_by]
    for name in (name for name in startup.observers if name not in listable):
        installed = ", ".join(listable) or "none"
        raise UserError(f"observers lists {name!r}; those of other packages are: {installed}.")
    for method in _DECLARED:
        if method.amateur and (method.name in names) == (getattr(startup, method.amateur) is None):
            raise UserError(
                f"--decoding {method.name} and {method.amateur} in --decoding-config need each "
                "other."
            )

    capped = {key: min(getattr(Options(), key), getattr(startup, _CAPS[key])) for key in _CAPS}
    server = ServerOptions(
        methods=tuple(dict.fromkeys([*names, *ALWAYS_OFFERED])),
        observer_names=(*configured, *startup.observers),
        defaults=parse_options({"decoding": names[0]} | capped | values),
        startup=startup,
    )
    server.for_request(values)  # the defaults obey the limits that a request does
    return server
