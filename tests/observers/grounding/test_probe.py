"""A stored probe, as a second opinion beside the checker."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from scipy.special import expit

from tests.observers.grounding.asking import (
    ANSWER,
    BODIES,
    CHAT,
    COMPLETIONS,
    GROUND,
    INVENTED,
    MESSAGES,
    SHIPS,
    SOUND,
    Reply,
    ask,
    assert_same,
    each_way,
    every_route,
    read_back,
)
from tests.support import bots
from tests.support.checker import checker_file
from tests.support.grounding import (
    expected_score,
    probe_config,
)

pytestmark = pytest.mark.slow
UNFLAGGED = expit(-4)  # the checker's score


@pytest.fixture(scope="module")
def bot(tokenizer, tmp_path_factory):
    """Its checker flags a 7, and its probe any number that the prompt lacks. It prefills in chunks
    of 64, and its KV cache holds 1,280 tokens."""
    folder, model = tmp_path_factory.mktemp("probe"), tokenizer.name_or_path
    config = probe_config(folder, model) | {"grounding_checker": checker_file(folder)}
    config |= {"grounding": "report", "passage_tag": "doc"}
    flags = ("--max-num-seqs", 8, "--max-num-batched-tokens", 64)
    flags += ("--block-size", 16, "--num-gpu-blocks-override", 80)
    with bots.serve_bot(tokenizer, folder, "plain,eaacd,cad", config, *flags) as running:
        yield running


def test_its_scores_match_the_reference_and_can_add_a_flag(bot, saying, tokenizer):
    from tests.support.reference import Reference

    invented, reference = "It costs 55 quid.", Reference(tokenizer.name_or_path)
    reply = ask(bot, saying(f"{SOUND} {invented} {SHIPS}"))
    tokens, expected = tokenizer.encode(BODIES[COMPLETIONS]["prompt"]), []
    for text in (SOUND, f" {invented}", f" {SHIPS}"):
        start, tokens = len(tokens), tokens + tokenizer.encode(text)
        expected.append(expected_score(reference, tokens, start, len(tokens), "55" in text))
    assert reply.scores == pytest.approx([max(UNFLAGGED, each) for each in expected], rel=1e-3)
    assert [each["flagged"] for each in reply.sentences] == [False, True, False]
    assert reply.sentences[1]["citations"] == []


def test_it_never_clears_a_flag(bot, saying):
    suggested = [{"role": "user", "content": INVENTED}]
    assert ask(bot, saying(INVENTED), messages=suggested).scores == [1]


@each_way
@every_route
def test_every_route_agrees_with_reading_back(bot, saying, route, stream):
    answer = "Naïve 😀 55.\n\n1. We ship 6.\n可以退货。这要88元。好\n"
    assert_same(ask(bot, saying(answer), stream, route), read_back(bot, answer))


@pytest.mark.parametrize("method", ["eaacd", "cad"])
def test_any_method_gives_the_same_scores_for_the_same_text(bot, saying, method):
    answer = f"{SOUND} It is 55. Or 66."
    assert_same(ask(bot, saying(answer, decoding=method)), read_back(bot, answer))


def test_it_has_no_opinion_of_a_sentence_that_the_model_never_read(bot, saying, tokenizer):
    reply = ask(bot, saying(ANSWER), max_tokens=len(tokenizer.encode(SOUND)) + 1)
    assert (reply.spelled[-1], reply.scores[-1]) == ("It", pytest.approx(UNFLAGGED))


def test_reading_back_uses_the_prefix_cache_and_is_not_counted_as_traffic(bot, tokenizer):
    names = "eaacd_judged_sentences_total", "eaacd_requests_total", "vllm:prefix_cache_hits_total"
    first = read_back(bot, ANSWER, cache_salt="fresh")
    judged, requests, hits = map(bot.metric, names)
    assert_same(read_back(bot, ANSWER, cache_salt="fresh"), first)
    prompt = len(tokenizer.encode(BODIES[COMPLETIONS]["prompt"]))
    bot.wait_for(lambda: bot.metric(names[2]) > hits)
    assert [*map(bot.metric, names)] == [judged, requests, hits + prompt // 16 * 16]


def test_results_agree_under_preemption_and_for_each_of_n_samples(bot, tokenizer):
    body = {"max_tokens": 250, "n": 6, "temperature": 2, "seed": 3, "ignore_eos": True}
    body["allowed_token_ids"] = tokenizer.encode("\nabcdefghijklmnopqrstuvwxyz1234")
    before = bot.metric("vllm:num_preemptions_total")
    choices = bot.post(CHAT, messages=MESSAGES, **body).json()["choices"]
    assert bot.metric("vllm:num_preemptions_total") > before
    texts = [choice["message"]["content"] for choice in choices]
    with ThreadPoolExecutor(len(texts)) as pool:
        readings = list(pool.map(lambda text: read_back(bot, text), texts))
    assert sum(len(reading.sentences) for reading in readings) > 2 * len(texts)
    for choice, reading in zip(choices, readings, strict=True):  # no row read the last token
        generated = Reply(reading.text, choice["message"]["sentences"][:-1], [])
        assert_same(generated, reading._replace(sentences=reading.sentences[:-1]))


@pytest.mark.parametrize(("content", "cause"), [("a" * 2000, "1024"), ("a\ud800", "")])
def test_a_message_that_the_model_cannot_read_is_refused(bot, content, cause):
    body = {"model": bot.model, "messages": [*MESSAGES, {"role": "assistant", "content": content}]}
    headers = {"content-type": "application/json"}
    response = bot.http.post(GROUND, content=json.dumps(body), headers=headers)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]
