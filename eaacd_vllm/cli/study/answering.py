"""Greedy answers in batches, with what the model did at each step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor, nn
from tqdm import tqdm

from eaacd_vllm.cli.study.subject import Subject, watch


@dataclass(frozen=True)
class Answer:
    index: int  # of the question
    text: str
    token_ids: list[int]
    observed: Tensor  # [steps, modules, ...], at the position that chose each token


def encode(tokenizer: Any, system: str, question: str) -> list[int]:
    # A chat model left alone restates the question, and runs out of tokens before it answers.
    question += ("?" if question[-1].isalnum() else "") + " Reply in 1-3 words."
    if not tokenizer.chat_template:
        return tokenizer.encode(f"{system}\n\nQ: {question}\nA:")

    def chat(**turns: str) -> list[int]:
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )

    try:
        return chat(system=system, user=question)
    except TemplateError:  # some templates refuse a system message
        return chat(user=f"{system}\n\n{question}")


def answer(
    subject: Subject,
    questions: Sequence[str],
    system: str,
    modules: Sequence[nn.Module],
    pick: Callable[[Any], Tensor],
    *,
    max_tokens: int,
    batch_size: int,
    label: str,
) -> Iterator[Answer]:
    """Answer each question, shortest first, and keep `pick(output)` of every module at every step.

    `pick` returns one row per token of the forward pass, as [B, T, n] or [B·T, n].
    """
    prompts = [encode(subject.tokenizer, system, question) for question in questions]
    subject.check_fits(max(map(len, prompts)) + max_tokens, "--max-tokens")
    # Prompts of like length share a batch, so that little is spent on padding.
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    with tqdm(total=len(order), desc=label, unit="question") as progress:
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            tokens, observed = _generate(
                subject, [prompts[index] for index in batch], modules, pick, max_tokens
            )
            for index, ids, steps in zip(batch, tokens, observed, strict=True):
                ids = _first_line(subject, ids)
                text = subject.tokenizer.decode(ids, skip_special_tokens=True)
                yield Answer(index, text.strip().split("\n")[0], ids, steps[: len(ids)])
                progress.update()


def _generate(
    subject: Subject,
    prompts: list[list[int]],
    modules: Sequence[nn.Module],
    pick: Callable[[Any], Tensor],
    max_tokens: int,
) -> tuple[list[list[int]], Tensor]:
    def pad(rows: list[Tensor]) -> Tensor:
        padded = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
        return padded.to(subject.model.device)

    def last_position(_: Any, output: Any) -> Tensor:
        rows = pick(output)
        # A copy, or the slice would keep the whole prompt's activations alive.
        return rows.reshape(len(prompts), -1, rows.shape[-1])[:, -1].clone()

    rows = [torch.tensor(prompt) for prompt in prompts]
    input_ids = pad(rows)
    with watch(modules, last_position) as seen:
        output = subject.model.generate(
            input_ids=input_ids,
            attention_mask=pad([torch.ones_like(row) for row in rows]),
            max_new_tokens=max_tokens,
            do_sample=False,
            repetition_penalty=1.0,  # a checkpoint's own settings may ask for one
            pad_token_id=0,
        )
    observed = torch.stack(seen, dim=1).unflatten(1, (-1, len(modules)))  # [B, steps, modules, n]
    return output[:, input_ids.shape[1] :].tolist(), observed


def _first_line(subject: Subject, ids: list[int]) -> list[int]:
    """The tokens up to and including the one that ends the answer's first line."""
    eos = subject.model.generation_config.eos_token_id
    stops = eos if isinstance(eos, list) else [eos]
    for length, token in enumerate(ids, 1):
        if token in stops or "\n" in subject.tokenizer.decode(ids[:length]).lstrip():
            return ids[:length]
    return ids
