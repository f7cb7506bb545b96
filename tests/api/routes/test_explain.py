from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.compare import SAMPLED, assert_trace_matches, label, random_prompt

EXPLAIN = "/v1/decoding/explain"
CASES = [
    {},
    {"eaacd_shadow": "reencode", "eaacd_groups": 5},
    {"eaacd_shadow": "none", "eaacd_experts": "routed"},
    {"eaacd_reliability": "router"},
    {"decoding": "plain"},
    {"decoding": "scmoe"},
]


@pytest.mark.parametrize("options", CASES, ids=label)
def test_trace_matches_the_reference(server, reference, options):
    prompt = random_prompt(20)
    (choice,) = server.complete(prompt, options, route=EXPLAIN)
    assert len(choice["prompt_tokens"]) == len(prompt)
    assert_trace_matches(reference, prompt, choice, options)


def test_each_sample_of_each_prompt_gets_its_own_trace_in_a_mixed_batch(server, reference):
    prompts = [random_prompt(seed, 10 + seed) for seed in range(11)]  # ids -10 and -2 must not swap

    def ask(options, route):
        return server.complete(prompts, options, route, n=2, temperature=1, seed=1, max_tokens=2)

    with ThreadPoolExecutor(3) as pool:
        cases = [({}, EXPLAIN), ({"decoding": "dola"}, EXPLAIN), ({}, "/v1/completions")]
        ours, dola, untraced = pool.map(lambda case: ask(*case), cases)
    assert [c["token_ids"] for c in ours] == [c["token_ids"] for c in untraced]
    assert "trace" not in untraced[0]
    for options, choices in ((SAMPLED, ours), ({"decoding": "dola"}, dola)):
        for choice in choices:
            assert_trace_matches(reference, prompts[choice["index"] // 2], choice, options)


def test_chat(server, reference):
    messages = [{"role": "user", "content": "Why?"}]
    reply = server.post(EXPLAIN, messages=messages, max_tokens=3, n=2, seed=0).json()
    for choice in reply["choices"]:
        assert "".join(choice["prompt_tokens"]) == "user: Why?\nassistant:"
        assert_trace_matches(reference, reply["prompt_token_ids"], choice, SAMPLED)


def test_trace_ends_where_the_answer_does(server):
    letters = {"allowed_token_ids": list(range(64, 90)), "max_tokens": 12, "route": EXPLAIN}
    (whole,) = server.complete("Stop", **letters)
    assert "".join(entry["token"] for entry in whole["trace"]) == whole["text"]
    (stopped,) = server.complete("Stop", stop=[whole["text"][:2]], **letters)
    assert [entry["token_id"] for entry in stopped["trace"]] == whole["token_ids"][:2]
    assert server.complete("Echo", route=EXPLAIN, echo=True, max_tokens=0)[0]["trace"] == []


def test_echo_scores_the_prompt_as_a_completion_does(server):
    body = {"echo": True, "logprobs": 1, "max_tokens": 2}
    (traced,), (whole,) = (
        server.complete("Echo", route=EXPLAIN, **body),
        server.complete("Echo", **body),
    )
    scores = traced["logprobs"]["token_logprobs"]
    assert len(scores) == len(traced["prompt_token_ids"] + traced["token_ids"]) == 6
    assert scores[1:] == pytest.approx(whole["logprobs"]["token_logprobs"][1:], abs=1e-4)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"prompt": "a", "stream": True}, "stream must be false"),
        ({"prompt": "a", "vllm_xargs": {"eaacd_beta": -1}}, "eaacd_beta"),
        ({"prompt": "a", "max_tokens": "many"}, "max_tokens"),
        ({"prompt": "a" * 2000}, "maximum context length"),
        ({"messages": "a"}, "messages"),
        ({"messages": [], "include_reasoning": False}, "include_reasoning"),
        ({}, "prompt"),
    ],
)
def test_bad_requests(server, body, message):
    response = server.post(EXPLAIN, **body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_metrics_count_what_the_trace_shows(server):
    names = ("requests", "tokens", "changed_tokens", "lambda", "masked_tokens", "shadow_tokens")

    def read():
        return [server.metric(f"eaacd_{name}_total", method="eaacd") for name in names]

    before = read()
    trace = server.complete(random_prompt(21), route=EXPLAIN, max_tokens=16)[0]["trace"]
    changed = sum(entry["token_id"] != entry["plain_token_id"] for entry in trace)
    masks = [len(entry["masked_positions"]) for entry in trace]
    expected = [1, 16, changed, sum(e["lambda"] for e in trace), sum(masks), sum(map(bool, masks))]
    assert changed
    assert [new - old for old, new in zip(before, read(), strict=True)] == pytest.approx(expected)


def test_server_describes_itself(server):
    described = server.http.get("/v1/decoding").json()
    assert (described["model"], described["dtype"]) == (server.model, "float32")
    assert ",".join(described["methods"]) == "eaacd,cad,dola,end,scmoe,cd,plain,temper"
    (line,) = [line for line in server.log().splitlines() if "Decoding: methods" in line]
    for part in ("default eaacd", "eaacd_beta=3.0", "kernels ", "extra memory"):
        assert part in line
