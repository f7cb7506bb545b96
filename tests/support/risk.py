"""A risk file that uses every feature, and the ways to read a served risk."""

import json
from typing import get_args

import numpy as np
import pytest

from eaacd_vllm.observers.risk.model import Feature, RiskModel, features
from tests.support.checkpoints import HIDDEN

LAYER = 1
WEIGHTS = np.random.default_rng(0).normal(size=HIDDEN) / 4
AGREEMENT = 0.001


def risk_fields(model="any", method="plain", weights=WEIGHTS):
    """The weights are small enough that no risk is near 0 or 1."""
    terms = {
        name: {"mean": 0, "weight": 0.2 * (-1) ** i} for i, name in enumerate(get_args(Feature))
    }
    fields = {"version": 2, "model": str(model), "method": method, "intercept": 0, "terms": terms}
    fields |= {"probe": {"layer": LAYER, "weights": weights.tolist()}}
    return fields | {"error_rate": 0.1, "threshold": 0.5}


def risk_file(folder, model, method, weights=WEIGHTS):
    path = folder / f"{method}.risk.json"
    path.write_text(json.dumps(risk_fields(model, method, weights)))
    return str(path)


def events(server, route, **body):
    with server.http.stream(
        "POST", route, json={"model": server.model, "stream": True} | body
    ) as r:
        assert r.status_code == 200, r.read()
        lines = [
            line.removeprefix("data: ") for line in r.iter_lines() if line.startswith("data: {")
        ]
    return [json.loads(line) for line in lines]


def assert_risks_agree(server, prompt, options, **body):
    """Streamed, whole, on the explain route, and from its trace. Returns that route's choice."""
    body = {"temperature": 0, "max_tokens": 4, "ignore_eos": True} | body
    options = options | {"risk": "report"}
    (traced,) = server.complete(prompt, options, "/v1/decoding/explain", **body)
    (whole,) = server.complete(prompt, options, **body)
    last = events(server, "/v1/completions", prompt=prompt, vllm_xargs=options, **body)[-1]
    assert 0.02 < traced["risk"] < 0.98
    from_trace = RiskModel.model_validate(risk_fields()).from_features(features(traced["trace"]))
    assert from_trace == pytest.approx(traced["risk"], abs=AGREEMENT)
    for choice in (whole, *last["choices"]):
        assert choice["risk"] == pytest.approx(traced["risk"], abs=AGREEMENT)
        assert choice["abstain"] == (choice["risk"] >= 0.5)
    return traced
