"""Each Triton kernel against its PyTorch twin, and the fused projection against cuBLAS.

python -m benchmarks.speed.kernels --output results/kernels.json

Without a GPU only the twins and the plain projection are timed.
"""

import argparse
import functools
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.benchmark import Timer
from triton.testing import do_bench

from benchmarks.harness import ON_GPU, print_table, save
from eaacd_kernels import PagedKV, cluster

# Experts, hidden size, vocabulary, heads. Both have heads of 128 and no grouping.
SHAPES = {"qwen1.5-moe": (60, 2048, 151_936, 16), "llama-moe": (8, 4096, 32_000, 32)}
CONTEXT, HEAD_SIZE, BLOCK = 384, 128, 16
PROJECTION_TARGET = 1.1


def milliseconds(function: Callable[[], Any]) -> float:
    if ON_GPU:
        return do_bench(function, return_mode="median")
    timer = Timer("function()", globals={"function": function}, num_threads=torch.get_num_threads())
    return 1000 * timer.blocked_autorange().median


def cases(rows: int, experts: int, size: int, vocab: int, heads: int) -> Iterator[Any]:
    """Each kernel's module, name and arguments."""
    randn = functools.partial(torch.randn, dtype=torch.bfloat16 if ON_GPU else torch.float32)
    everyone = torch.ones(rows, experts, dtype=torch.bool)
    weight = randn(vocab, size) / size**0.5
    yield "entropy", "expert_entropy", (randn(rows, experts, size), weight, everyone[:, 0].clone())

    distance, norm = torch.rand(rows, experts, experts), torch.rand(rows, experts)
    grouping = (distance + distance.mT, everyone, torch.full((rows,), 3.0))
    yield "cluster", "cluster", grouping
    yield "reliability", "reliability", (cluster(*grouping), norm, norm, torch.ones(rows, 2), vocab)
    yield (
        "contrast",
        "contrast",
        (randn(rows, 5, vocab), torch.full((rows,), 2), *torch.zeros(2, rows)),
    )

    pages = randn(rows * CONTEXT // BLOCK, BLOCK, heads, 2 * HEAD_SIZE).transpose(1, 2)
    table = torch.randperm(len(pages)).int().view(rows, -1)
    query = randn(rows, heads, HEAD_SIZE)
    context = (
        PagedKV(*pages.chunk(2, 3), table, HEAD_SIZE**-0.5, CONTEXT),
        torch.arange(rows),
        torch.full((rows,), CONTEXT - 1),
    )
    mask, out = torch.rand(rows, CONTEXT) < 0.03, torch.empty_like(query)
    yield "attention_weights", "attention_weights", (query, *context, CONTEXT)
    yield "masked_attention", "masked_attention", (query, query, query, *context, mask, out)


def measure(module: str, name: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
    functions = importlib.import_module(f"eaacd_kernels.{module}")
    kernel, twin = (getattr(functions, f"{name}_{kind}") for kind in ("triton", "torch"))
    row: dict[str, Any] = {
        "kernel": name,
        "triton_ms": milliseconds(lambda: kernel(*arguments)) if ON_GPU else None,
        "twin_ms": milliseconds(lambda: twin(*arguments)),
    }
    if name == "expert_entropy":
        row["projection_ms"] = milliseconds(lambda: F.linear(*arguments[:2]))
        row["ratio"] = (row["triton_ms"] or row["twin_ms"]) / row["projection_ms"]
        if ON_GPU:
            row["verdict"] = "met" if row["ratio"] <= PROJECTION_TARGET else "MISSED"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 32, 128] if ON_GPU else [1])
    args = parser.parse_args()
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        results = [
            {"shape": shape, "rows": rows, **measure(*case)}
            for shape, sizes in SHAPES.items()
            for rows in args.rows
            for case in cases(rows, *sizes)
        ]
    save(args.output, rows=results)
    print_table(results)


if __name__ == "__main__":
    main()
