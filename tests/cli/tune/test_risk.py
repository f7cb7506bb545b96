import json
import re
import shlex
from dataclasses import replace
from statistics import fmean, median

import lxml.html
import numpy as np
import pytest

from eaacd_vllm.cli.common.client import Client
from eaacd_vllm.cli.eval.data import dataset
from eaacd_vllm.cli.eval.data.tasks import TASKS
from eaacd_vllm.cli.tune.risk import calibration, regression
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.risk.model import RiskModel, features
from eaacd_vllm.options import parse_server_options


def simulate(n, seed, expert_weight=0.0):
    """One-token traces, and labels whose true log-odds are known."""
    generator = np.random.default_rng(seed)
    logprobs, gaps = -generator.uniform(0, 4, n), generator.uniform(0, 1, n)
    truth = 1 / (1 + np.exp(3 + 1.5 * logprobs + expert_weight * (gaps - 0.5)))
    traces = [
        [
            {
                "token_id": 1,
                "plain_token_id": 1,
                "logprob": logprob,
                "plain_logprob": logprob,
                "lambda": 0.3,
                "high_group": [0],
                "reliability": [gap, 0],
                "penalties": [0.1],
                "masked_positions": [],
            }
        ]
        for logprob, gap in zip(logprobs, gaps, strict=True)
    ]
    return traces, generator.random(n) < truth, truth


def fit(traces, wrong, hidden=None, groups=None):
    values = [features(trace) for trace in traces]
    return regression.fit(values, wrong, groups or range(len(traces)), hidden or {})


def model_of(fitted):
    labels = {"version": 2, "model": "a/model", "method": "eaacd", "error_rate": 0.2}
    parts = {name: getattr(fitted, name) for name in ("intercept", "terms", "probe")}
    return RiskModel(**labels, **parts, threshold=0.5)


def test_risks_are_calibrated():
    model = model_of(fit(*simulate(2000, 0)[:2]))
    traces, _, truth = simulate(4000, 1)
    assert np.abs([model.from_features(features(trace)) for trace in traces] - truth).max() < 0.04


def test_expert_signals_are_not_fitted():
    assert "reliability_gap" not in fit(*simulate(1000, 0, expert_weight=6)[:2]).terms


def hidden_answers(n, seed):
    """As `simulate`, but what the expert signal would tell is hidden in layer 7's states."""
    traces, wrong, truth = simulate(n, seed, expert_weight=6)
    generator = np.random.default_rng(seed + 100)
    hidden = {layer: 5 + generator.normal(size=(n, 20)) for layer in (3, 7)}
    hidden[7][:, :4] += 10 * np.array([trace[0].pop("reliability")[:1] for trace in traces])
    hidden[7][:, -1] = 1e-9 * generator.normal(size=n)  # constant, but for rounding
    return [[trace[0] | {"penalties": []}] for trace in traces], wrong, truth, hidden


def test_the_probe_finds_its_layer_and_the_servers_dot_product_gives_true_risks():
    traces, wrong, _, hidden = hidden_answers(2000, 0)
    model = model_of(fit(traces, wrong, hidden))
    assert (model.probe.layer, model.probe.weights[-1]) == (7, 0)
    traces, _, truth, hidden = hidden_answers(2000, 1)
    scores = hidden[7] @ model.probe.weights
    risks = [
        model.from_features(features([t[0] | {"probe": s}]))
        for t, s in zip(traces, scores, strict=True)
    ]
    assert np.abs(risks - truth).mean() < 0.05


def test_a_probe_that_only_recognises_passages_is_dropped():
    generator = np.random.default_rng(0)
    groups = np.arange(400) // 8
    traces, wrong = simulate(400, 0)[0], (generator.random(50) < 0.5)[groups]
    hidden = {1: generator.normal(size=(50, 64))[groups]}
    assert fit(traces, wrong, hidden).probe  # what ungrouped folds would conclude
    fitted = fit(traces, wrong, hidden, groups.tolist())
    assert not fitted.probe and "probe" not in fitted.terms
    assert fitted.notes[-1].startswith("Dropped the probe")


def test_any_methods_trace_gets_a_risk():
    traces, wrong, _ = simulate(1000, 0, expert_weight=6)
    model = model_of(fit(traces, wrong))
    bare = traces[0][0] | {"high_group": [], "reliability": [], "penalties": []}
    assert 0 < model.from_features(features([bare])) < 1
    assert model.from_features(features([bare | {"plain_logprob": -9999.0}])) > 0.99
    assert model.abstains(model.from_features(features([])))


def test_answers_that_are_all_wrong_are_refused():
    with pytest.raises(UserError, match="at least 5 right and 5 wrong"):
        fit(simulate(50, 0)[0], np.ones(50, dtype=bool))


def test_a_held_out_file_shares_the_examples_and_nothing_else(jsonl):
    def load(numbers, shots=0, **more):
        rows = [
            {"question": f"q{n}", "passage": f"p{n // 2}", "answer": "a"} | more for n in numbers
        ]
        return dataset.load(replace(TASKS["custom"], shots=shots), jsonl(rows))

    data, warnings = load(range(41), shots=2), []
    fitting, held_out = calibration.pair(data, load(range(39, 50)), warnings.append)
    assert fitting is data and "leaving out 3" in warnings[0]
    asked = [held_out.items[index] for index in held_out.sample]
    assert {item.question for item in asked} == {f"q{n}" for n in range(42, 50)}
    assert held_out.prompt(asked[0]) == data.prompt(asked[0])
    assert held_out.n_in_file == 11
    with pytest.raises(UserError, match="Every question"):
        calibration.pair(data, load(range(5)), pytest.fail)
    with pytest.raises(UserError, match="same kind"):
        calibration.pair(data, load(range(50, 60), passage=""), pytest.fail)


@pytest.fixture
def labelled(client, jsonl, words):
    """Labels 120 questions: the model's own answer is right where `ease` is above its median."""

    def label(ease):
        questions = [words(6) for _ in range(120)]
        choices = client.explain(
            prompt=[f"Q: {question}\nA:" for question in questions],
            max_tokens=2,
            temperature=0,
            stop=["\n"],
            vllm_xargs={"decoding": "plain"},
        )["choices"]
        answered = [(q, c) for q, c in zip(questions, choices, strict=True) if c["text"].strip()]
        eases = ease([choice for _, choice in answered])
        data = jsonl(
            {"question": q, "answer": [c["text"] if e > median(eases) else "something else"]}
            for (q, c), e in zip(answered, eases, strict=True)
        )
        flags = ("--max-tokens", 2, "--methods", "plain", "--grader", "match")
        return ("--data", data, *flags), len(answered)

    return label


def confidence(choices):
    return [fmean(step["logprob"] for step in choice["trace"]) for choice in choices]


def main_direction(choices):
    states = np.array([choice["hidden_means"]["2"] for choice in choices])
    scores = np.linalg.svd(states - states.mean(0))[0][:, 0]
    return scores * np.sign(scores[0])


def abstention(folder):
    (task,) = json.loads((folder / "results.json").read_text())["tasks"]
    return task["methods"][0]["abstention"], task["methods"][0]["items"]


def test_tune_fits_a_model_that_eval_judges_on_other_questions(
    eaacd, refusal, client, labelled, tmp_path
):
    (common, count), path = labelled(confidence), tmp_path / "risk.json"
    printed = eaacd("tune", "--risk", "--output", path, *common, "--confidence", 0.8)
    model = RiskModel.load(path)
    assert (model.version, model.confidence, model.temperature) == (3, 0.8, 0)
    assert (model.model, model.fingerprint) == (client.info.model, client.info.fingerprint)
    assert "With 80% confidence, at most 20% of the answers" in printed.out
    assert "for traffic like these questions" in printed.out

    # The flags that it suggests keep the options that it was fitted under.
    other = ("--output", tmp_path / "other.json", "--methods", "plain:plausibility=0.001")
    flags = re.search("serve it with (.*)", eaacd("tune", "--risk", *common, *other).out)[1]
    served = parse_server_options(*shlex.split(flags)[1::2])
    assert served.defaults.plausibility == 0.001
    assert not RiskModel.load(served.startup.risk_model).mismatch(served.defaults)
    assert model.mismatch(served.defaults)

    evaluation = ("eval", "--risk-model", path, "--output", tmp_path / "eval", *common)
    assert "mean log-probability alone" in eaacd(*evaluation).out
    found, items = abstention(tmp_path / "eval")
    assert found["n"] == count - len(model.fitted_on) == count // 2
    assert found["auroc"]["low"] > 0.8
    assert found["error_when_answering"]["high"] < found["error"]["value"]

    page = lxml.html.parse(tmp_path / "eval/report.html").getroot()
    rows = page.find_class("thresholds")[0].findall("tr")[1:]
    assert len(rows) > 3 and len(page.find_class("chosen")) == 1
    judged = [(item["risk"], item["correct"]["acc"]) for item in items if item["risk"] is not None]
    for row, tradeoff in zip(rows, found["tradeoffs"], strict=True):
        threshold = tradeoff["threshold"]
        assert float(row[0].text) == pytest.approx(threshold, rel=0.005)
        assert int(row[3].text) == sum(risk < threshold and not ok for risk, ok in judged)
        assert int(row[4].text) == sum(risk >= threshold and ok for risk, ok in judged)

    path.write_text(model.model_copy(update={"model": "/its/old/folder"}).model_dump_json())
    warned = eaacd(*evaluation, "--methods", "temper", "--limit", 8).err
    assert "fitted on answers of plain, not temper" in warned
    path.write_text(model.model_copy(update={"fingerprint": "another"}).model_dump_json())
    assert "has other weights" in refusal(*evaluation)


def test_a_held_out_file_that_certifies_nothing_says_what_would(eaacd, labelled, tmp_path):
    (common, count), path = labelled(confidence), tmp_path / "risk.json"
    rows, other = common[1].read_text().splitlines(keepends=True), tmp_path / "other.jsonl"
    common[1].write_text("".join(rows[:30]))
    other.write_text("".join(rows[30:]))
    tune = ("tune", "--risk", "--output", path, *common, "--held-out", other, "--error-rate")
    printed = eaacd(*tune, 0.01).out
    assert "serve it with" not in printed and RiskModel.load(path).abstains(0.0)
    assert re.search(r"always abstains.* [\d,]+ more questions", printed)
    assert len(RiskModel.load(path).fitted_on) == 30
    assert abstention(tmp_path / "risk-run")[0]["n"] == count - 30
    rate = re.search(r"can certify --error-rate ([\d.]*\d)", printed)[1]
    assert "serve it with" in eaacd(*tune, rate).out


def test_tune_finds_what_only_the_hidden_states_show(
    eaacd, refusal, client, labelled, tmp_path, monkeypatch
):
    common, count = labelled(main_direction)
    path, journal = tmp_path / "risk.json", tmp_path / "risk-run/journal.jsonl"
    tune = ("tune", "--risk", "--output", path, *common)
    evaluation = ("eval", "--risk-model", path, "--output", journal.parent, *common)
    untapped = replace(client.info, risk_layers=())

    with monkeypatch.context() as patch:
        patch.setattr(Client, "info", untapped)
        assert "No probe will be tried" in eaacd(*tune).err
    assert "Kept the probe" in eaacd(*tune).out
    stored = journal.read_text()
    assert [stored.count(key) for key in ('"trace"', '"hidden_means"')] == [2 * count, count]

    eaacd(*evaluation)
    assert journal.read_text() == stored
    assert abstention(journal.parent)[0]["auroc_gain"]["low"] > 0
    monkeypatch.setattr(Client, "info", untapped)
    assert f'"risk_layers": [{RiskModel.load(path).probe.layer}]' in refusal(*evaluation)
