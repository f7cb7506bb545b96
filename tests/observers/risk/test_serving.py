"""Risks and declines on every route, through the official clients."""

import json
import shutil

import anthropic
import numpy as np
import openai
import pytest

from tests.support.compare import random_prompt
from tests.support.recordings import assert_replays, exchanges
from tests.support.reference import Reference
from tests.support.risk import AGREEMENT, LAYER, WEIGHTS, assert_risks_agree, events, risk_file
from tests.support.server import serve

pytestmark = [pytest.mark.slow, pytest.mark.older]

SORRY = 'No <think> "idea" \u2603\n'
ALWAYS = {"risk": "decline", "risk_threshold": 0, "decline_text": SORRY}
NEVER = {"risk": "decline", "risk_threshold": 1}
MESSAGES = [{"role": "user", "content": "Who?"}]
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": NO_ARGUMENTS}}]
NAMED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "look"}}}
each_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    """Its parser takes all text before a closing tag for reasoning, as some models need."""
    model = shutil.copytree(checkpoint("qwen"), tmp_path_factory.mktemp("risk") / "model")
    for file in model.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<s>", "<think>").replace("<pad>", "</think>"))
    path = risk_file(model.parent, model, "plain")
    config = {"risk_model": path, "risk": "report", "risk_layers": [0, LAYER]}
    with serve(
        model,
        *("--decoding", "plain,dola", "--decoding-config", json.dumps(config)),
        *("--reasoning-parser", "deepseek_r1", "--enable-auto-tool-choice"),
        *("--structured-outputs-config", '{"enable_in_reasoning": true}'),
        *("--tool-call-parser", "pythonic", "--enable-scale-out"),
        *("--max-num-seqs", 8, "--kv-cache-memory-bytes", 2**26),
        env={"OMP_NUM_THREADS": "1"},
    ) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="none",
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def chat(client, server, xargs, stream=False, **body):
    """The chunks' choices, or the reply's."""
    body = {"messages": MESSAGES, "max_tokens": 6, "temperature": 0, "stream": stream} | body
    extra = {"vllm_xargs": xargs, "return_token_ids": True}
    reply = client.chat.completions.create(model=server.model, extra_body=extra, **body)
    return [choice for part in (reply if stream else [reply]) for choice in part.choices]


def said(choices, field="content"):
    messages = (getattr(choice, "delta", None) or choice.message for choice in choices)
    return "".join(getattr(message, field, None) or "" for message in messages)


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"temperature": 1.5, "seed": 1, "presence_penalty": 1, "top_k": 20},
        {"structured_outputs": {"regex": "[a-c]{9}"}, "logprobs": 2},
    ],
    ids=lambda body: ",".join(body),
)
def test_streamed_whole_and_explained_risks_agree(server, body):
    assert_risks_agree(server, random_prompt(1, 9), {}, **body)


@pytest.mark.parametrize("exchange", exchanges("version2/risks.jsonl"), ids=lambda e: e["name"])
def test_the_last_releases_requests_get_the_same_risks(server, exchange):
    """Since then, a declined answer counts the tokens that were generated, and has no reasoning."""
    reply, generated = exchange["reply"], exchange["request"].get("max_tokens")
    if "content_filter" in json.dumps(reply) or reply.get("stop_reason") == "refusal":
        counts = {"completion_tokens", "output_tokens", "total_tokens"}
        for key in counts.intersection(reply.get("usage", ())):
            reply["usage"][key] += generated
        for choice in reply.get("choices", ()):
            choice.get("message", {}).pop("reasoning", None)
    assert_replays(server, exchange)


def test_the_probe_and_the_hidden_means_match_the_reference(server, checkpoint):
    prompt = random_prompt(2, 9)
    (choice,) = server.complete(prompt, route="/v1/decoding/explain")
    streams = Reference(checkpoint("qwen")).model.run(prompt + choice["token_ids"][:-1]).streams
    for layer in (0, LAYER):
        rows = streams[layer][len(prompt) - 1 :].numpy()
        normed = rows / np.sqrt((rows**2).mean(-1, keepdims=True) + 1e-6)
        np.testing.assert_allclose(choice["hidden_means"][str(layer)], normed.mean(0), atol=1e-3)
    probed = [entry["probe"] for entry in choice["trace"]]
    np.testing.assert_allclose(probed, normed @ WEIGHTS, atol=1e-3)
    assert "hidden" not in choice["trace"][0]


def test_each_chunk_has_the_risk_so_far(server):
    prompts = [random_prompt(3, 9), random_prompt(4, 5)]
    body = {"prompt": prompts, "max_tokens": 5, "temperature": 0, "n": 1, "return_token_ids": True}
    counts = [0, 0]
    for event in events(server, "/v1/completions", ignore_eos=True, **body):
        (choice,) = event["choices"]
        counts[index := choice["index"]] += len(choice["token_ids"])
        (so_far,) = server.complete(prompts[index], max_tokens=counts[index])
        assert choice["risk"] == pytest.approx(so_far["risk"], abs=AGREEMENT)
    assert counts == [5, 5]


def test_tokens_past_a_stop_string_do_not_count(server):
    body = {"allowed_token_ids": list(range(64, 90)), "max_tokens": 40}
    (free,) = server.complete("Go", **body)
    stop = free["text"][2:4]
    traced = assert_risks_agree(server, "Go", {}, stop=[stop], **body)
    (short,) = server.complete("Go", **body | {"max_tokens": free["text"].index(stop) + 2})
    assert traced["risk"] == pytest.approx(short["risk"], abs=AGREEMENT)
    assert abs(traced["risk"] - free["risk"]) > AGREEMENT


@each_way
def test_a_declined_completion_holds_nothing_of_the_answer(server, client, stream):
    extra = {"vllm_xargs": ALWAYS, "return_token_ids": True}
    body = {
        "prompt": ["A", "B"],
        "n": 2,
        "temperature": 1,
        "logprobs": 2,
        "stop": ["z"],
        "stream": stream,
    }
    before = server.metric("eaacd_declined_total"), server.metric("eaacd_risk_count")
    reply = client.completions.create(model=server.model, extra_body=extra, **body)
    choices = [choice for part in (reply if stream else [reply]) for choice in part.choices]
    assert sorted(choice.index for choice in choices) == [0, 1, 2, 3]
    for choice in choices:
        assert (choice.text, choice.finish_reason, choice.abstain) == (
            SORRY,
            "content_filter",
            True,
        )
        assert (choice.token_ids, choice.logprobs.tokens, choice.stop_reason) == ([], [], None)
    after = server.metric("eaacd_declined_total"), server.metric("eaacd_risk_count")
    assert np.subtract(after, before).tolist() == [4, 4]


@each_way
@pytest.mark.parametrize(
    "body", [{}, NAMED, {"tools": TOOLS, "tool_choice": "required"}], ids=["text", "named", "any"]
)
def test_a_declined_chat_holds_nothing_of_the_answer(server, client, stream, body):
    choices = chat(client, server, ALWAYS, stream, logprobs=True, **body)
    assert (said(choices), said(choices, "reasoning")) == (SORRY, "")
    assert (choices[-1].finish_reason, choices[-1].abstain) == ("content_filter", True)
    for choice in choices:
        assert not (getattr(choice, "delta", None) or choice.message).tool_calls
        assert not getattr(choice, "token_ids", None)
        assert not (choice.logprobs and choice.logprobs.content)


@each_way
def test_an_answer_that_was_held_back_arrives_whole(server, client, stream):
    free, held = (chat(client, server, xargs, stream, logprobs=True) for xargs in ({}, NEVER))

    def content(choices):
        tokens = [t.token for c in choices if c.logprobs for t in c.logprobs.content]
        return said(choices), said(choices, "reasoning"), tokens, choices[-1].finish_reason

    assert content(held) == content(free)
    assert held[-1].risk == pytest.approx(free[-1].risk, abs=AGREEMENT)
    assert held[-1].abstain is False
    assert len(held) > 4 if stream else len(held) == 1  # as the deltas that were generated
    assert {choice.risk for choice in held} == {held[-1].risk}


@each_way
def test_each_of_n_answers_is_judged_alone(server, client, stream):
    body = {"n": 6, "temperature": 1, "seed": 3}
    risks = [choice.risk for choice in chat(client, server, {}, **body)]
    limit = float(np.median(risks))
    choices = chat(client, server, ALWAYS | {"risk_threshold": limit}, stream, **body)
    for index, risk in enumerate(risks):
        own = [choice for choice in choices if choice.index == index]
        assert own[-1].risk == pytest.approx(risk, abs=AGREEMENT)
        assert (said(own) == SORRY) == (own[-1].finish_reason == "content_filter") == (risk > limit)


@each_way
@pytest.mark.parametrize("xargs", [{}, ALWAYS], ids=["report", "decline"])
def test_responses(server, client, stream, xargs):
    body = {"input": "Who?", "max_output_tokens": 6, "temperature": 0, "store": False}
    response = client.responses.create(
        model=server.model, stream=stream, extra_body={"vllm_xargs": xargs}, **body
    )
    if stream:
        *earlier, last = response
        deltas = [event for event in earlier if event.type.endswith(".delta")]
        assert deltas and all(0 < event.risk < 1 for event in deltas)
        assert not xargs or [event.delta for event in deltas] == [SORRY]
        response = last.response
    assert response.risk == pytest.approx(chat(client, server, {})[0].risk, abs=AGREEMENT)
    if xargs:
        assert [item.type for item in response.output] == ["message"]
        assert (response.output_text, response.abstain) == (SORRY, True)
        assert (response.status, response.incomplete_details.reason) == (
            "incomplete",
            "content_filter",
        )


@each_way
@pytest.mark.parametrize("xargs", [{}, ALWAYS], ids=["report", "decline"])
def test_messages(server, client, stream, xargs):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    messages = anthropic.Anthropic(base_url=server.url, api_key="none", http_client=http).messages
    body = {"model": server.model, "messages": MESSAGES, "max_tokens": 6}
    body["extra_body"] = {"vllm_xargs": xargs, "temperature": 0}
    if stream:
        with messages.stream(**body) as running:
            (judged,) = (event for event in running if event.type == "message_delta")
            message = running.get_final_message()
    else:
        judged = message = messages.create(**body)
    assert judged.risk == pytest.approx(chat(client, server, {})[0].risk, abs=AGREEMENT)
    assert message.stop_reason == ("refusal" if xargs else "max_tokens")
    if xargs:
        assert ([block.text for block in message.content], judged.abstain) == ([SORRY], True)


def test_routes_of_vllms_own(server):
    batch = server.post(
        "/v1/chat/completions/batch", messages=[MESSAGES] * 2, max_tokens=3, vllm_xargs=ALWAYS
    )
    answers = [(c["message"]["content"], c["abstain"]) for c in batch.json()["choices"]]
    assert answers == [(SORRY, True)] * 2
    params = {"max_tokens": 3, "extra_args": ALWAYS}
    reply = server.post("/inference/v1/generate", token_ids=[1, 2], sampling_params=params)
    (choice,) = reply.json()["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == ([], "content_filter")


def test_the_route_for_tokens_takes_the_fits_temperature_too(server):
    def is_outside_the_fit(**more):
        before, params = server.metric("eaacd_outside_fit_total"), {"extra_args": NEVER} | more
        body = {"token_ids": [1, 2], "sampling_params": params | {"max_tokens": 2}}
        assert server.post("/inference/v1/generate", **body).is_success
        return server.metric("eaacd_outside_fit_total") > before

    assert not is_outside_the_fit()
    assert is_outside_the_fit(temperature=1.0)


def test_a_client_that_leaves_aborts_its_held_answer(server):
    before = server.metric("eaacd_risk_count")
    body = {"prompt": "A", "max_tokens": 1000, "ignore_eos": True, "vllm_xargs": NEVER}
    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}):
        server.wait_for(lambda: server.metric("vllm:num_requests_running"))
    server.wait_for(lambda: not server.metric("vllm:num_requests_running"))
    assert server.metric("eaacd_risk_count") == before
    assert_risks_agree(server, "A", {})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"vllm_xargs": {"decoding": "dola"}}, "fitted on answers of plain, not dola"),
        ({"vllm_xargs": {"plausibility": 0.1}, "stream": True}, "plausibility=0, not 0.1"),
        ({"use_beam_search": True}, "use_beam_search needs risk=off"),
    ],
)
def test_refusals(server, body, message):
    response = server.post("/v1/completions", prompt="A", **body)
    assert response.status_code == 400
    assert message in response.text


def test_another_method_needs_risk_off_but_is_explained_with_a_warning(server):
    (choice,) = server.complete("A", {"decoding": "dola", "risk": "off"})
    assert "risk" not in choice
    (choice,) = server.complete("A", {"decoding": "dola"}, "/v1/decoding/explain")
    assert 0 < choice["risk"] < 1
    assert "fitted on answers of plain" in choice["risk_warning"]
    assert server.post("/v1/decoding/explain", prompt="A", vllm_xargs=ALWAYS).status_code == 400
