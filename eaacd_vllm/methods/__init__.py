"""The decoding methods, as docs/reference/methods.md states them. Nothing here imports vLLM.

Shapes: R rows, K experts, D hidden size, V vocabulary, L positions.
"""

from pkgutil import resolve_name

from eaacd_vllm.methods.base import Method, Shape
from eaacd_vllm.options import ServerOptions


def offered_methods(shape: Shape, server: ServerOptions) -> dict[str, Method]:
    return {d.name: resolve_name(d.implementation)(shape, server) for d in server.declarations}
