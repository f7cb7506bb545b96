"""The decoding methods, as docs/method.md states them. Nothing here imports vLLM.

Shapes: R rows, K experts, D hidden size, V vocabulary, L positions.
"""

from pkgutil import resolve_name

from eaacd_vllm.declarations import BUILT_IN
from eaacd_vllm.methods.base import Method, Shape
from eaacd_vllm.methods.cd import ContrastiveDecoding as ContrastiveDecoding
from eaacd_vllm.methods.dola import Dola as Dola
from eaacd_vllm.methods.eaacd import Eaacd as Eaacd
from eaacd_vllm.methods.end import End as End
from eaacd_vllm.methods.plain import Plain as Plain
from eaacd_vllm.methods.plain import Temper as Temper
from eaacd_vllm.methods.scmoe import Scmoe as Scmoe
from eaacd_vllm.options import ServerOptions

METHODS: dict[str, type[Method]] = {d.name: resolve_name(d.implementation) for d in BUILT_IN}


def offered_methods(shape: Shape, server: ServerOptions) -> dict[str, Method]:
    return {d.name: resolve_name(d.implementation)(shape, server) for d in server.declarations}
