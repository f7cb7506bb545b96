"""Group preference: whether the high group favours right answers, and the low groups wrong ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from eaacd_vllm.cli.common.journal import digest
from eaacd_vllm.cli.common.prompts import Tokens, split_choices
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import Task
from eaacd_vllm.cli.study.intervals import interval, spell
from eaacd_vllm.cli.study.subject import Subject, watch
from eaacd_vllm.errors import UserError
from eaacd_vllm.methods.base import Experts
from eaacd_vllm.methods.eaacd.groups import find_groups
from eaacd_vllm.methods.eaacd.settings import Settings
from eaacd_vllm.options import Options

SOURCES = ("high", "low", "model")


def measure(
    subject: Subject, task: Task, items: Sequence[Item], options: Options, max_context: int | None
) -> list[dict[str, Any]]:
    """Per item and source, each choice's mean log-probability; and each group's mean T."""
    # All at once, so that an item that is too long stops the study before it starts.
    encoded = [encode(subject, task, item, max_context) for item in items]
    return [
        {
            "item": digest(item.question),
            "gold": item.gold,
            **_score(subject, context, endings, options),
        }
        for item, (context, endings) in zip(
            tqdm(items, desc="groups", unit="item"), encoded, strict=True
        )
    ]


def encode(
    subject: Subject, task: Task, item: Item, max_context: int | None
) -> tuple[Tokens, list[Tokens]]:
    """One context for all the choices, and each choice's own tokens."""
    tokenize = subject.tokenizer.encode
    prompt = task.ask(item)
    wholes = [tokenize(prompt + task.delimiter + choice) for choice in item.choices]
    context, endings = split_choices(tokenize(prompt.rstrip()), wholes)
    if any(whole[0] != context[0] or len(whole) < 2 for whole in wholes):
        raise UserError(f"The prompt {prompt[:60]!r} is too short to score a choice after it.")
    if max_context and len(context) > max_context:
        bos = int(context[0] == subject.tokenizer.bos_token_id)
        context = context[:bos] + context[bos - max_context :]
    subject.check_fits(len(context) + max(map(len, endings)), "--max-context")
    return context, endings


def _score(
    subject: Subject, context: Tokens, endings: list[Tokens], options: Options
) -> dict[str, Any]:
    residual, final = _states(subject, context, endings)
    # Choices mostly begin alike, and a position costs K projections: judge each only once.
    first: dict[tuple[int, ...], tuple[int, int]] = {}
    for choice, ending in enumerate(endings):
        for step in range(len(ending)):
            first.setdefault(tuple(ending[:step]), (choice, step))
    row_of = {prefix: row for row, prefix in enumerate(first)}
    where = tuple(torch.tensor(list(first.values())).T)

    centres, reliability = _centres(subject, subject.experts(residual[where]), options)
    hidden = torch.cat([centres, final[where][:, None].float()], dim=1)  # [R, sources, D]
    logprobs = subject.head.project(hidden).float().log_softmax(-1)

    def mean_logprob(ending: Tokens) -> Tensor:
        rows = [row_of[tuple(ending[:step])] for step in range(len(ending))]
        return logprobs[rows, :, ending].mean(0)

    by_choice = torch.stack([mean_logprob(ending) for ending in endings])  # [choices, sources]
    return {
        "logprobs": dict(zip(SOURCES, by_choice.T.tolist(), strict=True)),
        "reliability": dict(zip(SOURCES[:2], reliability.mean(0).tolist(), strict=True)),
    }


def _states(subject: Subject, context: Tokens, endings: list[Tokens]) -> tuple[Tensor, Tensor]:
    """The last layer's residual and the final hidden state before each token: [choices, T, D]."""
    decoder, device = subject.model.model, subject.model.device
    cache = None
    if len(context) > 1:
        cache = decoder(torch.tensor([context[:-1]], device=device), use_cache=True).cache
        cache.batch_repeat_interleave(len(endings))
    # Padded on the right, where causal attention keeps it from every real token.
    inputs = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(context[-1:] + ending[:-1]) for ending in endings], batch_first=True
    )
    with watch([subject.layers[-1].post_attention_layernorm], lambda args, _: args[0]) as seen:
        final = decoder(inputs.to(device), cache=cache).last_hidden_state
    return seen[0], final


def _centres(subject: Subject, experts: Experts, options: Options) -> tuple[Tensor, Tensor]:
    """The high group's mean hidden state and T, then the low groups' average: [R, 2, D], [R, 2]."""
    settings = Settings.of([options] * len(experts.hidden), experts.hidden.device)
    group, reliability, _ = find_groups(subject.head, experts, settings)
    members = torch.nn.functional.one_hot(group.long()).mT.float()  # [R, M, K]
    means = members / members.sum(-1, keepdim=True)
    weights = torch.stack([means[:, 0], means[:, 1:].mean(1)], dim=1)  # [R, 2, K]
    return weights @ experts.hidden, (weights @ reliability[..., None])[..., 0]


def summarise(records: list[dict[str, Any]]) -> dict[str, Any]:
    preference = {
        source: np.array([_preference(record, source) for record in records]) for source in SOURCES
    }
    return {
        "items": len(records),
        "preference": {source: interval(values) for source, values in preference.items()},
        "high_minus_low": interval(preference["high"] - preference["low"]),
        "reliability": {
            group: interval(np.array([record["reliability"][group] for record in records]))
            for group in SOURCES[:2]
        },
    }


def _preference(record: dict[str, Any], source: str) -> float:
    probabilities = np.exp(record["logprobs"][source])
    return probabilities[record["gold"]] - np.delete(probabilities, record["gold"]).mean()


def describe(summary: dict[str, Any]) -> list[str]:
    preference, reliability = summary["preference"], summary["reliability"]
    return [
        f"{summary['items']} items; probability of the right choice minus that of a wrong one:",
        *(
            f"{group}: {spell(preference[group], 4)}, mean T {reliability[group]['value']:.3f}"
            for group in reliability
        ),
        f"model: {spell(preference['model'], 4)}",
        f"high minus low: {spell(summary['high_minus_low'], 4)}",
    ]
