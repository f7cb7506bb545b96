"""Tables and a plot from a load.json, with each target held against its figure.

python -m benchmarks.speed.load_report results/qwen/load.json
"""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.harness import print_table, verdict

Row = dict[str, Any]

# On a GPU, against stock vLLM. `paired.py` holds the CPU's.
TPOT_TARGETS = {"no-skip": 2.15, "none": 1.25, "plain": 1.03}
QUERY_TARGETS = {1: 1.6, 32: 1.9}  # by concurrency, with this share of rows skipped:
CERTAIN = 0.56
EXTRA_MEMORY_MIB = 1536
# With less, the weights would hide part of the cost.
LEAST_SHARES = {"masked_share": 0.9, "entropy_share": 0.06}


def with_ratios(rows: list[Row]) -> list[Row]:
    stock, drafting = (
        {(r["prompt_tokens"], r["concurrency"]): r for r in rows if r["variant"] == name}
        for name in ("stock", "stock, drafts")
    )
    for row in rows:
        if row["variant"] == "query, drafts":
            base = drafting[row["prompt_tokens"], row["concurrency"]]
            row["against_stock_with_drafts"] = row["tpot_ms"] / base["tpot_ms"]
        if base := stock.get((row["prompt_tokens"], row["concurrency"])):
            row["tpot_ratio"] = row["tpot_ms"] / base["tpot_ms"]
            if memory := row.pop("memory_mib", None) if row is not base else None:
                row["extra_mib"] = memory - base["memory_mib"]
    return rows


def latest(rows: list[Row]) -> str:
    """A line on the last row, to print as soon as it is measured."""
    row = with_ratios([dict(each) for each in rows])[-1]
    ratio = f", {row['tpot_ratio']:.2f}x stock" if "tpot_ratio" in row else ""
    return (
        f"{row['variant']}, {row['concurrency']} at once, prompts of {row['prompt_tokens']}: "
        f"{row['tpot_ms']:.2f} ms a token{ratio}"
    )


def judge(figure: float, limit: float, row: Row) -> str:
    shares = ["entropy_share"] if row["variant"] == "none" else LEAST_SHARES
    for name in shares:
        if row.get(name) is not None and row[name] < LEAST_SHARES[name]:
            return f"not judged: {name} is {row[name]:.2f}"
    if row["variant"] == "query" and abs(row["skipped_share"] - CERTAIN) > 0.02:
        return f"not judged: skipped_share is {row['skipped_share']:.2f}"
    return verdict(figure, limit)


def targets(rows: list[Row]) -> list[Row]:
    found = []
    for row in (row for row in rows if row["prompt_tokens"] == 256):
        variant, users = row["variant"], row["concurrency"]
        name = f"{variant} at concurrency {users}"
        if limit := QUERY_TARGETS.get(users) if variant == "query" else TPOT_TARGETS.get(variant):
            found.append((f"TPOT, {name}", row["tpot_ratio"], limit, row))
        if (variant, users) == ("no-skip", 128):
            found.append((f"Extra MiB, {name}", row["extra_mib"], EXTRA_MEMORY_MIB, row))
    return [
        {
            "target": name,
            "skipped_share": row["skipped_share"],
            "figure": figure,
            "at most": limit,
            "verdict": judge(figure, limit, row),
        }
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
    layers, published = (results["settings"].get(key) for key in ("layers", "published_layers"))
    if layers != published:
        print(f"No target is judged: the card held only {layers} of {published} layers.")
    elif machine["gpu"] and (held := targets(rows)):
        print_table(held)
    try:
        plot(rows, path.with_suffix(".png"), title)
    except ModuleNotFoundError:
        print("No plot: matplotlib is not installed.")


if __name__ == "__main__":
    report(Path(sys.argv[1]))
