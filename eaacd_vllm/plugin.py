"""The entry point: adds `--decoding` to vLLM's arguments and turns it into a worker class.

vLLM calls `register` in every process, so it imports little; the rest waits until an engine is
configured. The flags travel in `additional_config`, which vLLM passes to all its processes.
"""

import argparse
import contextlib
import functools
import os
from typing import Any

from eaacd_vllm.errors import UserError
from eaacd_vllm.options import ALWAYS_OFFERED, METHOD_NAMES, parse_server_options
from eaacd_vllm.upstream import releases
from eaacd_vllm.upstream.patching import patch

_ARGUMENTS = ("decoding", "decoding_config")
# Lets a container name its mounted file, whatever arguments an overlay gives it.
_CONFIG_VARIABLE = "EAACD_DECODING_CONFIG"


@functools.cache
def register() -> None:
    if releases.is_supported():
        from eaacd_vllm.models import register_models

        register_models()
        with contextlib.suppress(UserError):  # `count_steps` raises it, if the server decodes
            patch(hook_scheduler)
    patch(add_decoding_flags, accept_decoding_keywords, configure_decoding)


def add_decoding_flags(add_cli_args: Any, parser: Any) -> argparse.ArgumentParser:
    parser = add_cli_args(parser)
    group = parser.add_argument_group("Decoding", "Contrastive decoding, from eaacd-vllm.")
    group.add_argument(
        "--decoding",
        nargs="+",
        metavar="METHOD",
        help=f"The methods to offer, comma-separated, of {', '.join(METHOD_NAMES)}. "
        f"The first is the default; {' and '.join(ALWAYS_OFFERED)} are always offered.",
    )
    group.add_argument(
        "--decoding-config",
        metavar="JSON",
        help="Default options, as a JSON object or the path of a file that holds one. "
        f"Without this flag, ${_CONFIG_VARIABLE} is read.",
    )
    parse_known_args = parser.parse_known_args

    # Folded in as soon as they are parsed: with --api-server-count, each new process builds
    # its EngineArgs before it loads plugins, and would drop arguments that it does not know.
    def parse_and_fold(*args: Any, **kwargs: Any) -> tuple[argparse.Namespace, list[str]]:
        parsed, rest = parse_known_args(*args, **kwargs)
        _fold_flags(parsed)
        return parsed, rest

    parser.parse_known_args = parse_and_fold
    return parser


def _fold_flags(parsed: argparse.Namespace) -> None:
    # --decoding takes several values, for a list in a --config file, so it can swallow the model.
    words = parsed.decoding or []
    lacks_model = getattr(parsed, "model_tag", "") is None
    if lacks_model and len(words) > 1 and words[-1].partition(",")[0] not in METHOD_NAMES:
        parsed.model_tag = words.pop()
    given = {key: value for key in _ARGUMENTS if (value := getattr(parsed, key)) is not None}
    if given:
        parsed.additional_config = {**(parsed.additional_config or {}), **given}


def accept_decoding_keywords(init: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """`LLM(model, decoding=...)` hands its unknown keywords to `EngineArgs`."""
    given = {key: value for key in _ARGUMENTS if (value := kwargs.pop(key, None)) is not None}
    init(self, *args, **kwargs)
    if given:
        self.additional_config = {**self.additional_config, **given}


def configure_decoding(
    create: Any, self: Any, usage_context: Any = None, *args: Any, **kwargs: Any
) -> Any:
    serving = getattr(usage_context, "name", None) in ("OPENAI_API_SERVER", "OPENAI_BATCH_RUNNER")
    try:
        return _configure(self, lambda: create(self, usage_context, *args, **kwargs), serving)
    except UserError as error:
        if serving:  # one sentence, instead of one at the end of a traceback
            raise SystemExit(f"eaacd-vllm: {error}") from None
        raise


def hook_scheduler(get_class: Any, self: Any) -> Any:
    """Only the engine's process calls this, and no other should pay for importing the scheduler.
    Without `--decoding` a step has no counts, so the hook changes nothing."""
    from eaacd_vllm.engine.scheduler import forward_counts

    with contextlib.suppress(UserError):
        patch(forward_counts)
    return get_class(self)


def decoding_flags(args: Any) -> tuple[Any, Any]:
    """`--decoding` and `--decoding-config`, of these `EngineArgs` or parsed arguments."""
    extra = args.additional_config if isinstance(args.additional_config, dict) else {}
    decoding, config = (extra.get(key) for key in _ARGUMENTS)
    if decoding is not None and config is None:
        config = os.environ.get(_CONFIG_VARIABLE) or None
    return decoding, config


def _configure(args: Any, create_config: Any, serving: bool) -> Any:
    decoding, config = decoding_flags(args)
    if decoding is None and config is not None:
        raise UserError("--decoding-config needs --decoding, for example --decoding eaacd.")
    if decoding is None:
        # The patches only refuse requests for our options here, which is no reason not to start.
        with contextlib.suppress(UserError):
            _patch_front_end(serving, decodes=False)
        return create_config()
    _patch_front_end(serving, decodes=True)

    from eaacd_vllm.api import startup

    return startup.configure(args, parse_server_options(decoding, config), create_config)


def _patch_front_end(serving: bool, decodes: bool) -> None:
    releases.check_release()

    from eaacd_vllm.api.requests import engine_hooks, temperature

    engine_hooks.patch_engine(decodes)
    if serving:
        from eaacd_vllm.api.requests import route_hooks

        route_hooks.patch_routes(decodes)
    elif decodes:
        patch(temperature.default_temperature_of_llm)
