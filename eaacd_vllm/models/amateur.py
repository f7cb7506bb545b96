"""Checks and loads an amateur: a smaller model, `name`, given by the start-up option `key`."""

import copy

from torch import nn
from vllm.config import CompilationMode, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.tokenizers import cached_tokenizer_from_config

from eaacd_vllm.errors import UserError


def amateur_config(main: ModelConfig, key: str, name: str) -> ModelConfig:
    try:
        return ModelConfig(
            model=name,
            dtype=main.dtype,
            trust_remote_code=main.trust_remote_code,
            skip_tokenizer_init=main.skip_tokenizer_init,
            hf_token=main.hf_token,
        )
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"{key} {name} cannot be loaded: {reason}") from None


def check_amateur(main: ModelConfig, key: str, name: str) -> None:
    amateur = amateur_config(main, key, name)
    same = amateur.get_vocab_size() == main.get_vocab_size()
    if same and not main.skip_tokenizer_init:
        ours, theirs = (cached_tokenizer_from_config(model) for model in (main, amateur))
        same = ours.get_vocab() == theirs.get_vocab()
    if not same:
        raise UserError(
            f"{key} {name} has another vocabulary than {main.model}; "
            "choose a model with the same tokenizer and vocab_size."
        )
    if (
        amateur.use_mla
        or amateur.is_hybrid
        or amateur.is_attention_free
        or amateur.is_multimodal_model
    ):
        raise UserError(f"{key} must be a text model with ordinary attention, unlike {name}.")
    if amateur.max_model_len < main.max_model_len:
        raise UserError(
            f"{key} {name} has a shorter context than the model; "
            f"pass --max-model-len {amateur.max_model_len}."
        )


def load_amateur(main: VllmConfig, key: str, name: str) -> tuple[nn.Module, VllmConfig]:
    """With a registry of layers to itself, since their names may be the main model's."""
    from vllm.model_executor.model_loader import get_model

    config = copy.copy(main)
    config.model_config = model = amateur_config(main.model_config, key, name)
    config.quant_config = VllmConfig.get_quantization_config(model, main.load_config)
    config.cache_config = copy.copy(main.cache_config)
    # As vLLM has it: a model that mixes kinds of layer gives each one its own window.
    kinds = set(getattr(model.hf_text_config, "layer_types", None) or ())
    all_slide = kinds <= {"sliding_attention"}
    config.cache_config.sliding_window = model.get_sliding_window() if all_slide else None
    config.compilation_config = copy.copy(main.compilation_config)
    config.compilation_config.mode = CompilationMode.NONE
    config.compilation_config.static_forward_context = {}
    config.compilation_config.static_all_moe_layers = []
    with set_current_vllm_config(config):
        return get_model(vllm_config=config), config
