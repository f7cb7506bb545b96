"""Layer divergence: how far each layer's early exit is from the model's own distribution."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.study.answering import answer
from eaacd_vllm.cli.study.intervals import interval, spell
from eaacd_vllm.cli.study.subject import Subject
from eaacd_vllm.methods.base import jensen_shannon

# An early exit is the head applied to a layer's output: after the final norm (the logit lens), or
# without it, as DoLa does. The two can tell different stories, so both are measured.
EXITS = {"normed": "With the final norm", "bare": "Without it"}


def measure(
    subject: Subject, items: Sequence[Item], system: str, max_tokens: int, batch_size: int
) -> list[dict[str, Any]]:
    """Per question, the JSD at every step of its answer [steps] for layers 1 to L − 1."""

    def log_probabilities(hidden: Tensor) -> Tensor:
        return subject.head.project(hidden).float().log_softmax(-1)

    questions = [item.question for item in items]
    records = {}
    for one in answer(
        subject,
        questions,
        system,
        subject.layers,
        lambda hidden: hidden,
        max_tokens=max_tokens,
        batch_size=batch_size,
        label="layers",
    ):
        hidden = one.observed  # [steps, L, d]
        normed = log_probabilities(subject.norm(hidden))
        exits = {"normed": normed[:, :-1], "bare": log_probabilities(hidden[:, :-1])}
        records[one.index] = {
            "question": questions[one.index],
            "tokens": [subject.tokenizer.decode([token]) for token in one.token_ids],
            **{
                name: jensen_shannon(early, normed[:, -1:]).double().round(decimals=6).tolist()
                for name, early in exits.items()
            },
        }
    return [records[index] for index in sorted(records)]


def summarise(records: list[dict[str, Any]]) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "questions": len(records),
        "tokens": sum(len(record["tokens"]) for record in records),
        "layers": list(range(1, len(records[0]["normed"][0]) + 1)),
    }
    for name in EXITS:
        # Steps of one answer are not independent, so the question is the unit.
        curves = np.array([np.mean(record[name], axis=0) for record in records])  # [n, L − 1]
        summary[name] = {"jsd": interval(curves), "steepest_drop": _steepest_drop(curves)}
    return summary


def _steepest_drop(curves: np.ndarray) -> dict[str, Any] | None:
    """The last layer is left out: its fall to 0 is there by definition."""
    drops = -np.diff(curves, axis=1)
    if not drops.size:
        return None
    steepest = int(drops.mean(0).argmax())
    return {"into_layer": steepest + 2, **interval(drops[:, steepest])}


def describe(summary: dict[str, Any]) -> list[str]:
    lines = [f"{summary['questions']} questions, {summary['tokens']} answer tokens; JSD in nats."]
    for name, title in EXITS.items():
        jsd, drop = summary[name]["jsd"]["value"], summary[name]["steepest_drop"]
        line = f"{title}: {jsd[0]:.3f} at layer 1, {jsd[-1]:.3f} at layer {len(jsd)}"
        if drop:
            line += f"; steepest drop into layer {drop['into_layer']}, {spell(drop)}"
        lines.append(line)
    return lines
