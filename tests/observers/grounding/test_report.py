"""`grounding=report`, and reading a message back."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from scipy.special import expit

from tests.observers.grounding.asking import (
    ANSWER,
    BODIES,
    CALL,
    CHAT,
    COMPLETIONS,
    GROUND,
    INVENTED,
    MESSAGES,
    QUESTION,
    RETURNS,
    SHIPPING,
    SHIPS,
    SOUND,
    THINKING,
    TOOLS,
    Reply,
    ask,
    assert_same,
    each_way,
    every_route,
    read_back,
)
from tests.support.grounding import INTERCEPT, LAYER, WEIGHTS, expected_score
from tests.support.reference import Reference

pytestmark = pytest.mark.older


def test_scores_match_the_reference_and_citations_point_into_the_passages(bot, saying, tokenizer):
    reply, reference = ask(bot, saying(ANSWER)), Reference(tokenizer.name_or_path)
    tokens, expected = tokenizer.encode(BODIES[COMPLETIONS]["prompt"]), []
    for text in (SOUND, f" {INVENTED}", f" {SHIPS}"):
        start, tokens = len(tokens), tokens + tokenizer.encode(text)
        expected.append(expected_score(reference, tokens, start, len(tokens), "77" in text))
    assert reply.scores == pytest.approx(expected, rel=1e-3)
    assert reply.spelled == [SOUND, INVENTED, SHIPS]
    assert [(each["index"], each["flagged"]) for each in reply.sentences] == [
        (0, False),
        (1, True),
        (2, False),
    ]
    named = {"id": "returns", "title": "Returns", "url": "https://shop.example/r"}
    assert [each["citations"] for each in reply.sentences] == [
        [{"passage": 0, **named, "start": 25, "end": len(RETURNS), "text": RETURNS[25:]}],
        [],
        [{"passage": 1, "id": None, "start": 0, "end": len(SHIPPING), "text": SHIPPING}],
    ]


@each_way
@every_route
def test_every_route_agrees_with_reading_back(bot, saying, route, stream):
    assert_same(ask(bot, saying(ANSWER), stream, route), read_back(bot, ANSWER))


@each_way
@pytest.mark.parametrize(
    "answer",
    ["  Naïve 😀 café.\n\n1. We ship.\n2. It costs 3.50 each.\n", "可以退货。这要77元。好"],
    ids=["list", "chinese"],
)
def test_offsets_count_code_points_of_the_clients_text(bot, saying, answer, stream):
    reply = ask(bot, saying(answer), stream)
    assert_same(reply, read_back(bot, answer))
    assert reply.spelled in (
        ["Naïve 😀 café.", "1. We ship.", "2. It costs 3.50 each."],
        ["可以退货。", "这要77元。", "好"],
    )


@pytest.mark.parametrize("method", ["eaacd", "cad"])
def test_any_method_gives_the_same_sentences_for_the_same_text(bot, saying, method):
    assert_same(ask(bot, saying(ANSWER, decoding=method)), read_back(bot, ANSWER))


def test_it_changes_no_token_and_keeps_the_skip(bot):
    body = {"max_tokens": 30, "return_token_ids": True, "temperature": 0.8, "seed": 1}
    options = {"decoding": "eaacd", "eaacd_min_lambda": 0.5}
    before = bot.metric("eaacd_skipped_tokens_total")
    on = ask(bot, options, **body)
    assert bot.metric("eaacd_skipped_tokens_total") > before
    off = ask(bot, options | {"grounding": "off"}, **body)
    assert on.choices[0]["token_ids"] == off.choices[0]["token_ids"]
    assert on.sentences and "sentences" not in off.choices[0]["message"]


def test_the_stream_helper_ends_with_every_sentence_and_annotation(bot, client, saying):
    answer = f"{ANSWER} {SOUND}"
    body = {"model": bot.model, "messages": MESSAGES, "extra_body": {"vllm_xargs": saying(answer)}}
    with client.chat.completions.stream(**body, n=2) as stream:
        streamed = stream.get_final_completion().choices
    (whole,) = client.chat.completions.create(**body).choices
    for message in (choice.message for choice in (*streamed, whole)):
        assert_same(Reply(answer, message.sentences, []), read_back(bot, answer))
        cited = [each.url_citation for each in message.annotations]
        assert [(c.url, c.title, answer[c.start_index : c.end_index]) for c in cited] == 2 * [
            ("https://shop.example/r", "Returns", SOUND)
        ]


def test_a_response_has_its_annotations_too(bot, client, saying):
    extra = {"vllm_xargs": saying(ANSWER)}
    response = client.responses.create(model=bot.model, input=QUESTION, extra_body=extra)
    (cited,) = response.output[0].content[0].annotations
    assert response.output_text[cited.start_index : cited.end_index] == SOUND


@each_way
def test_an_echo_moves_the_offsets(bot, saying, stream):
    reply = ask(bot, saying(SHIPPING), stream, COMPLETIONS, echo=True)
    assert reply.sentences[0]["start"] == len(BODIES[COMPLETIONS]["prompt"])
    begun = [*MESSAGES, {"role": "assistant", "content": f"{SHIPS}|"}]
    body = {"messages": begun, "continue_final_message": True, "add_generation_prompt": False}
    reply = ask(bot, saying(SHIPS), stream, echo=True, **body)
    assert (reply.sentences[0]["start"], reply.spelled) == (len(SHIPS) + 1, [SHIPS])


@each_way
def test_reasoning_code_and_tool_calls_are_not_judged(bot, saying, stream):
    text = f"<think>{SOUND} Or 55?</think>\n{SOUND}\n```\nx = 1. Y\n```\n{SHIPS}\n{CALL}"
    reply = ask(bot, saying(text), stream, tools=TOOLS, **THINKING)
    assert reply.spelled == [SOUND, SHIPS]
    assert reply.choices[-1]["finish_reason"] == "tool_calls"


@each_way
def test_a_stop_string_ends_the_last_sentence(bot, saying, stream):
    reply = ask(bot, saying(ANSWER), stream, stop=[" 77 quid"])
    assert reply.spelled == [SOUND, "It costs"]
    assert_same(reply, read_back(bot, f"{SOUND} It costs"))


def test_a_sentence_that_the_model_never_read_is_flagged(bot, saying):
    reply = ask(bot, saying(ANSWER), max_tokens=len(SOUND) + 1)
    assert (reply.spelled[-1], reply.scores[-1]) == ("It", 1)


def test_documents_are_passages_where_the_template_prints_them(bot, saying):
    documents = [{"title": "hidden", "text": "We ship on Monday only."}]
    documents.append({"doc_id": "7", "title": "Post", "text": SHIPPING})
    body = {"messages": [{"role": "user", "content": "When?"}], "documents": documents}
    reply = ask(bot, saying(SHIPS), **body)
    (cited,) = reply.sentences[0]["citations"]
    assert (cited["passage"], cited["id"], cited["title"]) == (1, "7", "Post")
    assert_same(reply, read_back(bot, SHIPS, **body))


def test_the_default_skips_and_counts_a_request_with_no_passage(bot, saying):
    before = bot.metric("eaacd_unjudged_requests_total")
    reply = ask(bot, saying(SHIPS), messages=[{"role": "user", "content": "Hi"}])
    assert "sentences" not in reply.choices[0]["message"]
    assert bot.metric("eaacd_unjudged_requests_total") == before + 1


def test_reading_back_uses_the_prefix_cache_and_is_not_counted_as_traffic(bot):
    names = "eaacd_judged_sentences_total", "eaacd_requests_total", "vllm:prefix_cache_hits_total"
    first = read_back(bot, ANSWER, cache_salt="fresh")
    judged, requests, hits = map(bot.metric, names)
    assert_same(read_back(bot, ANSWER, cache_salt="fresh"), first)
    prompt = len(BODIES[COMPLETIONS]["prompt"])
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


def test_hidden_means_give_the_score(bot):

    (sentence,) = read_back(bot, SOUND, hidden_means=True).sentences
    log_odds = INTERCEPT + WEIGHTS @ sentence["hidden_means"][str(LAYER)]
    assert read_back(bot, SOUND).scores == pytest.approx([expit(log_odds)], 1e-4)


@pytest.mark.parametrize("content", ["", " \n", None, "```\ncode\n```"])
def test_a_message_with_no_sentence(bot, content):
    assert read_back(bot, content).sentences == []


REPLY = {"role": "assistant", "content": SOUND}
BARE = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (CHAT, {"messages": BARE, "vllm_xargs": {"grounding": "report"}}, "has no <doc>"),
        (CHAT, {"vllm_xargs": {"grounding": "on"}}, "off, report or withhold"),
        (CHAT, {"vllm_xargs": {"grounding_threshold": 2}}, "a number from 0 to 1"),
        (CHAT, {"vllm_xargs": {"grounding_model": "x"}}, "start-up only"),
        (CHAT, {"vllm_xargs": {"eaacd_documents": "x"}}, "Unknown option"),
        (CHAT, {"grounding": "report"}, "put it in vllm_xargs"),
        (CHAT, {"use_beam_search": True, "max_tokens": 2}, "needs grounding=off"),
        (GROUND, {"messages": MESSAGES}, "must be the assistant's"),
        (GROUND, {"messages": []}, "must be the assistant's"),
        (GROUND, {"messages": [*BARE, REPLY]}, "needs a passage"),
        (GROUND, {"messages": [*BARE, REPLY | {"content": "<doc>a</doc>"}]}, "needs a passage"),
        (GROUND, {"messages": [*MESSAGES, REPLY | {"content": [{"type": "x"}]}]}, "only text"),
        (GROUND, {"messages": [*MESSAGES, REPLY | {"content": "a" * 2000}]}, "1024"),
        (GROUND, {"messages": [*MESSAGES, REPLY | {"content": "a\ud800"}]}, ""),
        (GROUND, {"vllm_xargs": {"grounding": "off"}}, "must not be off"),
        (GROUND, {"vllm_xargs": {"passage": "absent"}}, "not in the rendered prompt"),
        (GROUND, {"vllm_xargs": {"decoding": "dola"}}, "decoding must be one of"),
        (GROUND, {"truncate_prompt_tokens": 9}, "truncate_prompt_tokens"),
        (GROUND, {"hidden_means": "yes"}, "true or false"),
    ],
)
def test_bad_input_gets_a_400_that_names_the_cause(bot, route, body, cause):
    messages = MESSAGES if route == CHAT else [*MESSAGES, REPLY]
    sent = json.dumps({"model": bot.model, "messages": messages} | body)
    response = bot.http.post(route, content=sent, headers={"content-type": "application/json"})
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_a_server_with_no_file_says_how_to_get_one(server):
    response = server.post(GROUND, messages=[*MESSAGES, REPLY])
    assert response.status_code == 400 and "eaacd tune --grounding" in response.text
