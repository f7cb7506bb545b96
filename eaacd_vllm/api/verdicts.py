"""Gives each answer its risk, and withholds a risky one, before any route or caller sees it.

A route that knows nothing of risks therefore cannot leak a declined answer.
"""

from dataclasses import dataclass
from typing import Any

from vllm.outputs import CompletionOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.output_processor import OutputProcessor, RequestState

from eaacd_vllm.api import metrics
from eaacd_vllm.api.hooks import wrap
from eaacd_vllm.messages import Admitted
from eaacd_vllm.options import Options
from eaacd_vllm.risk import RiskModel, Signals, Tally

DECLINED = "content_filter"
_INTERRUPTED = ("abort", "error")


@dataclass(repr=False)
class JudgedOutput(CompletionOutput):
    risk: float = 1.0  # of the answer so far
    abstain: bool = True

    @property
    def verdict(self) -> dict[str, Any]:
        return {"risk": self.risk, "abstain": self.abstain}


@dataclass
class _Tallying:
    """A request's `LogprobsProcessor`, which sees each step up to a stop string, and none after."""

    stock: Any
    tally: Tally

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    def update_from_output(self, step: Any, *args: Any) -> None:
        if step.prompt_token_id_logprobs is not None:  # where `engine.runner` put the signals
            self.tally.add(Signals(*step.prompt_token_id_logprobs.tolist()))
            step.prompt_token_id_logprobs = None
        self.stock.update_from_output(step, *args)


def judge_answers(processor: OutputProcessor, model: RiskModel, model_name: str) -> None:
    @wrap(processor, "add_request")
    def _(add: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        is_new = not processor.has_request(request.request_id)  # else its prompt is streaming in
        add(request, *args, **kwargs)
        admitted = Admitted.of(request.sampling_params)
        if is_new and admitted and admitted.options.risk != "off":
            state = processor.request_states[request.request_id]
            _judge(state, admitted.options, model, model_name)


def _judge(state: RequestState, options: Options, model: RiskModel, model_name: str) -> None:
    tally, declines = Tally(), options.risk == "decline"
    vars(state)["logprobs_processor"] = _Tallying(state.logprobs_processor, tally)
    if declines:
        state.output_kind = RequestOutputKind.FINAL_ONLY

    @wrap(state, "_new_completion_output")
    def _(create: Any, *args: Any) -> JudgedOutput:
        risk = model.from_features(tally.features())
        abstain = model.abstains(risk, options.risk_threshold)
        output = JudgedOutput(**vars(create(*args)), risk=risk, abstain=abstain)
        if output.finish_reason in _INTERRUPTED:  # no threshold was fitted on half an answer
            return _withheld(output, "", output.finish_reason) if declines else output
        if output.finished():
            metrics.risks().labels(model_name, options.decoding).observe(risk)
        if not (declines and abstain):
            return output
        metrics.counter("declined", model_name, options.decoding).inc()
        return _withheld(output, options.decline_text, DECLINED)


def _withheld(output: JudgedOutput, text: str, reason: str) -> JudgedOutput:
    """Built anew, so that no field of the answer stays, whatever fields vLLM has."""
    logprobs: Any = None if output.logprobs is None else []
    return JudgedOutput(output.index, text, [], None, logprobs, None, reason, **output.verdict)
