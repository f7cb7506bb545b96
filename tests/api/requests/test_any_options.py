"""Whatever options a request holds, it gets a sound answer or HTTP 400, and the engine lives."""

import json
import math
from typing import Literal, get_args, get_origin

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eaacd_vllm.options import METHOD_NAMES, Options, StartupOptions
from tests.support.compare import LOWEST, random_prompt

SCHEMA = Options.model_json_schema()["properties"]
KEYS = [key for key in SCHEMA if key != "decoding"]
SHARED_SERVERS_LIMITS = {"eaacd_groups": 8, "scmoe_rank": 12}  # max_groups; the model's experts
# For options that are no number and no choice: what the shared server allows, and a value of the
# right type that none does. Other tests have servers that allow a risk and grounding.
OTHERS = {
    "passage": (None, ""),
    "passage_tag": (None, "<doc>"),
    "passage_tokens": (st.sampled_from([[0, 1], [0, 9], [8, 9], [1, 2, 2, 5]]), [-1, 2]),
    "risk": (st.just("off"), "on"),
    "grounding": (st.just("off"), "on"),
    "grounding_roles": (st.sampled_from(["", "user", "system,tool"]), "bot"),
    "withheld_text": (st.text(), "x" * 10_001),
    "decline_text": (st.text(), "x" * 10_001),
}
READS = [{}, {"logprobs": 1}, {"logprobs": 1, "echo": True}]
seeded = settings(derandomize=True, database=None, deadline=None)


def bounds(key):
    """The least and the most that a numeric option declares, and whether it is whole."""
    schema = SCHEMA[key].get("anyOf", [SCHEMA[key]])[0]
    least = schema["minimum"] if "minimum" in schema else math.ulp(schema["exclusiveMinimum"])
    most = schema["maximum"] if "maximum" in schema else schema["exclusiveMaximum"] - 1
    return least, most, schema["type"] == "integer"


def choices(key):
    annotation = Options.model_fields[key].annotation
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def allowed(key, method):
    if key in OTHERS:
        return OTHERS[key][0]
    if choices(key):
        return st.sampled_from(choices(key))
    least, most, whole = bounds(key)
    if key != "scmoe_rank" or method == "scmoe":
        most = SHARED_SERVERS_LIMITS.get(key, most)
    numbers = st.sampled_from([least, most]) | (st.integers if whole else st.floats)(least, most)
    words = st.just("adaptive") if key == "cad_alpha" else st.nothing()
    return numbers | numbers.map(str) | words


def refused(key):
    if key in OTHERS:
        return st.sampled_from([OTHERS[key][1], 1, 0.5, [], [0.5, "a"], {}, 2**63, "\ud800"])
    values = st.none() | st.booleans() | st.text().map("?{}".format) | st.lists(st.integers())
    values |= st.dictionaries(st.text(), st.none(), max_size=1)
    values |= st.sampled_from([math.nan, math.inf, -math.inf, 2**63, 10**400, "\ud800"])
    if choices(key):
        return values | st.floats()
    least, most, _ = bounds(key)
    below = st.floats(max_value=math.nextafter(least, -math.inf))
    return values | below | st.floats(min_value=most, exclude_min=True) | st.integers(int(most) + 1)


def send(server, xargs, **body):
    # json.dumps writes NaN, and escapes half a surrogate pair.
    body = {"prompt": random_prompt(3, 9), "max_tokens": 2, "vllm_xargs": xargs} | body
    return server.http.post(
        "/v1/completions", content=json.dumps(body), headers={"content-type": "application/json"}
    )


@pytest.mark.parametrize("method", METHOD_NAMES)
@settings(seeded, max_examples=20)
@given(data=st.data(), temperature=st.sampled_from([0, 1]), reads=st.sampled_from(READS))
def test_options_within_their_bounds_are_served(server, method, data, temperature, reads):
    optional = {k: allowed(k, method) for k in KEYS if k not in ("passage", "passage_tag")}
    required = {"passage_tokens": optional.pop("passage_tokens")}
    options = data.draw(st.fixed_dictionaries(required, optional=optional))
    sampling = {"temperature": temperature, "seed": 0, "ignore_eos": True}
    response = send(server, options | {"decoding": method}, **reads, **sampling)
    assert response.status_code == 200, f"{response.text}\n{server.errors()}"
    assert response.json()["usage"]["completion_tokens"] == 2
    if reads:
        generated = response.json()["choices"][0]["logprobs"]["token_logprobs"][-2:]
        assert [LOWEST < logprob <= 0 for logprob in generated] == [True, True]


@pytest.mark.parametrize("key", ["decoding", *KEYS])
@settings(seeded, max_examples=25)
@given(data=st.data(), method=st.sampled_from(METHOD_NAMES), stream=st.booleans())
def test_any_other_value_is_refused_under_every_method(server, key, data, method, stream):
    response = send(server, {"decoding": method, key: data.draw(refused(key))}, stream=stream)
    assert response.status_code == 400, response.text
    assert f"{key} must be" in response.text


@settings(seeded, max_examples=100)
@given(st.sampled_from([*SCHEMA, *StartupOptions.model_fields]), st.data())
def test_a_key_with_one_slip_is_refused(server, key, data):
    at = data.draw(st.integers(0, len(key) - 2))
    before, first, second, after = key[:at], key[at], key[at + 1], key[at + 2 :]
    stray = data.draw(st.sampled_from("z7é\n\ud800"))
    slips = [second, second + first, first + stray + second]
    slips += [stray + second] if len(key) > 6 else []  # "disk" is a word, not a typo
    typed = before + data.draw(st.sampled_from([s for s in slips if s != first + second])) + after
    response = send(server, {typed: 1})
    assert response.status_code == 400, response.text
    assert "did you mean" in response.text
