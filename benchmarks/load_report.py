"""Tables and a plot from a load.json, with each target held against its figure.

python -m benchmarks.load_report results/qwen/load.json
"""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.harness import print_table

Row = dict[str, Any]

TPOT_TARGETS = {"query": 2.5, "none": 1.35, "plain": 1.03}  # on a GPU, against stock vLLM
CPU_TARGET = 2.6  # query against plain, one request, real Granite
EXTRA_MEMORY_MIB = 1536
# With less, the weights would hide part of the cost.
LEAST_SHARES = {"masked_share": 0.9, "entropy_share": 0.06}


def with_ratios(rows: list[Row]) -> list[Row]:
    stock = {(r["prompt_tokens"], r["concurrency"]): r for r in rows if r["variant"] == "stock"}
    for row in rows:
        if base := stock.get((row["prompt_tokens"], row["concurrency"])):
            row["tpot_ratio"] = row["tpot_ms"] / base["tpot_ms"]
            if memory := row.pop("memory_mib", None) if row is not base else None:
                row["extra_mib"] = memory - base["memory_mib"]
    return rows


def verdict(figure: float, limit: float, row: Row) -> str:
    shares = ["entropy_share"] if row["variant"] == "none" else LEAST_SHARES
    for name in shares:
        if row.get(name) is not None and row[name] < LEAST_SHARES[name]:
            return f"not judged: {name} is {row[name]:.2f}"
    return "met" if figure <= limit else "MISSED"


def targets(rows: list[Row], on_gpu: bool) -> list[Row]:
    rows = [row for row in rows if row["prompt_tokens"] == 256]
    found = []
    for row in rows:
        name = f"{row['variant']} at concurrency {row['concurrency']}"
        if on_gpu and row["variant"] in TPOT_TARGETS:
            found.append((f"TPOT, {name}", row["tpot_ratio"], TPOT_TARGETS[row["variant"]], row))
        if on_gpu and (row["variant"], row["concurrency"]) == ("query", 128):
            found.append((f"Extra MiB, {name}", row["extra_mib"], EXTRA_MEMORY_MIB, row))
    single = {row["variant"]: row["tpot_ms"] for row in rows if row["concurrency"] == 1}
    if not on_gpu and {"query", "plain"} <= single.keys():
        ratio = single["query"] / single["plain"]
        found.append(("TPOT, query against plain", ratio, CPU_TARGET, {"variant": "query"}))
    return [
        {"target": name, "figure": figure, "at most": limit, "verdict": verdict(figure, limit, row)}
        for name, figure, limit, row in found
    ]


def plot(rows: list[Row], path: Path, title: str) -> None:
    from matplotlib.figure import Figure

    panels = {
        "tpot_ms": "ms per output token",
        "p99_tpot_ms": "p99 ms per output token",
        "ttft_ms": "ms to first token",
        "tokens_per_s": "output tokens per second",
        "extra_mib": "MiB more than stock",
    }
    prompts = sorted({row["prompt_tokens"] for row in rows})
    variants = list(dict.fromkeys(row["variant"] for row in rows))
    ticks = sorted({row["concurrency"] for row in rows})
    figure = Figure(figsize=(17, 3.3 * len(prompts) + 0.8), layout="constrained")
    for prompt, line in zip(prompts, figure.subplots(len(prompts), 5, squeeze=False), strict=True):
        for axes, (key, label) in zip(line, panels.items(), strict=True):
            for number, variant in enumerate(variants):
                own = [r for r in rows if (r["variant"], r["prompt_tokens"]) == (variant, prompt)]
                x, y = [r["concurrency"] for r in own], [r.get(key, float("nan")) for r in own]
                axes.plot(
                    x, y, "s--" if number in (0, 10) else "o-", color=f"C{number}", label=variant
                )
            axes.set(xscale="log", yscale="linear" if key == "extra_mib" else "log", ylabel=label)
            axes.set_xticks(ticks, map(str, ticks))
            axes.set_xlabel(f"concurrency, {prompt}-token prompts")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(variants)
    )
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=90)


def report(path: Path) -> None:
    results = json.loads(path.read_text())
    rows, machine = with_ratios(results["rows"]), results["machine"]
    title = f"{results['settings']['model']} on {machine['device']}, PyTorch {machine['torch']}"
    print(title)
    print_table(rows)
    if held := targets(rows, machine["gpu"]):
        print_table(held)
    try:
        plot(rows, path.with_suffix(".png"), title)
    except ModuleNotFoundError:
        print("No plot: matplotlib is not installed.")


if __name__ == "__main__":
    report(Path(sys.argv[1]))
