"""A server whose default is `risk=decline`, as its clients meet it."""

import pytest

from tests.support.harness import harness_score
from tests.support.risk import AGREEMENT
from tests.support.script import SEARCHED

MESSAGES = [{"role": "user", "content": "Who?"}]
CHAT = "/v1/chat/completions"
every_route = pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "Who?"}),
        (CHAT, {"messages": MESSAGES}),
        ("/v1/responses", {"input": "Who?"}),
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 9}),
    ],
)


@pytest.mark.parametrize("mode", ["report", "decline"])
def test_the_stream_helper_gives_the_final_verdict_or_none(client, bot, mode):
    body = {"model": bot.model, "messages": MESSAGES, "temperature": 0}
    first, final = (
        bot.post(CHAT, **body, max_tokens=n, vllm_xargs={"risk": "report"}).json()["choices"][0]
        for n in (1, 8)
    )
    assert abs(first["risk"] - final["risk"]) > 10 * AGREEMENT
    xargs = {"risk": mode, "risk_threshold": (first["risk"] + final["risk"]) / 2}
    with client.chat.completions.stream(
        **body, max_tokens=8, extra_body={"vllm_xargs": xargs}
    ) as s:
        s.until_done()
    (choice,) = s.current_completion_snapshot.choices
    verdict = pytest.approx(final["risk"], abs=AGREEMENT), final["risk"] > first["risk"]
    assert (choice.message.risk, choice.message.abstain) == verdict
    assert (choice.risk, choice.abstain) == (verdict if mode == "decline" else (None, None))


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_scoring_is_never_declined(bot, max_tokens):
    body = {"echo": True, "logprobs": 1, "max_tokens": max_tokens}
    before = bot.metric("eaacd_risk_count")
    (ours,), (off,) = (bot.complete("The sky", xargs, **body) for xargs in ({}, {"risk": "off"}))
    assert {key: ours[key] for key in off} == off
    assert bot.metric("eaacd_risk_count") == before


def test_lm_eval_gets_the_scores_of_risk_off(bot, tmp_path):
    (off,) = bot.complete("The sky is blue", {"risk": "off"}, echo=True, logprobs=1, max_tokens=0)
    expected = sum(off["logprobs"]["token_logprobs"][-len(" blue") :])
    assert harness_score(bot, tmp_path, "The sky is", "blue") == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"temperature": 0, "max_tokens": 20}, None),
        ({"max_tokens": 4}, None),
        ({"temperature": 1, "max_tokens": 4}, "at temperature 0, not 1"),
        ({"temperature": 0, "max_tokens": 100}, "of at most 20 tokens"),
    ],
)
def test_a_reply_outside_the_fit_says_so_and_is_counted(bot, body, cause):
    before = bot.metric("eaacd_outside_fit_total")
    (choice,) = bot.post(CHAT, messages=MESSAGES, ignore_eos=True, **body).json()["choices"]
    assert choice["finish_reason"] == "content_filter"
    assert cause in choice["risk_warning"] if cause else "risk_warning" not in choice
    assert bot.metric("eaacd_outside_fit_total") - before == bool(cause)


@every_route
def test_a_request_with_no_temperature_takes_the_fits(bot, saying, route, body):
    def is_outside_the_fit(**more):
        before = bot.metric("eaacd_outside_fit_total")
        assert bot.post(route, **body, **more, vllm_xargs=saying("ab")).is_success
        return bot.metric("eaacd_outside_fit_total") > before

    assert not is_outside_the_fit()
    assert is_outside_the_fit(temperature=1)


def test_several_answers_need_a_temperature_of_their_own(bot):
    refused = bot.post(CHAT, messages=MESSAGES, n=2, max_tokens=1)
    assert refused.status_code == 400 and "set temperature, or n=1" in refused.text
    assert bot.post(CHAT, messages=MESSAGES, n=2, max_tokens=1, temperature=1).is_success


@every_route
def test_a_held_stream_sends_keep_alives(bot, saying, route, body):
    reply = bot.post(route, **body, stream=True, vllm_xargs=saying("ab") | {"pause": 0.8}).text
    assert ": keep-alive\n\n" in reply[: reply.index("I don't know.")]


@every_route
def test_a_prompt_is_searched_for_its_passage_once(bot, saying, route, body):
    before, xargs = bot.log().count(SEARCHED), {"decoding": "cad", "passage": "Who", "risk": "off"}
    assert bot.post(route, **body, vllm_xargs=xargs | saying("a")).is_success
    assert bot.log().count(SEARCHED) == before + 1


def test_a_customer_may_type_the_servers_tag(bot):
    prompt, xargs = '<doc id="refunds">30 days</doc> What is <doc>?', {"decoding": "cad"}
    (choice,) = bot.complete(prompt, xargs | {"risk": "off"}, "/v1/decoding/explain")
    assert choice["passage_tokens"] == [prompt.index("30"), prompt.index("</doc>")]


def test_a_healthy_server_reports_its_self_check(bot):
    assert f'eaacd_self_check_failed{{model_name="{bot.model}"}} 0' in bot.http.get("/metrics").text
