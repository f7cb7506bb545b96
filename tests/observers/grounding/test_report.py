"""`grounding=report`, and reading a message back."""

import json

import pytest

from eaacd_vllm.observers.grounding.checker.evidence import MAX_QUOTE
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

pytestmark = pytest.mark.older


def test_sentences_are_flagged_or_cite_the_passages(bot, saying):
    reply = ask(bot, saying(f"{ANSWER} Return shoes within 777 days."))
    assert reply.spelled == [SOUND, INVENTED, SHIPS, "Return shoes within 777 days."]
    assert [(each["index"], each["flagged"], each["reason"]) for each in reply.sentences] == [
        (0, False, None),
        (1, True, "unsupported"),
        (2, False, None),
        (3, True, "contradicted"),
    ]
    named = {"id": "returns", "title": "Returns", "url": "https://shop.example/r"}
    returns = {"passage": 0, **named, "start": 25, "end": len(RETURNS), "text": RETURNS[25:]}
    shipping = {"passage": 1, "id": None, "start": 0, "end": len(SHIPPING), "text": SHIPPING}
    assert [each["citations"] for each in reply.sentences] == [[returns], [], [shipping], []]
    assert [each["conflicts"] for each in reply.sentences] == [[], [], [], [returns]]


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
def test_reasoning_and_tool_calls_are_not_judged_and_code_is_passed_over(bot, saying, stream):
    text = f"<think>{SOUND} Or 55?</think>\n{SOUND}\n```\nx = 1. Y\n```\n{SHIPS}\n{CALL}"
    reply = ask(bot, saying(text), stream, tools=TOOLS, **THINKING)
    assert reply.spelled == [SOUND, "```\nx = 1. Y\n```", SHIPS]
    assert [each.get("code") for each in reply.sentences] == [None, True, None]
    assert reply.scores[1] is None
    assert reply.choices[-1]["finish_reason"] == "tool_calls"


@each_way
def test_a_stop_string_ends_the_last_sentence(bot, saying, stream):
    reply = ask(bot, saying(ANSWER), stream, stop=[" 77 quid"])
    assert reply.spelled == [SOUND, "It costs"]
    assert_same(reply, read_back(bot, f"{SOUND} It costs"))


def test_documents_are_sources(bot, saying):
    documents = [{"title": "hidden", "text": "Shoes are red."}]
    documents.append({"doc_id": "7", "title": "Post", "text": SHIPPING})
    body = {"messages": [{"role": "user", "content": "When?"}], "documents": documents}
    reply = ask(bot, saying(SHIPS), **body)
    (cited,) = reply.sentences[0]["citations"]
    assert (cited["passage"], cited["id"], cited["title"]) == (1, "7", "Post")
    assert_same(reply, read_back(bot, SHIPS, **body))


CALLED = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
TOOL_RESULTS = {
    CHAT: {
        "messages": [
            {"role": "user", "content": "When?"},
            {"role": "assistant", "content": None, "tool_calls": [CALLED]},
            {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": SHIPPING}]},
        ]
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": "When?"},
            {"type": "function_call", "call_id": "c", **CALLED["function"]},
            {"type": "function_call_output", "call_id": "c", "output": SHIPPING},
        ]
    },
    "/v1/messages": {
        "messages": [
            {"role": "user", "content": "When?"},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": SHIPPING}],
            },
        ]
    },
}


@pytest.mark.parametrize("route", TOOL_RESULTS)
def test_a_tools_result_is_a_source_in_every_spelling(bot, saying, route):
    (sentence,) = ask(bot, saying(SHIPS), route=route, **TOOL_RESULTS[route]).sentences
    place = {"start": 0, "end": len(SHIPPING), "text": SHIPPING}
    assert sentence["citations"] == [{"message": 2, "role": "tool", **place}]


def test_only_the_listed_roles_are_sources(bot, saying):
    def cited(**options):
        messages = [{"role": role, "content": SHIPPING} for role in ("assistant", "user")]
        (sentence,) = ask(bot, saying(SHIPS, **options), messages=messages).sentences
        return [each["role"] for each in sentence["citations"]]

    assert (cited(), cited(grounding_roles="system,user")) == ([], ["user"])


def test_a_batch_of_chats_is_judged_chat_by_chat(bot, saying):
    chats = [[{"role": "system", "content": text}] for text in (RETURNS, SHIPPING)]
    xargs = saying(f"{INVENTED} {SHIPS}", grounding="withhold", withheld_text="")
    response = bot.post(f"{CHAT}/batch", messages=chats, vllm_xargs=xargs, max_tokens=99)
    messages = [choice["message"] for choice in response.json()["choices"]]
    assert [message["content"] for message in messages] == [SHIPS, SHIPS]
    assert [len(message["sentences"][1]["citations"]) for message in messages] == [0, 1]


def test_judging_a_written_reply_needs_no_model_and_is_not_counted_as_traffic(bot):
    names = "eaacd_judged_sentences_total", "eaacd_requests_total", "vllm:prompt_tokens_total"
    before = [*map(bot.metric, names)]
    longer_than_the_context = [{"role": "system", "content": f"{'Shoes. ' * 500}{SHIPPING}"}]
    (sentence,) = read_back(bot, SHIPS, longer_than_the_context).sentences
    assert sentence["citations"][0]["start"] == 3500
    assert [*map(bot.metric, names)] == before


@pytest.mark.parametrize("content", ["", " \n", None])
def test_a_message_with_no_sentence(bot, content):
    assert read_back(bot, content).sentences == []


def test_a_long_passage_with_no_full_stop_gives_short_citations(bot):
    messages = [{"role": "system", "content": "we ship parcels " * 7000}]
    sentences = read_back(bot, "We ship parcels. " * 50, messages).sentences
    lengths = {len(cited["text"]) for each in sentences for cited in each["citations"]}
    assert lengths and max(lengths) <= MAX_QUOTE


REPLY = {"role": "assistant", "content": SOUND}
TOO_MANY = [{"role": "system", "content": "<doc>a</doc>" * 4097}]
TOO_LONG = [{"role": "system", "content": "a" * 2_000_001}]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (CHAT, {"vllm_xargs": {"grounding_roles": "bot"}}, "any of system, developer"),
        (CHAT, {"vllm_xargs": {"passage": "absent"}}, "not in the rendered prompt"),
        (CHAT, {"documents": [{"text": "a" * 2_000_001, "title": "hidden"}]}, "2,000,000 char"),
        (CHAT, {"vllm_xargs": {"grounding": "on"}}, "off, report, withhold or decline"),
        (CHAT, {"vllm_xargs": {"grounding_threshold": 2}}, "a number from 0 to 1"),
        (CHAT, {"vllm_xargs": {"grounding_model": "x"}}, "start-up only"),
        (CHAT, {"vllm_xargs": {"eaacd_request_number": "x"}}, "Unknown option"),
        (CHAT, {"grounding": "report"}, "put it in vllm_xargs"),
        (CHAT, {"use_beam_search": True, "max_tokens": 2}, "needs grounding=off"),
        (GROUND, {"messages": MESSAGES}, "must be the assistant's"),
        (GROUND, {"messages": []}, "must be the assistant's"),
        (GROUND, {"messages": [*TOO_MANY, REPLY]}, "up to 4,096 sources, not 4,097"),
        (GROUND, {"messages": [*TOO_LONG, REPLY]}, "up to 2,000,000 characters"),
        (GROUND, {"messages": [*MESSAGES, REPLY | {"content": [{"type": "x"}]}]}, "only text"),
        (GROUND, {"messages": [*MESSAGES, REPLY | {"content": "a" * 200_001}]}, "up to 200,000"),
        (GROUND, {"vllm_xargs": {"grounding": "off"}}, "must not be off"),
        (GROUND, {"vllm_xargs": {"decoding": "dola"}}, "decoding must be one of"),
        (GROUND, {"truncate_prompt_tokens": 9}, "truncate_prompt_tokens"),
    ],
)
def test_bad_input_gets_a_400_that_names_the_cause(bot, route, body, cause):
    messages = MESSAGES if route == CHAT else [*MESSAGES, REPLY]
    sent = json.dumps({"model": bot.model, "messages": messages} | body)
    response = bot.http.post(route, content=sent, headers={"content-type": "application/json"})
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_half_a_character_is_judged_like_any_other(bot):
    messages = [{"role": "system", "content": "a\ud800"}, REPLY | {"content": "a\ud800"}]
    sent = json.dumps({"model": bot.model, "messages": messages})
    response = bot.http.post(GROUND, content=sent, headers={"content-type": "application/json"})
    assert response.json()["sentences"][0]["citations"][0]["text"] == "a?"


def test_a_server_with_no_checker_says_how_to_get_one(server):
    response = server.post(GROUND, messages=[*MESSAGES, REPLY])
    assert response.status_code == 400 and "a grounding key in --decoding-config" in response.text
