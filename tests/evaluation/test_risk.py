import json
import re
import shlex
from statistics import fmean, median

import numpy as np
import pytest

from eaacd_vllm.errors import UserError
from eaacd_vllm.evaluation import calibration
from eaacd_vllm.options import parse_server_options
from eaacd_vllm.risk import RiskModel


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


def fit(traces, wrong, error_rate=0.2):
    return calibration.fit(traces, list(wrong), error_rate, "a/model", "eaacd")


def test_risks_are_calibrated_and_the_threshold_holds_on_fresh_answers():
    model = fit(*simulate(2000, 0)[:2]).model
    traces, wrong, truth = simulate(4000, 1)
    risks = np.array([model.predict(trace) for trace in traces])
    assert np.abs(risks - truth).max() < 0.04
    answered = wrong[[not model.abstains(risk) for risk in risks]]
    assert answered.mean() == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize(("weight", "kept"), [(0, False), (6, True)])
def test_expert_signals_are_kept_only_if_they_win(weight, kept):
    fitted = fit(*simulate(1000, 0, weight)[:2])
    assert ("reliability_gap" in fitted.model.terms) is kept
    assert fitted.notes[0].startswith("Kept expert" if kept else "Dropped expert")


def test_no_fold_divides_a_group(monkeypatch):
    traces, wrong, _ = simulate(200, 0)
    groups, seen, predict = np.arange(200) // 4, [], calibration.cross_val_predict

    def recording(*arguments, cv, **options):
        seen.extend(folds := list(cv))
        return predict(*arguments, cv=folds, **options)

    monkeypatch.setattr(calibration, "cross_val_predict", recording)
    calibration.fit(traces, list(wrong), 0.2, "a/model", "eaacd", groups.tolist())
    assert len(seen) >= 5
    assert not any(set(groups[fitted]) & set(groups[tested]) for fitted, tested in seen)


def test_any_methods_trace_gets_a_risk():
    traces, wrong, _ = simulate(1000, 0, expert_weight=6)
    model = fit(traces, wrong).model
    bare = traces[0][0] | {"high_group": [], "reliability": [], "penalties": []}
    assert 0 < model.predict([bare]) < 1
    assert model.predict([bare | {"plain_logprob": -9999.0}]) > 0.99
    assert model.abstains(model.predict([]))


def test_an_unreachable_error_rate_always_abstains():
    fitted = fit(*simulate(500, 0)[:2], error_rate=0.001)
    assert fitted.model.abstains(0.0)
    assert "always abstains" in fitted.notes[-1]


def test_answers_that_are_all_wrong_are_refused():
    with pytest.raises(UserError, match="at least 5 right and 5 wrong"):
        fit(simulate(50, 0)[0], [True] * 50)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2, "novelty": 1}, "version"),
        ({"terms": {"moon_phase": {"mean": 0, "weight": 1}}}, "moon_phase"),
        ({"intercept": float("nan")}, "intercept"),
        ({"threshold": 2}, "threshold"),
    ],
)
def test_a_file_loads_and_a_bad_one_is_refused(tmp_path, change, message):
    model, path = fit(*simulate(100, 0)[:2]).model, tmp_path / "risk.json"
    path.write_text(model.model_dump_json(), encoding="utf-8-sig")
    assert RiskModel.load(path) == model
    path.write_text(json.dumps(model.model_dump() | change))
    with pytest.raises(UserError, match=f"not a risk model .*{message}"):
        RiskModel.load(path)


def test_tune_fits_a_model_that_eval_judges_on_other_questions(
    eaacd, refusal, client, jsonl, words, tmp_path
):
    # The model's own answer is marked right exactly where it was more confident than usual.
    questions = [words(6) for _ in range(120)]
    choices = client.complete(
        prompt=[f"Q: {question}\nA:" for question in questions],
        max_tokens=2,
        temperature=0,
        stop=["\n"],
        logprobs=0,
        vllm_xargs={"decoding": "plain"},
    )["choices"]
    answered = [
        (question, choice["text"], fmean(choice["logprobs"]["token_logprobs"]))
        for question, choice in zip(questions, choices, strict=True)
        if choice["text"].strip()
    ]
    usual = median(confidence for *_, confidence in answered)
    data = jsonl(
        {"question": question, "answer": [text if confidence > usual else "something else"]}
        for question, text, confidence in answered
    )
    path, common = tmp_path / "risk.json", ("--data", data, "--max-tokens", 2, "--methods", "plain")
    printed = eaacd("tune", "--risk", "--output", path, *common)
    model = RiskModel.load(path)
    assert model.model == client.info.model
    assert "held-out questions" in printed.out

    # The flags that it suggests keep the options that it was fitted under.
    other = ("--output", tmp_path / "other.json", "--methods", "plain:plausibility=0.001")
    flags = re.search("serve it with (.*)", eaacd("tune", "--risk", *common, *other).out)[1]
    served = parse_server_options(*shlex.split(flags)[1::2])
    assert served.defaults.plausibility == 0.001
    assert served.startup.risk_model == str(tmp_path / "other.json")

    evaluation = ("eval", "--risk-model", path, "--output", tmp_path / "eval", *common)
    assert "mean log-probability alone" in eaacd(*evaluation).out
    (task,) = json.loads((tmp_path / "eval" / "results.json").read_text())["tasks"]
    found = task["methods"][0]["abstention"]
    assert found["n"] == len(answered) - len(model.fitted_on) == len(answered) // 2
    assert found["auroc"]["low"] > 0.8
    assert found["error_when_answering"]["value"] < found["error"]["value"]

    path.write_text(model.model_copy(update={"model": "another"}).model_dump_json())
    assert "was fitted on 'another'" in refusal(*evaluation)
