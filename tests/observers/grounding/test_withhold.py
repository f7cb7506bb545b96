"""`grounding=withhold` drops the flagged sentences, and leaves no trace of their words."""

import json

import pytest

from tests.observers.grounding.asking import (
    ANSWER,
    BODIES,
    CALL,
    CHAT,
    COMPLETIONS,
    INVENTED,
    MESSAGES,
    SHIPS,
    SOUND,
    THINKING,
    TOOLS,
    ask,
    each_way,
    every_route,
)

pytestmark = pytest.mark.older

NAMED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "look"}}}


@pytest.fixture
def withholding(saying):
    return lambda text, **options: saying(text, grounding="withhold", **options)


@each_way
@every_route
def test_a_flagged_sentence_keeps_only_its_entry(bot, withholding, route, stream):
    reply = ask(bot, withholding(ANSWER), stream, route)
    assert (reply.text, reply.spelled) == (f"{SOUND} {SHIPS}", [SOUND, "", SHIPS])
    assert [each["flagged"] for each in reply.sentences] == [False, True, False]
    assert reply.sentences[1]["start"] == len(SOUND)
    assert "quid" not in json.dumps(reply.parts)


@each_way
@pytest.mark.parametrize(
    ("answer", "left"),
    [
        (f"{INVENTED} {SHIPS}", SHIPS),
        (f"{SOUND} {INVENTED}", SOUND),
        (f"{SOUND}\n{INVENTED} {INVENTED} {SHIPS}", f"{SOUND}\n{SHIPS}"),
        (f"{SOUND} {INVENTED}\n{SHIPS}", f"{SOUND}\n{SHIPS}"),
        (f"So:\n  - {INVENTED}\n  - {SHIPS}", f"So:\n  - {SHIPS}"),
        (f"{INVENTED}\n```\nx = 77\n```", "```\nx = 77\n```"),
        ("可以退货。这要77元。这很好。", "可以退货。这很好。"),
    ],
    ids=["first", "last", "two", "line's end", "list item", "code", "chinese"],
)
def test_what_is_left_reads_well_and_its_tokens_say_no_more(
    bot, withholding, tokenizer, answer, left, stream
):
    body = {"return_token_ids": True, "logprobs": True, "top_logprobs": 0}
    reply = ask(bot, withholding(answer), stream, **body)
    assert reply.text == left
    assert all(text in left for text in reply.spelled)
    tokens = [token for choice in reply.choices for token in choice.get("token_ids") or ()]
    scored = [x for c in reply.choices for x in (c.get("logprobs") or {}).get("content") or ()]
    assert len(scored) == len(tokens)
    spelled = "".join(tokenizer.decode(tokens, skip_special_tokens=True).split())
    # A token that is part of both a kept and a dropped sentence goes.
    assert spelled == "".join(left.split()).replace("。这", "")


@each_way
def test_a_route_of_bare_tokens_loses_them_too(bot, withholding, tokenizer, stream):
    params = {"max_tokens": 99, "detokenize": False, "extra_args": withholding(ANSWER)}
    body = {"token_ids": tokenizer.encode(BODIES[COMPLETIONS]["prompt"]), "stream": stream}
    text = bot.post("/inference/v1/generate", **body, sampling_params=params).text
    parts = [json.loads(x.removeprefix("data: ")) for x in text.split("\n\n") if "{" in x]
    tokens = [token for part in parts for token in part["choices"][0]["token_ids"]]
    assert tokenizer.decode(tokens, skip_special_tokens=True) == f"{SOUND} {SHIPS}"


@pytest.mark.parametrize("gap", [" ", "\n", "\n\n", "  "])
def test_a_sentence_arrives_within_three_tokens_of_its_end(bot, withholding, tokenizer, gap):
    """Each step takes long enough that the count of generated tokens can be read in between."""
    text, before = "", bot.metric("eaacd_tokens_total")
    body = {"model": bot.model, "messages": MESSAGES, "stream": True}
    body["vllm_xargs"] = withholding(f"Yes.{gap}Then more", pause=0.25)
    with bot.http.stream("POST", CHAT, json=body) as response:
        for line in (line for line in response.iter_lines() if line.startswith("data: {")):
            text += json.loads(line[6:])["choices"][0]["delta"]["content"]
            if "Yes." in text:
                generated = bot.metric("eaacd_tokens_total") - before
                break
    assert generated <= len("Yes.") + 3
    bot.wait_for(lambda: not bot.metric("vllm:num_requests_running"))


@each_way
@every_route
def test_a_reply_that_loses_every_sentence_is_a_decline(bot, withholding, route, stream):
    reply = ask(bot, withholding(f"{INVENTED} Or 88.", decline_text="Sorry."), stream, route)
    assert (reply.text, reply.spelled) == ("Sorry.", ["", ""])
    assert any(word in json.dumps(reply.parts) for word in ("content_filter", '"refusal"'))


@each_way
def test_reasoning_and_tool_calls_pass(bot, withholding, stream):
    text = f"<think>Say 55. Go.</think>{INVENTED}\n{CALL}"
    reply = ask(bot, withholding(text), stream, tools=TOOLS, **THINKING)
    messages = [choice["delta" if stream else "message"] for choice in reply.choices]
    assert "".join(message.get("reasoning") or "" for message in messages) == "Say 55. Go."
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    assert (
        json.loads("".join(c.get("arguments") or "" for c in calls))["text"] == "It is 99. Or 98."
    )
    assert (reply.text, reply.choices[-1]["finish_reason"]) == ("", "tool_calls")


@each_way
def test_an_answer_declined_for_its_risk_cites_nothing(bot, saying, stream):
    reply = ask(bot, saying(ANSWER, risk="decline", risk_threshold=0), stream)
    assert (reply.text, reply.spelled) == ("I don't know.", ["", "", ""])
    assert not any(each["citations"] for each in reply.sentences)


@each_way
def test_an_answer_accepted_for_its_risk_is_still_edited(bot, withholding, stream):
    reply = ask(bot, withholding(ANSWER, risk="decline", risk_threshold=1), stream)
    assert reply.spelled == [SOUND, "", SHIPS]


def test_a_request_may_set_the_threshold(bot, withholding):
    assert ask(bot, withholding(ANSWER, grounding_threshold=1)).text == ANSWER


def test_sentences_are_counted(bot, withholding, saying):
    names = [f"eaacd_{name}_sentences_total" for name in ("judged", "flagged", "withheld")]
    before = [*map(bot.metric, names)]
    ask(bot, saying(ANSWER))
    ask(bot, withholding(ANSWER))
    assert [bot.metric(name) - old for name, old in zip(names, before, strict=True)] == [6, 2, 1]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (CHAT, {"response_format": {"type": "json_object"}}, "structured output"),
        (CHAT, {"structured_outputs": {"regex": "a+"}, "stream": True}, "structured output"),
        ("/v1/decoding/explain", {}, "a trace shows every token"),
    ],
)
def test_it_is_refused_where_it_cannot_work(bot, route, body, cause):
    response = bot.post(route, messages=MESSAGES, vllm_xargs={"grounding": "withhold"}, **body)
    assert response.status_code == 400 and cause in response.text


def test_the_grammar_of_a_named_tool_is_no_reason_to_refuse(bot):
    reply = ask(bot, {"grounding": "withhold"}, max_tokens=5, **NAMED)
    assert reply.sentences == []
