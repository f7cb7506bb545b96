"""The self-check's errors over many prompts, on a healthy engine and with faults planted.

python -m benchmarks.self_check MODEL --output results/self_check.json
"""

import argparse
import json
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import eaacd_vllm


def conditions(decoder: Any) -> Iterator[tuple[str, AbstractContextManager[Any]]]:
    from eaacd_vllm.engine.passes.kv import Caches
    from eaacd_vllm.engine.passes.shadow import QueryShadow

    def shifted(caches: Caches, layer: Any, of: Any = Caches.of) -> Any:
        cache = of(caches, layer)
        return type(cache)(cache.keys, cache.values, cache.table.roll(1, 1), *cache[3:])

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
def errors(worker: Any, seeds: int) -> dict[str, dict[str, float]]:
    """For each check, the spread of the error that decides a start."""
    from eaacd_vllm.engine import selfcheck

    worst: dict[str, list[float]] = defaultdict(lambda: [0.0] * seeds)
    for seed in range(seeds):
        for check, error in selfcheck.measure(worker, seed):
            worst[check.name][seed] = max(error, worst[check.name][seed])
    return {
        name: {"least": min(values), "median": statistics.median(values), "most": max(values)}
        for name, values in worst.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    eaacd_vllm.register()
    from vllm import LLM

    flags = {"max_model_len": 512, "kv_cache_memory_bytes": 2**28}
    llm: Any = LLM(args.model, decoding="eaacd", dtype=args.dtype, **flags)  # type: ignore[arg-type]
    worker, found = llm.llm_engine.model_executor.driver_worker.worker, {}
    for name, condition in conditions(worker.model_runner.decoder):
        with condition:
            found[name] = errors(worker, args.seeds)
        print(name, json.dumps(found[name]))
    args.output.parent.mkdir(parents=True, exist_ok=True)
    report = {"version": 1, "model": args.model, "dtype": args.dtype, "seeds": args.seeds}
    args.output.write_text(json.dumps(report | {"errors": found}, indent=2))


if __name__ == "__main__":
    main()
