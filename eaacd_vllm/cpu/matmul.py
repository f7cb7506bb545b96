"""The loop of every product with a model's weights, which it reads as they are stored.

A step's time goes to reading weights. So 16-bit ones are widened in registers, which is exact, and
summed in float32. Numba, which vLLM depends on, compiles this with no C compiler.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

_FEATURES = numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
MULTIPLIES_BFLOAT16 = "+avx512bf16" in _FEATURES
STEP = 32  # a row's length must be a multiple of this
# A tile's sums, one vector for each of its rows and outputs, fill the CPU's registers.
_LANES, _ROWS, _OUTPUTS = (16, 6, 4) if "+avx512f" in _FEATURES else (8, 4, 3)
_BLOCK = 16 * _OUTPUTS  # outputs whose weights stay in the cache while every row meets them
_FLOATS, _WORDS = (ir.VectorType(lane, _LANES) for lane in (ir.FloatType(), ir.IntType(32)))


@numba.njit
def _sorted(chosen: NDArray, each: int) -> tuple[NDArray, NDArray, NDArray]:
    """The choices' places, sorted so that each weight is read once; their rows; the runs' edges."""
    places = np.argsort(chosen)
    changes = [i for i in range(1, len(places)) if chosen[places[i]] != chosen[places[i - 1]]]
    return places, places // each, np.array([0] + changes + [len(places)])


@numba.njit(parallel=True, cache=True, error_model="numpy")
def multiply(x: NDArray, weights: NDArray, chosen: NDArray, out: NDArray) -> None:
    """out[i] = weights[chosen[i]] @ x[i // k], where each row of `x` has k of the `chosen`."""
    places, rows, edges = _sorted(chosen, len(chosen) // len(x))
    blocks = -(-out.shape[1] // _BLOCK)
    for job in numba.prange((len(edges) - 1) * blocks):
        used, block = divmod(np.intp(job), blocks)
        start, count = edges[used], edges[used + 1] - edges[used]
        weight, tiles = weights[chosen[places[start]]], -(-count // _ROWS)
        for tile in range(tiles):
            a, b = start + count * tile // tiles, start + count * (tile + 1) // tiles
            for first in range(block * _BLOCK, min(len(weight), (block + 1) * _BLOCK), _OUTPUTS):
                _tile(x, rows[a:b], weight, out, places[a:b], first)


@intrinsic
def _tile(_: Any, x: Any, rows: Any, weight: Any, out: Any, places: Any, first: Any) -> Any:
    """out[places, first:][:, :_OUTPUTS] = x[rows] @ weight[first:][:_OUTPUTS].T

    Written as LLVM instructions, since its vectoriser would not keep so many sums in registers.
    """
    in_pairs = x.dtype == numba.uint16  # one instruction multiplies two bfloat16 a lane
    vector, stored, widens = _WORDS if in_pairs else _FLOATS, weight.dtype, weight.dtype != x.dtype

    def emit(context: Any, code: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        pairs = zip(signature.args[:5], arguments, strict=False)
        x, rows, weight, out, places = (context.make_array(t)(context, code, a) for t, a in pairs)
        index, (height, size) = cgutils.intp_t, cgutils.unpack_tuple(code, weight.shape)

        def call(name: str, result: ir.Type, *values: ir.Value, **flags: Any) -> ir.Value:
            kind = ir.FunctionType(result, [value.type for value in values])
            function = cgutils.get_or_insert_function(code.module, kind, f"llvm.{name}")
            return code.call(function, values, **flags)

        def at(array: Any, line: ir.Value, i: ir.Value, kind: ir.Type) -> ir.Value:
            offset = code.add(code.mul(line, code.extract_value(array.shape, 1)), i)
            return code.bitcast(code.gep(array.data, [offset]), kind.as_pointer())

        def weights_at(output: ir.Value, i: ir.Value) -> ir.Value:
            next_tile = at(weight, code.add(output, index(_OUTPUTS)), i, ir.IntType(8))
            call("prefetch.p0", ir.VoidType(), next_tile, *map(ir.IntType(32), (0, 3, 1)))
            if not widens:
                return code.load(at(weight, output, i, vector), align=2)
            lane = ir.IntType(16) if stored == numba.uint16 else ir.HalfType()
            narrow = code.load(at(weight, output, i, ir.VectorType(lane, _LANES)), align=2)
            if stored == numba.uint16:  # a bfloat16 is the upper half of a float32
                return code.bitcast(code.shl(code.zext(narrow, _WORDS), _WORDS(16)), _FLOATS)
            return code.fpext(narrow, _FLOATS)

        def plus_products(total: ir.Value, *factors: ir.Value) -> ir.Value:
            if in_pairs:
                return call("x86.avx512bf16.dpbf16ps.512", _FLOATS, total, *factors)
            return call(f"fmuladd.v{_LANES}f32", _FLOATS, *factors, total)

        def emit_for(lines: list[ir.Value]) -> None:
            sums = [[cgutils.alloca_once_value(code, _FLOATS(0)) for _ in outputs] for _ in lines]
            step = index(2 * _LANES if in_pairs else _LANES)
            with cgutils.for_range_slice(code, index(0), size, step) as (i, _):
                weights = [weights_at(output, i) for output in outputs]
                for line, totals in zip(lines, sums, strict=True):
                    inputs = code.load(at(x, line, i, vector), align=2)
                    for these, total in zip(weights, totals, strict=True):
                        code.store(plus_products(code.load(total), inputs, these), total)
            for row, totals in enumerate(sums):
                place = code.load(code.gep(places.data, [index(row)]))
                for output, total in zip(outputs, totals, strict=True):
                    terms = ir.FloatType(), ir.FloatType()(-0.0), code.load(total)
                    result = call(f"vector.reduce.fadd.v{_LANES}f32", *terms, fastmath=["reassoc"])
                    code.store(result, at(out, place, output, ir.FloatType()))

        wanted = (code.add(arguments[5], index(output)) for output in range(_OUTPUTS))
        # A tile that overhangs the weight repeats its last output.
        outputs = [call("smin.i64", index, o, code.sub(height, index(1))) for o in wanted]
        for count in range(1, _ROWS + 1):
            with code.if_then(code.icmp_signed("==", rows.nitems, index(count))):
                emit_for([code.load(code.gep(rows.data, [index(row)])) for row in range(count)])

    return numba.void(x, rows, weight, out, places, numba.intp), emit
