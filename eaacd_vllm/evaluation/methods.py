"""A method to evaluate, as written on the command line: `eaacd:beta=2:shadow=none`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from eaacd_vllm.client import Client, Json
from eaacd_vllm.errors import UserError
from eaacd_vllm.evaluation.arguments import split_list
from eaacd_vllm.evaluation.endorsement import EndorseOptions, parse_endorse_options
from eaacd_vllm.options import METHOD_NAMES, Options, parse_options


@dataclass(frozen=True)
class Method:
    label: str
    xargs: Json
    endorse: EndorseOptions | None = None  # Self-Endorsement, which decodes plainly

    @property
    def decoding(self) -> str:
        return self.xargs["decoding"]

    def options_on(self, client: Client) -> Json:
        """Its options together with those of the server's defaults that bear on it."""
        inherited = {
            key: value
            for key, value in client.info.defaults.items()
            if value is not None
            and self.decoding != "plain"
            and (key.startswith(f"{self.decoding}_") or key == "plausibility")
        }
        return inherited | self.xargs


PLAIN = Method("plain", {"decoding": "plain"})


def parse_method(spec: str) -> Method:
    name, *settings = spec.split(":")
    if name not in (*METHOD_NAMES, "endorse"):
        raise UserError(f"Unknown method {name!r}: choose from {', '.join(METHOD_NAMES)}, endorse.")
    values: dict[str, Any] = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals:
            raise UserError(f"Write a method's options as {name}:KEY=VALUE, not {spec!r}.")
        values[f"{name}_{key}" if f"{name}_{key}" in Options.model_fields else key] = value
    if name == "endorse":
        return Method(spec, PLAIN.xargs, parse_endorse_options(values))
    options = parse_options(values).model_dump()
    for key in values:
        if not key.startswith(f"{name}_") and key != "plausibility":
            raise UserError(f"{key} is not an option of {name}, in {spec!r}.")
    return Method(spec, {"decoding": name} | {key: options[key] for key in values})


def parse_methods(specs: Iterable[str]) -> list[Method]:
    """`plain` comes first, named or not, since all are compared with it."""
    return [parse_method(spec) for spec in split_list(["plain", *specs])]
