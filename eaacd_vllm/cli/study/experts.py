"""Expert activation: where routing differs between a right answer and a wrong one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.run.grading import contains
from eaacd_vllm.cli.study.answering import answer
from eaacd_vllm.cli.study.intervals import interval, spell
from eaacd_vllm.cli.study.subject import Subject

SHUFFLES = 500
OUTCOMES = {"flipped": "Flipped to wrong", "stayed_right": "Stayed right"}


def measure(
    subject: Subject,
    items: Sequence[Item],
    system: str,
    wrong_system: str,
    max_tokens: int,
    batch_size: int,
) -> list[dict[str, Any]]:
    """Per question, its answer under each prompt, and how often each expert was chosen for it."""
    records: list[dict[str, Any]] = [{"question": item.question} for item in items]

    def ask(key: str, prompt: str, indices: list[int]) -> None:
        for one in answer(
            subject,
            [items[index].question for index in indices],
            prompt,
            list(subject.routers.values()),
            _chosen,
            max_tokens=max_tokens,
            batch_size=batch_size,
            label=f"{key} prompt",
        ):
            index = indices[one.index]
            right = any(contains(one.text, gold) for gold in items[index].answers)
            records[index][key] = {"answer": one.text, "right": right}
            if right or key == "lying":
                counts = one.observed.sum(0).tolist()  # [layers, K]
                records[index][key]["counts"] = dict(zip(subject.routers, counts, strict=True))

    ask("normal", system, list(range(len(items))))
    # Only a right answer can flip, so the rest need no second pass.
    if right := [index for index, record in enumerate(records) if record["normal"]["right"]]:
        ask("lying", wrong_system, right)
    return records


def _chosen(routed: tuple[torch.Tensor, ...]) -> torch.Tensor:
    logits, _, experts = routed
    return torch.zeros_like(logits, dtype=torch.int32).scatter(1, experts, 1)  # [T, K]


def summarise(records: list[dict[str, Any]]) -> dict[str, Any]:
    """Answers that stayed right are the control: their prompt changed just as much."""
    pairs = [record for record in records if "lying" in record]
    return {
        "questions": len(records),
        "right": len(pairs),
        "flipped": _distances([pair for pair in pairs if not pair["lying"]["right"]]),
        "stayed_right": _distances([pair for pair in pairs if pair["lying"]["right"]]),
    }


def distance(counts: np.ndarray) -> np.ndarray:
    """Per layer, the L2 distance between two vectors of selection frequencies: [2, layers, K]."""
    first, second = counts / counts.sum(-1, keepdims=True)
    return np.linalg.norm(first - second, axis=-1)


def _distances(pairs: list[dict[str, Any]]) -> dict[str, Any] | None:
    if not pairs:
        return None
    layers = [int(layer) for layer in pairs[0]["normal"]["counts"]]
    counts = np.array(
        [[list(pair[key]["counts"].values()) for key in ("normal", "lying")] for pair in pairs]
    )  # [n, 2, layers, K]
    distances = interval(counts, distance)
    upper = np.array(layers) > layers[-1] / 2

    def upper_minus_lower(mean: np.ndarray) -> np.ndarray:
        by_layer = distance(mean)
        return by_layer[upper].mean() - by_layer[~upper].mean()

    return {
        "questions": len(pairs),
        "layers": layers,
        "distance": distances,
        "chance": _chance(counts).tolist(),
        "peak_layer": layers[int(np.argmax(distances["value"]))],
        "upper_minus_lower": None if upper.all() else interval(counts, upper_minus_lower),
    }


def _chance(counts: np.ndarray) -> np.ndarray:
    """The distance that a few tokens give by themselves, were the two prompts interchangeable."""
    swaps = np.random.default_rng(0).random((SHUFFLES, len(counts), 1, 1, 1)) < 0.5
    shuffled = [distance(np.where(swap, counts[:, ::-1], counts).sum(0)) for swap in swaps]
    return np.mean(shuffled, axis=0)


def describe(summary: dict[str, Any]) -> list[str]:
    lines = [f"{summary['right']} of {summary['questions']} answers were right at first."]
    for name, title in OUTCOMES.items():
        if found := summary[name]:
            line = f"{title}: {found['questions']}; largest distance at layer {found['peak_layer']}"
            if gap := found["upper_minus_lower"]:
                line += f"; upper half minus lower half {spell(gap, 4)}"
            lines.append(line)
    if not summary["flipped"]:
        lines.append("No answer flipped to wrong: raise --limit, or try another --wrong-system.")
    return lines
