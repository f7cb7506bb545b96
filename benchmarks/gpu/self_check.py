"""The self-check's errors over many prompts, on a healthy engine and with faults planted.

python -m benchmarks.gpu.self_check MODEL --output results/self_check.json
"""

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

import eaacd_vllm
from benchmarks.harness import save


def conditions(decoder: Any) -> Iterator[tuple[str, AbstractContextManager[Any]]]:
    from eaacd_vllm.engine.side_passes.kv import Caches
    from eaacd_vllm.engine.side_passes.shadow import QueryShadow

    def shifted(caches: Caches, layer: Any, of: Any = Caches.of) -> Any:
        cache = of(caches, layer)
        return cache._replace(table=cache.table.roll(1, 1))

    def rounded(side: QueryShadow, *args: Any, attend: Any = QueryShadow.attend) -> None:
        """A GPU's two attention kernels round differently, and the CPU's hardly do."""
        attend(side, *args)
        out = args[-1]
        out.copy_(out * (1 + torch.finfo(out.dtype).eps * torch.randn(out.shape).to(out.device)))

    layer = decoder.model.final_layer
    doubled = type(layer.readout)(2 * layer.readout[0], *layer.readout[1:])
    yield "healthy", nullcontext()
    yield "healthy, attention rounded otherwise", patch.object(QueryShadow, "attend", rounded)
    yield "block table off by one", patch.object(Caches, "of", shifted)
    yield "experts' scale doubled", patch.object(layer, "readout", doubled)


@torch.inference_mode()
def errors(worker: Any, draws: int) -> dict[str, Any]:
    """How many starts would be refused, and the spread of each check's deciding error."""
    from eaacd_vllm.engine.startup import selfcheck

    # A start may use several seeds in a row, and no two starts share one.
    starts = [selfcheck.measure(worker, draw * selfcheck.DRAWS[-1]) for draw in range(draws)]
    refused = sum(not all(outcome.passed for outcome in start.values()) for start in starts)
    found: dict[str, Any] = {"starts": draws, "refused": refused}
    for check in starts[0]:
        values = sorted(start[check].error for start in starts)
        found[check.name] = {"least": values[0], "median": median(values), "most": values[-1]}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--seeds", type=int, default=200, help="starts of the healthy engine")
    parser.add_argument("--other-seeds", type=int, default=10, help="of each other condition")
    parser.add_argument("--max-num-seqs", type=int, default=1, help="1 checks the fewest rows")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    eaacd_vllm.register()
    from vllm import LLM

    flags = {"max_model_len": 512, "kv_cache_memory_bytes": 2**28}
    flags["max_num_seqs"] = args.max_num_seqs
    llm: Any = LLM(args.model, decoding="eaacd", dtype=args.dtype, **flags)  # type: ignore[arg-type]
    worker, found = llm.llm_engine.model_executor.driver_worker.worker, {}
    for name, condition in conditions(worker.model_runner.decoder):
        with condition:
            found[name] = errors(worker, args.seeds if name == "healthy" else args.other_seeds)
        print(name, json.dumps(found[name]), flush=True)
    save(args.output, model=args.model, dtype=args.dtype, seeds=args.seeds, errors=found)


if __name__ == "__main__":
    main()
