"""Each of vLLM's routes that samples or scores obeys our options, or refuses them."""

import numpy as np
import pytest
from scipy.special import softmax

from eaacd_vllm.options import our_keys
from tests.support.checkpoints import EOS
from tests.support.compare import random_prompt

MESSAGES = [{"role": "user", "content": "Hello"}]
DOLA = {"decoding": "dola"}
GREEDY = {"temperature": 0, "max_tokens": 12}
RENDERED = {
    "/v1/completions/render": {"prompt": "Hello", "max_tokens": 2},
    "/v1/chat/completions/render": {"messages": MESSAGES, "max_tokens": 2},
    "/v1/messages/render": {"messages": MESSAGES, "max_tokens": 2},
    "/v1/responses/render": {"input": "Hello", "max_output_tokens": 2},
}
QUESTION = {"type": "predicate", "instructions": "Is it?"}
DECISIONS = {
    "/v1/decisions": {"input": "Hello", "questions": [QUESTION]},
    "/v1/systemone": {"state": "Hello", "questions": {"first": QUESTION}},
}
IN_OTHER_FILES = """/v1/completions /v1/chat/completions /v1/responses /v1/messages /invocations
/v1/decoding/explain /v1/decoding/ground"""
IN_THIS_FILE = """/v1/chat/completions/batch /inference/v1/generate /generative_scoring
/cohere/v2/chat /cohere/v2/chat/render"""
RUN_NO_MODEL = """/tokenize /detokenize /ping /v1/messages/count_tokens /scale_elastic_ep
/is_scaling_elastic_ep /v1/responses/{response_id}/cancel /v1/completions/derender
/v1/chat/completions/derender /inference/v1/abort_requests"""


def assert_refused(response, message):
    assert response.status_code == 400, response.text
    assert message in response.text


def test_no_route_is_overlooked(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    known = {*RENDERED, *DECISIONS, *f"{IN_OTHER_FILES} {IN_THIS_FILE} {RUN_NO_MODEL}".split()}
    assert {path for path, methods in paths.items() if "post" in methods} == known


def test_none_of_vllms_own_fields_is_taken_for_an_option(server):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    fields = {key for schema in schemas.values() for key in schema.get("properties", ())}
    assert "max_tokens" in fields
    assert [key for key in fields if our_keys({key: None})] == []


def test_a_batch_of_chats(server):
    def texts(route, messages, xargs):
        response = server.post(route, messages=messages, vllm_xargs=xargs, **GREEDY)
        return [choice["message"]["content"] for choice in response.json()["choices"]]

    route = "/v1/chat/completions/batch"
    batch = texts(route, [MESSAGES] * 2, DOLA)
    assert batch == texts("/v1/chat/completions", MESSAGES, DOLA) * 2
    assert batch != texts(route, [MESSAGES] * 2, {})
    assert_refused(server.post(route, messages=[MESSAGES], vllm_xargs={"decodng": 1}), "decoding?")
    assert_refused(server.post(route, messages=[MESSAGES], **DOLA), "put it in vllm_xargs")
    long = {"max_tokens": 600, "logit_bias": {EOS: 100}, "vllm_xargs": {"eaacd_shadow": "reencode"}}
    assert server.post(route, messages=[MESSAGES], **long).is_success
    assert_refused(server.post(route, messages=[MESSAGES] * 2, **long), "max_reencode_tokens")


def test_tokens_in_tokens_out(server):
    def generate(xargs, **body):
        params = GREEDY | {"ignore_eos": True, "extra_args": xargs}
        return server.post(
            "/inference/v1/generate", token_ids=random_prompt(1), sampling_params=params, **body
        )

    dola, default = (generate(xargs).json()["choices"][0]["token_ids"] for xargs in (DOLA, None))
    assert dola == server.complete(random_prompt(1), DOLA, **GREEDY)[0]["token_ids"] != default
    for stream in (False, True):
        assert_refused(generate({"eaacd_beta": True}, stream=stream), "eaacd_beta must be")
        assert_refused(generate({"eaacd_admitted": {}}, stream=stream), "Unknown option")
    assert_refused(generate(None, vllm_xargs=DOLA), "put it in sampling_params.extra_args")


@pytest.mark.parametrize("route", RENDERED)
def test_a_rendered_request_keeps_its_options(server, route):
    rendered = server.post(route, **RENDERED[route], vllm_xargs=DOLA).json()
    request = rendered[0] if isinstance(rendered, list) else rendered
    before = server.metric("eaacd_tokens_total", method="dola")
    assert server.post("/inference/v1/generate", **request).is_success
    assert server.metric("eaacd_tokens_total", method="dola") > before


def test_generative_scoring_is_plain(server, reference):
    prompt, labels = random_prompt(2, 12), [5, 6, 7]
    request = {"query": prompt[:8], "items": [prompt[8:]], "label_token_ids": labels}
    plain, default = (
        softmax(reference.steps(prompt, options)[-1].logprobs[labels])[0]
        for options in ({"decoding": "plain"}, {})
    )
    assert not np.isclose(plain, default, rtol=0.01)
    for xargs in ({}, {"decoding": "plain"}, {"other_plugin": 1}):
        response = server.post("/generative_scoring", **request, vllm_xargs=xargs)
        assert response.json()["data"][0]["score"] == pytest.approx(plain, rel=1e-3)
    for options in ({"vllm_xargs": DOLA}, {"vllm_xargs": {"plausibility": 0.1}}, DOLA):
        assert_refused(server.post("/generative_scoring", **request, **options), "scores are plain")


def test_coheres_chat_runs_the_servers_defaults(server):
    request = {"messages": MESSAGES, "max_tokens": 2}
    before = server.metric("eaacd_tokens_total", method="eaacd")
    assert server.post("/cohere/v2/chat", **request).is_success
    assert server.metric("eaacd_tokens_total", method="eaacd") > before
    for route in ("/cohere/v2/chat", "/cohere/v2/chat/render"):
        assert_refused(server.post(route, **request, vllm_xargs=DOLA), "would ignore decoding")


@pytest.mark.parametrize("route", DECISIONS)
def test_vllm_has_no_decisions_for_most_families(server, route):
    assert server.post(route, **DECISIONS[route]).status_code == 501
