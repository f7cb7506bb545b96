"""What the benchmarks share: describing the machine, measuring memory, and writing results."""

import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch
from tabulate import tabulate

from tests.support.server import Server

ROOT = Path(__file__).parents[1]
ON_GPU = torch.cuda.is_available()
RESULTS_VERSION = 1


def machine() -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name() if ON_GPU else platform.machine(),
        "gpu": ON_GPU,
        "cores": psutil.cpu_count(),
        **{name: version(name) for name in ("vllm", "torch", "triton", "eaacd-vllm")},
    }


def locate(model: str) -> str:
    """A name as it is, and a path in full: servers run in a folder of their own."""
    return str(Path(model).resolve()) if Path(model).exists() else model


def random_weights_environment(spread: float, certain: float) -> dict[str, str]:
    """For a server that imports `benchmarks.speed.random_weights`."""
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
        "EAACD_BENCHMARK_SPREAD": str(spread),
        "EAACD_BENCHMARK_CERTAIN": str(certain),
    }


def memory_mib(server: Server) -> float:
    """What the first GPU has in use, or the resident memory of the server's processes."""
    if ON_GPU:
        free, total = torch.cuda.mem_get_info()
        return (total - free) / 2**20
    root = psutil.Process(server.process.pid)
    return sum(p.memory_info().rss for p in (root, *root.children(recursive=True))) / 2**20


def verdict(figure: float, limit: float) -> str:
    return "met" if figure <= limit else "MISSED"


def save(path: Path, **results: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    document = {"version": RESULTS_VERSION, "machine": machine(), **results}
    path.write_text(json.dumps(document, indent=1) + "\n")


def print_table(rows: list[dict[str, Any]]) -> None:
    """As Markdown, to paste into the docs."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
        return "-" if value is None else str(value)

    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[cell(row.get(column)) for column in columns] for row in rows]
    print(tabulate(cells, columns, "github", disable_numparse=True), end="\n\n", flush=True)
