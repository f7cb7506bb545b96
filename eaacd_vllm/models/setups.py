"""Which of vLLM's features each method can run beside, by what it declares.

Observers read only the main pass, so they work wherever `plain` does. docs/reference/support.md
has the reason for each refusal.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from eaacd_vllm.declarations import Declaration, declarations
from eaacd_vllm.errors import UserError
from eaacd_vllm.options import ServerOptions


def _every_method(method: Declaration) -> bool:
    return True


def _has_weak_model(method: Declaration) -> bool:
    return method.has_weak_model


def _reads_the_model(method: Declaration) -> bool:
    return not method.logits_only


def _runs_layers_again(method: Declaration) -> bool:
    return bool(method.shadow or method.experts or method.has_weak_model)


class Feature(NamedTuple):
    name: str
    setting: str  # its path in vLLM's finished configuration
    stops: Callable[[Declaration], bool] = _every_method
    usual: tuple[Any, ...] = (None, 0)  # the values with which it is off
    stops_reencode: bool = False
    flag: str = ""  # unless it is the last name of `setting`

    def is_on(self, config: Any) -> bool:
        try:
            return attrgetter(self.setting)(config) not in self.usual
        except AttributeError:
            if attrgetter(self.setting.partition(".")[0])(config) is None:
                return False
            raise

    @property
    def argument(self) -> str:
        return self.flag or self.setting.rpartition(".")[2]

    @property
    def advice(self) -> str:
        return f"remove --{self.argument.replace('_', '-')} or what sets it"


_ONE = (None, 0, 1)
_PARALLEL = "parallel_config"
_SPECULATION = "speculative_config"
FEATURES = (
    Feature("speculative decoding", _SPECULATION, _has_weak_model, stops_reencode=True),
    Feature("LoRA", "lora_config", _has_weak_model, stops_reencode=True, flag="enable_lora"),
    Feature("KV connectors", "kv_transfer_config", _has_weak_model),
    Feature("pipeline parallelism", f"{_PARALLEL}.pipeline_parallel_size", _reads_the_model, _ONE),
    Feature("data parallelism", f"{_PARALLEL}.data_parallel_size", _has_weak_model, _ONE),
    Feature("sleep mode", "model_config.enable_sleep_mode", _reads_the_model),
    Feature("context parallelism", f"{_PARALLEL}.decode_context_parallel_size", usual=_ONE),
    Feature("context parallelism", f"{_PARALLEL}.prefill_context_parallel_size", usual=_ONE),
    Feature("expert load balancing", f"{_PARALLEL}.enable_eplb"),
    Feature("dual-batch overlap", f"{_PARALLEL}.enable_dbo"),
    Feature("micro-batches", f"{_PARALLEL}.ubatch_size", usual=_ONE),
    Feature("KV offloading", "cache_config.kv_offloading_size", _has_weak_model),
    Feature("weight offloading", "offload_config.uva.cpu_offload_gb"),
    Feature("weight offloading", "offload_config.prefetch.offload_group_size"),
    Feature("live weight updates", "weight_transfer_config"),
    Feature("prompt embeddings", "model_config.enable_prompt_embeds"),
    Feature("returning routed experts", "aux_output_config.enable_return_routed_experts"),
)


def check_arguments(args: Any, server: ServerOptions) -> None:
    """Before vLLM builds its configuration, where it may fetch a draft model or fail first."""
    for feature in FEATURES:
        if getattr(args, feature.argument) not in feature.usual:
            _check(feature.name, feature.stops, feature.advice, server)


def check_config(config: Any, server: ServerOptions) -> None:
    for feature in (feature for feature in FEATURES if feature.is_on(config)):
        _check(feature.name, feature.stops, feature.advice, server)
    model, drafts = config.model_config, config.speculative_config
    if config.parallel_config.data_parallel_size > 1 and model.is_moe:
        advice = "run separate servers, or remove --data-parallel-size"
        _check("data parallelism over a mixture of experts", _runs_layers_again, advice, server)
    if model.is_multimodal_model:
        _check("a multimodal model", _has_weak_model, "serve another", server)
    if drafts and drafts.rejection_sample_method not in ("standard", "block"):
        name = f"the lossy rejection_sample_method {drafts.rejection_sample_method}"
        _check(name, _every_method, "remove it from --speculative-config", server)
    if drafts and drafts.enable_adaptive_verification:
        advice = "remove enable_adaptive_verification from --speculative-config"
        _check("adaptive verification", _every_method, advice, server)


def stops_reencode(config: Any) -> str | None:
    """The feature beside which a whole sequence cannot be run again, if one is on."""
    if config.model_config.is_multimodal_model:
        return "a multimodal model"
    return next((f.name for f in FEATURES if f.stops_reencode and f.is_on(config)), None)


def _check(
    feature: str, stops: Callable[[Declaration], bool], advice: str, server: ServerOptions
) -> None:
    if not (stopped := [method.name for method in server.declarations if stops(method)]):
        return
    if not (others := [name for name, method in declarations().items() if not stops(method)]):
        raise UserError(f"--decoding does not support {feature}; {advice}.")
    raise UserError(
        f"{stopped[0]} does not work with {feature}; {advice}, or give --decoding any of "
        f"{', '.join(others)}."
    )
