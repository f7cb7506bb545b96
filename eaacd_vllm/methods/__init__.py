"""The decoding methods, as docs/method.md states them. Nothing here imports vLLM.

Shapes: R rows, K experts, D hidden size, V vocabulary, L positions.
"""

from eaacd_vllm.methods.base import Method, Shape
from eaacd_vllm.methods.cd import ContrastiveDecoding
from eaacd_vllm.methods.dola import Dola
from eaacd_vllm.methods.eaacd import Eaacd
from eaacd_vllm.methods.end import End
from eaacd_vllm.methods.plain import Plain, Temper
from eaacd_vllm.methods.scmoe import Scmoe
from eaacd_vllm.options import ServerOptions

METHODS: dict[str, type[Method]] = {
    "plain": Plain,
    "temper": Temper,
    "eaacd": Eaacd,
    "cd": ContrastiveDecoding,
    "dola": Dola,
    "end": End,
    "scmoe": Scmoe,
}


def offered_methods(shape: Shape, server: ServerOptions) -> dict[str, Method]:
    return {name: METHODS[name](shape, server) for name in server.methods}
