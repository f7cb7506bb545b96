"""A method to evaluate, as written on the command line: `eaacd:beta=2:shadow=none`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from eaacd_vllm.cli.common.client import Client, Json
from eaacd_vllm.cli.endorse.endorsement import EndorseOptions, parse_endorse_options
from eaacd_vllm.declarations import declarations
from eaacd_vllm.errors import UserError
from eaacd_vllm.options import METHOD_NAMES, Options, parse_options

# Journals hash these options even at their defaults. Never add one of a released method: any other
# counts only where it departs from its default, so that stored replies keep their keys.
_ALWAYS_HASHED = {
    *("decoding", "plausibility", "cd_temperature", "dola_layers", "end_lambda", "scmoe_beta"),
    *("scmoe_rank", "eaacd_shadow", "eaacd_groups", "eaacd_beta", "eaacd_threshold", "eaacd_gates"),
    *("eaacd_experts", "eaacd_reliability", "eaacd_entropies"),
    *("cad_alpha", "cad_shadow"),
    *("samples", "mode", "split", "threshold", "temperature", "seed"),
}


@dataclass(frozen=True)
class Contender:
    label: str
    xargs: Json
    endorse: EndorseOptions | None = None  # Self-Endorsement, which decodes plainly

    @property
    def decoding(self) -> str:
        return self.xargs["decoding"]

    @property
    def needs_passage(self) -> bool:
        return declarations()[self.decoding].passage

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

    def identity(self, client: Client) -> tuple[object, ...]:
        """What its replies depend on, apart from the prompt: the journal hashes this."""

        def hashed(options: Json, defaults: Json) -> Json:
            return {k: v for k, v in options.items() if k in _ALWAYS_HASHED or v != defaults.get(k)}

        return (
            client.info.model,
            hashed(self.options_on(client), Options().model_dump()),
            self.endorse and hashed(self.endorse.model_dump(), EndorseOptions().model_dump()),
        )


PLAIN = Contender("plain", {"decoding": "plain"})


def parse_method(spec: str) -> Contender:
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
        return Contender(spec, PLAIN.xargs, parse_endorse_options(values))
    options = parse_options(values).model_dump()
    for key in values:
        if not key.startswith(f"{name}_") and key != "plausibility":
            raise UserError(f"{key} is not an option of {name}, in {spec!r}.")
    return Contender(spec, {"decoding": name} | {key: options[key] for key in values})


def split_list(entries: list[str]) -> list[str]:
    """Names separated by spaces or commas, each once."""
    names = (name.strip() for entry in entries for name in entry.split(","))
    return list(dict.fromkeys(filter(None, names)))


def parse_methods(specs: Iterable[str]) -> list[Contender]:
    """`plain` comes first, named or not, since all are compared with it."""
    return [parse_method(spec) for spec in split_list(["plain", *specs])]
