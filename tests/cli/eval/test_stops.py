from dataclasses import replace
from statistics import fmean

import pytest

from eaacd_vllm.cli.common import stops
from eaacd_vllm.cli.common.journal import Journal
from eaacd_vllm.cli.common.prompts import Prompts
from eaacd_vllm.cli.endorse.endorsement import EndorseOptions, Endorser
from eaacd_vllm.cli.eval.data.tasks import TASKS
from eaacd_vllm.cli.eval.run.asker import Asker
from eaacd_vllm.cli.eval.run.contenders import PLAIN


@pytest.mark.parametrize(
    ("tokens", "answer", "length"),
    [
        (["\n", "\n", "Can", "berra", ".\n", "Q"], "Canberra.", 5),
        ([" Lima", "\n", "\n"], "Lima", 2),
        ([" ", "\n", "Li", "ma"], "Lima", 4),
        (["\n", "A", " Q", ":", "\n"], "A ", 4),
        (["\n", "\n"], "", 2),
    ],
)
def test_an_answer_starts_at_its_first_visible_character(tokens, answer, length):
    assert stops.first_answer("".join(tokens), ("\n", "Q:")) == answer
    assert stops.answer_length(tokens, ("\n", "Q:")) == length


@pytest.fixture(scope="module")
def opens_blank(server):
    """A prompt whose answer opens with whitespace, that answer, and a task that stops there."""
    prompts = [f"Question {n}" for n in range(300)]
    choices = server.complete(prompts, PLAIN.xargs, max_tokens=3, ignore_eos=False, logprobs=0)
    for prompt, choice in zip(prompts, choices, strict=True):
        blank, rest = choice["text"][:1], choice["text"][1:]
        if blank.isspace() and len(rest) == 2 and rest == "".join(rest.split()):
            return prompt, choice, replace(TASKS["custom"], stop=(blank,), max_tokens=3)
    pytest.fail("no answer opens with whitespace")


@pytest.mark.parametrize("traced", [False, True])
def test_a_blank_first_line_does_not_end_an_answer(client, opens_blank, tmp_path, traced):
    prompt, whole, task = opens_blank

    def answer():
        asker = Asker(PLAIN, task, Prompts(client), Journal(tmp_path, client.origin), traced)
        return asker.answering(prompt, prompt).run()

    first = answer()
    assert first.text == whole["text"][1:]
    assert first.confidence == pytest.approx(fmean(whole["logprobs"]["token_logprobs"]), abs=1e-3)
    assert len(first.trace) == 3 * traced
    assert answer() == first  # from the journal, or its time would differ


def test_nor_one_of_self_endorsement(client, opens_blank):
    prompt, whole, task = opens_blank
    options = EndorseOptions(samples=2, temperature=0.01)
    answer, _ = Endorser(Prompts(client), options, 3, task.stop).answer(prompt, prompt)
    assert answer == whole["text"][1:]


def test_the_hidden_states_end_where_the_answer_does(client, opens_blank, tmp_path):
    prompt, whole, task = opens_blank
    task = replace(task, stop=(*task.stop, whole["text"][1]))
    asker = Asker(PLAIN, task, Prompts(client), Journal(tmp_path, client.origin), True, [2])
    reply = asker.answering(prompt, prompt).run()
    request = {"prompt": prompt, "temperature": 0, "vllm_xargs": PLAIN.xargs}
    (choice,) = client.explain(**request, max_tokens=2)["choices"]
    assert len(reply.trace) == 2
    assert reply.hidden_means[2].tolist() == pytest.approx(choice["hidden_means"]["2"], abs=5e-3)
