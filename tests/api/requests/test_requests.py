"""Bad requests get HTTP 400 that names the key, on every route, streamed or not."""

import json

import pytest

from tests.support.checkpoints import EOS

MESSAGES = [{"role": "user", "content": "Hello"}]
ROUTES = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 2},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 2},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 2},
    "/invocations": {"prompt": "Hello", "max_tokens": 2},
}
# The options, then what the error must say.
BAD = [
    ({"decoding": "greedy"}, "decoding must be one of eaacd, cad, dola"),
    ({"decoding": ["eaacd"]}, "decoding must be one of"),
    ({"max_groups": 4}, "max_groups is set at start-up only"),
    ({"cd_amateur": "x"}, "cd_amateur is set at start-up only"),
    ({"eaacd_bta": 2}, "did you mean eaacd_beta"),
    ({"decodng": "dola"}, "did you mean decoding"),
    ({"plausability": 0.1}, "did you mean plausibility"),
    ({"end_lamda": 1}, "did you mean end_lambda"),
    ({"score_form": 1}, "did you mean score_from"),
    ({"eaacd_beta": {"value": 2}}, "eaacd_beta must be a number above 0"),
    *(
        ({"decoding": method, "scmoe_rank": 2**63}, "scmoe_rank must be a whole number from 1")
        for method in ("cd", "scmoe", "plain")
    ),
    ({"eaacd_admitted": "x"}, "Unknown option 'eaacd_admitted'"),
    ({"eaacd_trace": "x"}, "Unknown option 'eaacd_trace'"),
    ({"eaacd_shadow": 3}, "eaacd_shadow must be query, reencode or none"),
    ({"eaacd_beta": "high"}, "eaacd_beta must be a number above 0"),
    ({"eaacd_beta": "nan"}, "eaacd_beta must be a number above 0"),
    ({"eaacd_beta": float("nan")}, "eaacd_beta must be a number above 0"),
    ({"eaacd_beta": True}, "eaacd_beta must be a number above 0"),
    ({"plausibility": None}, "plausibility must be a number from 0 to 1"),
    ({"eaacd_beta": 0}, "eaacd_beta must be a number above 0"),
    ({"eaacd_groups": 2.5}, "eaacd_groups must be a whole number"),
    ({"eaacd_groups": 9}, "eaacd_groups must be at most max_groups (8)"),
    ({"plausibility": 1.5}, "plausibility must be a number from 0 to 1"),
    ({"score_from": -1}, "score_from must be a token index"),
    ({"decoding": "scmoe", "scmoe_rank": 13}, "scmoe_rank must be from 1 to this model's 12"),
]

every_route = pytest.mark.parametrize("route", ROUTES)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def send(server, route, xargs, **changes):
    body = {"model": server.model, **ROUTES[route], "vllm_xargs": xargs, **changes}
    # json.dumps writes NaN, as Python clients do.
    return server.http.post(
        route, content=json.dumps(body), headers={"content-type": "application/json"}
    )


def assert_refused(response, message):
    assert response.status_code == 400, response.text
    assert message in response.json()["error"]["message"]


@every_route
@streamed_or_not
def test_bad_options_are_refused(server, route, stream):
    for xargs, message in BAD:
        assert_refused(send(server, route, xargs, stream=stream), message)


@every_route
@streamed_or_not
def test_every_route_decodes_with_the_chosen_method(server, route, stream):
    before = server.metric("eaacd_tokens_total", method="dola")
    response = send(server, route, {"decoding": "dola", "other_plugin": "x"}, stream=stream)
    assert response.status_code == 200
    assert server.metric("eaacd_tokens_total", method="dola") > before


@every_route
@streamed_or_not
def test_reencode_past_its_limit_is_refused(server, route, stream):
    key = "max_output_tokens" if route == "/v1/responses" else "max_tokens"
    response = send(server, route, {"eaacd_shadow": "reencode"}, stream=stream, **{key: 900})
    assert_refused(response, "max_reencode_tokens (262,144); use eaacd_shadow=query")


@streamed_or_not
def test_the_prompts_of_a_request_share_the_reencode_limit(server, stream):
    # Each could run 20 + 21 + ... + 719 = 258,650 tokens again; an end token stops it at once.
    nearly = {"max_tokens": 700, "logit_bias": {EOS: 100}, "temperature": 0, "stream": stream}
    route, xargs, prompt = "/v1/completions", {"eaacd_shadow": "reencode"}, [7] * 20
    before = server.metric("eaacd_requests_total")
    assert_refused(send(server, route, xargs, prompt=[prompt] * 20, **nearly), "fewer prompts")
    assert server.metric("eaacd_requests_total") == before
    for _ in range(2):  # on one connection
        assert send(server, route, xargs, prompt=prompt, **nearly).is_success


@every_route
@streamed_or_not
def test_options_outside_vllm_xargs_are_refused(server, route, stream):
    for misplaced, message in [
        ({"decoding": "dola"}, "would ignore decoding: put it in vllm_xargs"),
        ({"eaacd_beta": 2}, "would ignore eaacd_beta: put it in vllm_xargs"),
        ({"decodng": "dola"}, "did you mean decoding"),
    ]:
        assert_refused(send(server, route, None, stream=stream, **misplaced), message)


def test_score_from_brings_reencode_under_its_limit(server):
    scoring = {"prompt": [7] * 800, "echo": True, "logprobs": 0, "max_tokens": 0}
    xargs = {"eaacd_shadow": "reencode"}
    assert_refused(send(server, "/v1/completions", xargs, **scoring), "score_from")
    assert send(server, "/v1/completions", xargs | {"score_from": 798}, **scoring).is_success


def test_numbers_may_be_strings(server):
    numbers = {"eaacd_beta": 1.5, "eaacd_groups": 4, "plausibility": 0.01}
    strings = {key: str(value) for key, value in numbers.items()}
    as_numbers, as_strings, default = (
        server.complete("Numbers as text", xargs, logprobs=0)[0]["logprobs"]["token_logprobs"]
        for xargs in (numbers, strings, {})
    )
    assert as_strings == as_numbers != default


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_beam_search_needs_plain(server, route):
    beam = {"use_beam_search": True, "n": 2}
    assert_refused(send(server, route, {}, **beam), "use_beam_search needs decoding=plain")
    before = server.metric("eaacd_tokens_total", method="eaacd")
    assert send(server, route, {"decoding": "plain"}, **beam).is_success
    assert server.metric("eaacd_tokens_total", method="eaacd") == before


@pytest.mark.parametrize(
    "xargs",
    [
        {"eaacd_beta": 1e-300},
        {"eaacd_threshold": 0, "eaacd_shadow": "reencode"},
        {"plausibility": 1},
        {"plausibility": 1e-300},
        {"score_from": 2**31 - 1},
        {"decoding": "scmoe", "scmoe_beta": 1e6},
        {"decoding": "cd", "cd_temperature": 1e-3},
        {"decoding": "end", "end_lambda": 1e6},
    ],
    ids=str,
)
def test_extreme_values_that_are_allowed_give_an_answer(server, xargs):
    (choice,) = server.complete("Extremes", xargs, echo=True, logprobs=2, temperature=1)
    assert all(value > -9999 for value in choice["logprobs"]["token_logprobs"][-4:])
