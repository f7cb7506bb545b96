"""Holds what each method declares that it needs against what the model has."""

from typing import get_args

from eaacd_vllm.declarations import PLAIN, Declaration, declarations
from eaacd_vllm.errors import UserError
from eaacd_vllm.methods.base import Shape
from eaacd_vllm.options import Options, ServerOptions


def check_offers(server: ServerOptions, shape: Shape, model: str) -> None:
    """Every offered method must work with the server's defaults."""
    for declared in server.declarations:
        if lack := _lack(declared, shape):
            others = [d for d in declarations().values() if not _lack(d, shape)]
            names = ", ".join(d.name for d in others if d.name != PLAIN)
            raise UserError(
                f"{declared.name} {lack.replace('the model', model, 1)}; "
                f"give --decoding any of {names}."
            )
        if shape.opaque and declared.shadow_of(server.defaults) != "none":
            raise UserError(
                f"{_no_shadow(declared, server.defaults, shape)}; "
                f"""pass --decoding-config '{{"{declared.shadow}": "none"}}'."""
            )


def check_shadow(options: Options, shape: Shape) -> None:
    declared = options.declaration
    if shape.opaque and declared.shadow_of(options) != "none":
        raise UserError(f"{_no_shadow(declared, options, shape)}; use {declared.shadow}=none.")


def _no_shadow(declared: Declaration, options: Options, shape: Shape) -> str:
    return (
        f"{declared.shadow}={declared.shadow_of(options)} runs the model a second time, "
        f"which cannot be done with one that {shape.opaque}"
    )


def _lack(declared: Declaration, shape: Shape) -> str | None:
    """Why no options would let the method serve this model."""
    if (declared.experts or declared.weak_rank) and not shape.experts:
        return "needs a mixture of experts, and the model is dense"
    reads_attention = declared.weak_rank or declared.attention or declared.shadow
    if shape.opaque and reads_attention and not _shadow_is_optional(declared):
        return f"needs attention that we can read, and the model {shape.opaque}"
    return None


def _shadow_is_optional(declared: Declaration) -> bool:
    if not (declared.options and declared.shadow) or declared.weak_rank:
        return False
    return "none" in get_args(declared.options.model_fields[declared.shadow].annotation)
