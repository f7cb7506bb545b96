"""The model under study, loaded through transformers, and hooks that watch it run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

from eaacd_vllm.cli.study import llama_like
from eaacd_vllm.errors import UserError
from eaacd_vllm.methods.base import Experts
from eaacd_vllm.methods.head import Head

FAMILIES = ("granitemoe", "qwen2_moe", "qwen3_moe", "mixtral", "olmoe", *llama_like.FAMILIES)


class Subject:
    """Each of its routers returns logits [T, K], weights [T, k] and the chosen experts [T, k]."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model.eval().requires_grad_(False)
        self.tokenizer = tokenizer
        self.layers: list[Any] = list(model.model.layers)
        self.norm: nn.Module = model.model.norm
        self.head = Head(model.lm_head.weight, 1 / getattr(model.config, "logits_scaling", 1))
        is_granite = model.config.model_type == "granitemoe"
        block_name, router_name = ("block_sparse_moe", "router") if is_granite else ("mlp", "gate")
        blocks = [getattr(layer, block_name) for layer in self.layers]
        self.last_block: nn.Module = blocks[-1]
        # Keyed by layer number, from 1. Some models keep a few dense layers, which have no router.
        self.routers: dict[int, nn.Module] = {
            number: getattr(block, router_name)
            for number, block in enumerate(blocks, 1)
            if hasattr(block, router_name)
        }
        if len(blocks) not in self.routers:
            raise UserError("The model's last layer is dense; the studies need experts there.")

    @property
    def has_shared_experts(self) -> bool:
        return any(name.startswith("shared_expert") for name, _ in self.last_block.named_children())

    def check_fits(self, tokens: int, remedy: str) -> None:
        context = self.model.config.max_position_embeddings
        if tokens > context:
            raise UserError(
                f"An item needs {tokens} tokens but the model takes {context}: see {remedy}."
            )

    def experts(self, residual: Tensor) -> Experts:
        """Step 1 of the method, from the last layer's `residual` [R, D] after attention.

        The block itself is run with its router overruled, so shared experts need no special case.
        """
        layer, router = self.layers[-1], self.routers[len(self.layers)]
        x = layer.post_attention_layernorm(residual)
        logits, weights, chosen = router(x)

        def alone(expert: int) -> Tensor:
            routing = logits, weights.sum(-1, keepdim=True), torch.full_like(chosen[:, :1], expert)
            with router.register_forward_hook(lambda *_: routing):
                output = self.last_block(x[None])[0]
            return self.norm(residual + getattr(layer, "residual_multiplier", 1) * output)

        return Experts(
            hidden=torch.stack([alone(e) for e in range(logits.shape[-1])], dim=1).float(),
            gates=logits.float().softmax(-1),
            routed=torch.zeros_like(logits, dtype=torch.bool).scatter(1, chosen, True),
        )


def load(name: str, dtype: str = "auto", device: str = "cpu") -> Subject:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:  # PyTorch asserts where it lacks a backend
        raise UserError(f"Cannot use --device {device}: {_first_line(error)}") from None
    with _loading(f"the config of {name}"):
        settings, _ = PreTrainedConfig.get_config_dict(name)
    _check_family(name, settings)
    if settings["model_type"] in llama_like.FAMILIES:
        config = llama_like.config_of(settings)
        read = partial(llama_like.LlamaLike.from_pretrained, key_mapping=llama_like.RENAMED)
    else:
        config, read = AutoConfig.from_pretrained(name), AutoModelForCausalLM.from_pretrained
    with _loading(f"the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(
            name, config=config, trust_remote_code=False, clean_up_tokenization_spaces=False
        )
    if not tokenizer.encode("a", add_special_tokens=False):  # transformers may make up an empty one
        raise UserError(f"{name} has no tokenizer files.")
    with _loading(f"the weights of {name}"):
        model, report = read(
            name, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise UserError(f"{name} lacks {len(missing)} of its tensors, such as {missing[0]}.")
    return Subject(model.to(device), tokenizer)


def _check_family(name: str, settings: dict[str, Any]) -> None:
    kind = settings.get("model_type")
    if kind is None:
        raise UserError(f"{name} has no config.json that names a model_type.")
    if kind not in FAMILIES:
        raise UserError(
            f"{name} is a {kind} model; the studies take {', '.join(FAMILIES)}, "
            "which are fewer families than the server takes."
        )
    if settings.get("qk_rope_head_dim"):
        raise UserError(
            f"{name} has latent attention, which the server takes and the studies lack."
        )


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot load {what}: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def watch(
    modules: Iterable[nn.Module], pick: Callable[[tuple[Any, ...], Any], Tensor]
) -> Iterator[list[Tensor]]:
    """Collect `pick(inputs, output)` from every call to these modules, in order."""
    seen: list[Tensor] = []
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(
                module.register_forward_hook(lambda _, args, out: seen.append(pick(args, out)))
            )
        yield seen
