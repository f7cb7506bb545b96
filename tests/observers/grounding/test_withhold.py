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
    NOTICE,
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
    """With no notice, unless a test asks for one."""
    return lambda text, **more: saying(
        text, **{"grounding": "withhold", "withheld_text": ""} | more
    )


@each_way
@every_route
def test_a_flagged_sentence_keeps_only_its_entry(bot, saying, route, stream):
    reply = ask(bot, saying(ANSWER, grounding="withhold"), stream, route)
    assert (reply.text, reply.spelled) == (f"{SOUND} {SHIPS}\n\n{NOTICE}", [SOUND, "", SHIPS])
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


@pytest.mark.parametrize("gap", [" ", "\n\n"])
def test_a_sentence_arrives_while_the_next_is_being_written(bot, withholding, gap):
    text, before = "", bot.metric("eaacd_tokens_total")
    body = {"model": bot.model, "messages": MESSAGES, "stream": True}
    body["vllm_xargs"] = withholding(f"Fine.{gap}Then {'more ' * 100}", pause=0.1)
    with bot.http.stream("POST", CHAT, json=body) as response:
        for line in (line for line in response.iter_lines() if line.startswith("data: {")):
            text += json.loads(line[6:])["choices"][0]["delta"].get("content", "")
            if text:
                generated = bot.metric("eaacd_tokens_total") - before
                break
    assert "Fine.".startswith(text) and generated < 100
    bot.wait_for(lambda: not bot.metric("vllm:num_requests_running"))


@each_way
@pytest.mark.parametrize(
    "question",
    [
        "<doc></doc> How long?",
        "<doc> </doc> How long?",
        f"<dog>{SHIPS}</dog> How long?",
        f"<doc>{SHIPS} How long?",
        "Cite a <doc> by its id. How long?",
    ],
    ids=["empty", "blank", "misspelt", "unclosed", "mentioned"],
)
@pytest.mark.parametrize("own_tag", [{}, {"passage_tag": "doc"}], ids=["server's", "request's"])
def test_a_request_with_no_source_is_judged(bot, withholding, question, own_tag, stream):
    messages = [{"role": "user", "content": question}]
    reply = ask(bot, withholding(INVENTED, **own_tag), stream, messages=messages)
    assert (reply.text, reply.choices[-1]["finish_reason"]) == ("I don't know.", "content_filter")


@each_way
@pytest.mark.parametrize(
    ("answer", "left"),
    [
        ("Hello!", "Hello!"),
        (f"Hello! {INVENTED}", "I don't know."),
        (f"Hello! {INVENTED} {SHIPS}", f"Hello! {SHIPS}"),
        (f"\n- {INVENTED}\n\n- {INVENTED}\n", "I don't know."),
        (f"{INVENTED} [1]", "I don't know."),
        ("77. That is the price.", "I don't know."),
        ('{\n "months": 24,\n "voucher": 75\n}', "I don't know."),
        (f"```markdown\n{INVENTED}\n```", "I don't know."),
        (f"{SOUND} [1] {INVENTED} [2]", f"{SOUND} [1]"),
        (f"- ```bash\n  ls\n  ```\n{INVENTED}", "- ```bash\n  ls\n  ```"),
        ("Choose plan B\u00a0. It is 7.", "Choose plan B\u00a0."),
        (f"<think>Or 7.</think>\n\n{SHIPS} {INVENTED}", f"<think>Or 7.</think>\n\n{SHIPS}"),
        (f"{SOUND} Or 7.</think>{SHIPS}", f"{SOUND}</think>{SHIPS}"),
        (f"<think>{INVENTED}", "I don't know."),
    ],
)
def test_what_the_customer_gets(bot, withholding, answer, left, stream):
    reply = ask(bot, withholding(answer, parsers=["", ""]), stream)
    assert reply.text == left
    assert all("7" not in text and text == text.strip() for text in reply.spelled)


@each_way
def test_reasoning_that_the_prompt_opened_passes(bot, withholding, stream):
    options = withholding(f"Or 7.</think>{INVENTED} {SHIPS}")
    reply = ask(bot, options, stream, COMPLETIONS, prompt=f"{MESSAGES[0]['content']}<think>\n")
    assert (reply.text, reply.spelled) == (f"Or 7.</think>{SHIPS}", ["", SHIPS])


@each_way
@every_route
@pytest.mark.parametrize("answer", [ANSWER, INVENTED], ids=["some left", "none left"])
def test_usage_counts_what_was_generated(bot, withholding, answer, route, stream):
    body = {"stream_options": {"include_usage": True}} if stream and "completions" in route else {}
    options = withholding(answer)
    parts = ask(bot, options, stream, route, **body).parts
    *_, usage = filter(None, (part.get("response", part).get("usage") for part in parts))
    assert usage.get("completion_tokens", usage.get("output_tokens")) == len(options["script"])
    if "prompt_tokens" in usage:
        assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]


@each_way
@every_route
def test_a_reply_that_loses_every_sentence_is_a_decline(bot, withholding, route, stream):
    reply = ask(bot, withholding(f"{INVENTED} Or 78.", decline_text="Sorry."), stream, route)
    assert (reply.text, reply.spelled) == ("Sorry.", ["", ""])
    assert any(word in json.dumps(reply.parts) for word in ("content_filter", '"refusal"'))


@each_way
def test_reasoning_and_tool_calls_pass(bot, withholding, stream):
    text = f"<think>Say 57. Go.</think>{INVENTED}\n{CALL}"
    reply = ask(bot, withholding(text), stream, tools=TOOLS, **THINKING)
    messages = [choice["delta" if stream else "message"] for choice in reply.choices]
    assert "".join(message.get("reasoning") or "" for message in messages) == "Say 57. Go."
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    assert (
        json.loads("".join(c.get("arguments") or "" for c in calls))["text"] == "It is 97. Or 98."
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
    assert ask(bot, withholding(SOUND, grounding_threshold=0.02)).text == SOUND  # scores 0.018
    assert ask(bot, withholding(SOUND, grounding_threshold=0.01)).text == "I don't know."


def test_sentences_are_counted(bot, withholding, saying):
    kinds = "judged", "flagged", "contradicted", "cited", "withheld"
    names = [f"eaacd_{kind}_sentences_total" for kind in kinds]
    before = [*map(bot.metric, names)]
    ask(bot, saying(f"{SHIPS} We ship 777."))
    ask(bot, withholding(ANSWER))
    assert [bot.metric(name) - old for name, old in zip(names, before, strict=True)] == [
        5,
        2,
        1,
        3,
        1,
    ]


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
    assert reply.spelled == [reply.text]  # vLLM gives a call that is cut short as content
