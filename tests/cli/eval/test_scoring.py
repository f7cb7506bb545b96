"""The shortcuts in scoring must change no score."""

import pytest

from eaacd_vllm.cli.common.client import Origin
from eaacd_vllm.cli.common.journal import Journal
from eaacd_vllm.cli.common.prompts import Prompts
from eaacd_vllm.cli.eval.data.tasks import TASKS
from eaacd_vllm.cli.eval.run.asker import Asker
from eaacd_vllm.cli.eval.run.contenders import parse_method
from eaacd_vllm.errors import UserError

PROMPT = "A context that is longer than two blocks of the cache:"
CHOICES = [" red fox", " red fog", " blue", " red", " blue"]


@pytest.mark.parametrize("spec", ["plain", "eaacd", "dola", "scmoe"])
def test_shared_prefixes_are_scored_once_and_equal_whole_scores(
    client, tmp_path, monkeypatch, spec
):
    method, prompts = parse_method(spec), Prompts(client)
    context, endings = prompts.encode_choices(PROMPT, CHOICES)
    whole = client.complete(
        prompt=[context + ending for ending in endings],
        max_tokens=0,
        echo=True,
        logprobs=1,
        vllm_xargs=method.xargs,
    )
    scored, complete = [], client.complete

    def counting(**body):
        scored.append(len(body["prompt"]) - body["vllm_xargs"]["score_from"])
        return complete(**body)

    monkeypatch.setattr(client, "complete", counting)
    asker = Asker(method, TASKS["custom"], prompts, Journal(tmp_path, Origin(None, None)))
    scores = asker.scoring(PROMPT, PROMPT, CHOICES).run()

    assert scored == [len(" red fox"), len("g"), len("blue")]  # one token a byte
    for score, ending, choice in zip(scores, endings, whole["choices"], strict=True):
        expected = choice["logprobs"]["token_logprobs"][len(context) :][: len(ending)]
        assert score.logprobs == pytest.approx(expected, abs=2e-3)


def test_a_cut_prompt_keeps_its_end_and_the_same_context_for_every_choice(client):
    prompts = Prompts(client, max_context=5000)
    context, endings = prompts.encode_choices("x" * 2000 + "end:", [" a", " a longer one"])
    assert len(context) + len(endings[1]) == client.info.max_model_len - 1
    assert context[-4:] == client.tokenize("end:", special_tokens=False)
    assert len(Prompts(client, max_context=20).encode("x" * 99, 5)) == 20


def test_an_answer_that_cannot_fit_is_refused(client):
    with pytest.raises(UserError, match="exceed the server's --max-model-len"):
        Prompts(client).encode_choices("q", [" a", "x" * 2000])


def test_a_prompts_trailing_space_is_scored_with_the_choice(client):
    prompts = Prompts(client)
    assert prompts.encode_choices("It is ", ["a", "b"]) == prompts.encode_choices(
        "It is", [" a", " b"]
    )


def test_chat_wraps_the_prompt_and_not_the_choice(client):
    context, endings = Prompts(client, chat=True).encode_choices("Hi", [" a", " b"])
    assert context == client.tokenize_chat("Hi") != client.tokenize("Hi")
    assert endings[0] == client.tokenize("a", special_tokens=False)
