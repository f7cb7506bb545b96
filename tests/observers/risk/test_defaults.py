"""What `risk=decline` does when a request or a file leaves something out, offline."""

import json

import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

from tests.support.checkpoints import build_checkpoint
from tests.support.offline import offline
from tests.support.risk import risk_fields

PROMPT = {"prompt_token_ids": [5, 6, 7]}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """Its risk file certified nothing, and its model asks for truncated samples."""
    model = build_checkpoint("qwen-small", tmp_path_factory.mktemp("model"))
    (model / "generation_config.json").write_text('{"temperature": 0.7, "top_p": 0.8}')
    fit = {"version": 3, "temperature": 0.5, "threshold": 0}
    (path := model / "risk.json").write_text(json.dumps(risk_fields(model) | fit))
    config = {"risk_model": str(path), "risk": "decline", "risk_threshold": 1}
    with offline(model, "plain", decoding_config=config) as engine:
        yield engine.llm


@pytest.mark.parametrize(
    ("params", "warning"),
    [
        (None, None),
        ({"max_tokens": 2}, None),
        ({"max_tokens": 2, "temperature": 1.0}, "at temperature 0.5, not 1"),
        ({"max_tokens": 2, "extra_args": {"risk": "report"}}, "at temperature 0.5, not 1"),
    ],
    ids=["no parameters", "no temperature", "its own temperature", "report"],
)
def test_decline_takes_the_fits_temperature_unless_one_is_given(llm, params, warning):
    (result,) = llm.generate(PROMPT, params and SamplingParams(**params), use_tqdm=False)
    found = getattr(result.outputs[0], "risk_warning", None)
    assert warning in found if warning else found is None


@pytest.mark.parametrize(("temperature", "top_p"), [(None, 1), (0.5, 1), (0.9, 0.8)])
def test_a_body_at_the_fits_temperature_is_not_truncated_by_the_model(llm, temperature, top_p):
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    from eaacd_vllm.api.requests.temperature import default_temperature_of_body

    body = CompletionRequest(prompt="a", temperature=temperature)
    defaults = llm.llm_engine.model_config.get_diff_sampling_param()
    params = default_temperature_of_body(CompletionRequest.to_sampling_params, body, 2, defaults)
    (result,) = llm.generate(PROMPT, params, use_tqdm=False)
    assert params.top_p == top_p
    assert hasattr(result.outputs[0], "risk_warning") == (temperature == 0.9)


def test_a_file_that_certified_nothing_needs_a_threshold(llm):
    def ask(risk):
        options = {"risk": risk, "risk_threshold": None}
        return llm.generate(PROMPT, SamplingParams(max_tokens=1, extra_args=options))

    assert 0 < ask("report")[0].outputs[0].risk < 1
    with pytest.raises(VLLMValidationError, match="certified no threshold"):
        ask("decline")
