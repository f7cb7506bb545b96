"""Each study's raw numbers against the reference, which runs one unpadded sequence at a time."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon
from scipy.special import log_softmax, softmax

from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import TASKS
from eaacd_vllm.cli.study import answering, experts, groups, layers
from eaacd_vllm.options import Options
from tests.support.checkpoints import EOS
from tests.support.reference import array
from tests.support.reference_model import block_of, route

pytestmark = pytest.mark.slow

FAMILIES = [
    "granite",
    "qwen",
    "qwen-sliding",
    "qwen3",
    "mixtral",
    "olmoe",
    "deepseek",
    "llama-moe",
]
QUESTIONS = ["A question that is longer than the others", "Why?", "In between"]
STEPS = 4


def greedy(pair, system, question):
    """The reference's answer, and its run over the positions that chose the answer's tokens."""
    subject, reference = pair
    prompt, answer = answering.encode(subject.tokenizer, system, question), []
    while len(answer) < STEPS and EOS not in answer:
        run = reference.model.run(prompt + answer)
        answer.append(int(run.logits[-1].argmax()))
        if "\n" in subject.tokenizer.decode(answer).lstrip():
            break
    return prompt + answer[:-1], answer, run


@pytest.mark.parametrize("family", FAMILIES)
def test_layer_divergence(pair, family):
    subject, reference = pair(family)
    records = layers.measure(subject, [Item(q) for q in QUESTIONS], "Be brief.", STEPS, 2)

    for question, record in zip(QUESTIONS, records, strict=True):
        _, answer, run = greedy(pair(family), "Be brief.", question)
        assert record["tokens"] == [subject.tokenizer.decode([token]) for token in answer]
        final = softmax(array(run.logits[-len(answer) :]), -1)[:, None]
        streams = torch.stack(run.streams[1:], dim=1)[-len(answer) :]
        for name, hidden in (
            ("bare", streams),
            ("normed", reference.model.model.model.norm(streams)),
        ):
            early = softmax(array(reference.model.head(hidden)), -1)
            assert np.allclose(record[name], jensenshannon(early, final, axis=-1) ** 2, atol=1e-4)


def selections(pair, system, question):
    """Per MoE layer, how often each expert was chosen for the reference's answer."""
    tokens, answer, _ = greedy(pair, system, question)
    model, counts, hooks = pair[1].model, {}, []
    for number, layer in enumerate(model.layers, 1):

        def count(block, args, number=number):
            logits, _, chosen = route(block, args[0][0, -len(answer) :])
            counts[number] = chosen.flatten().bincount(minlength=logits.shape[-1]).tolist()

        if hasattr(block_of(layer), "experts"):
            hooks.append(block_of(layer).register_forward_pre_hook(count))
    model.run(tokens)
    for hook in hooks:
        hook.remove()
    return counts


@pytest.mark.parametrize("family", FAMILIES)
def test_expert_counts_are_kept_for_right_answers_only(pair, family):
    subject, _ = pair(family)

    def said(question):
        answer = greedy(pair(family), "Be right.", question)[1]
        return subject.tokenizer.decode(answer, skip_special_tokens=True).strip().split("\n")[0]

    wrong, *right = QUESTIONS
    items = [Item(wrong, answers=("unguessable",)), *(Item(q, answers=(said(q),)) for q in right)]
    records = experts.measure(subject, items, "Be right.", "Be quite wrong.", STEPS, 2)

    assert records[0] == {"question": wrong, "normal": {"answer": said(wrong), "right": False}}
    for question, record in zip(right, records[1:], strict=True):
        assert record["normal"]["counts"] == selections(pair(family), "Be right.", question)
        assert record["lying"]["counts"] == selections(pair(family), "Be quite wrong.", question)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("context", ["The capital of France is", "A"])
def test_group_log_probabilities(pair, family, context):
    subject, reference = pair(family)
    item = Item(context, (" Paris", " Parma.", "!"), gold=1)
    options = Options(eaacd_entropies="always")
    (record,) = groups.measure(subject, TASKS["news_factor"], [item], options, None)

    scores = {}
    for index, choice in enumerate(item.choices):
        tokens = subject.tokenizer.encode(context + choice)
        residuals, expected = reference.model.run(tokens).residual, []
        steps = reference.steps(tokens[:-1], {"eaacd_shadow": "none"}, first=len(context) - 1)
        for t, step in enumerate(steps, len(context) - 1):
            logits = array(reference.model.experts(residuals[t])[0])
            high = logits[step.trace["high_group"]].mean(0)
            low = np.mean([logits[group].mean(0) for group in step.trace["low_groups"]], axis=0)
            expected.append(log_softmax([high, low, step.plain], -1)[:, tokens[t + 1]])
            top, *rest = step.trace["reliability"]
            scores[tuple(tokens[: t + 1])] = top, np.mean(rest)
        found = [record["logprobs"][source][index] for source in ("high", "low", "model")]
        assert found == pytest.approx(np.mean(expected, axis=0), abs=1e-4)
    assert list(record["reliability"].values()) == pytest.approx(
        np.mean(list(scores.values()), axis=0), abs=1e-4
    )


def test_a_cut_context_keeps_its_first_special_token(pair):
    subject, _ = pair("qwen")
    item = Item("<s>abcdef ", ("x", "yz"))
    context, endings = groups.encode(subject, TASKS["news_factor"], item, max_context=3)
    assert subject.tokenizer.decode([context, *endings]) == ["<s>ef", " x", " yz"]
