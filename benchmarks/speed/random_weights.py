"""`--load-format random`: weights under which EAACD has real work to do.

vLLM's dummy weights are so small that attention is uniform and every expert has the same logits.
These keep activations at unit scale, so attention is peaked and masks are not empty.

They also fix the share of certain rows. Tokens 2k and 2k + 1 have one embedding, which the head
maps to the next pair, far ahead of any other token. If that pair's head rows are equal, the row is
a tie and can never skip; if its second row is zero, the row is certain. So every variant and stock
vLLM walk through the same embeddings, and route to the same experts.
"""

import os

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

LEAD = 40  # the next pair's logit, were the last hidden state the embedding alone
GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, so even a short answer has the share


class Register:
    """Pass as `--worker-extension-cls`, which makes each worker import this module."""


@register_model_loader("random")
class RandomLoader(DummyModelLoader):
    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        torch.manual_seed(0)
        for name, weight in model.named_parameters():
            if weight.dim() == 1:
                weight.data.fill_("norm" in name)
            elif "embed_tokens" in name:
                # About as large as all the layers' outputs together, so that it reaches the head.
                weight.data.normal_(std=model_config.hf_text_config.num_hidden_layers**0.5)
            else:
                weight.data.normal_(
                    std=(1.2 if "qkv_proj" in name else 1) / weight.shape[-1] ** 0.5
                )
        head, tokens = model.lm_head.weight.data, model_config.get_vocab_size() // 2 * 2
        certain = float(os.environ["EAACD_BENCHMARK_CERTAIN"])
        chain(model.model.embed_tokens.weight.data[:tokens], head[:tokens], certain)
        # A direction common to all tokens leaves the softmax alone and spreads the experts' norms,
        # as in a trained head. The wider they spread, the fewer rows need entropies.
        spread = float(os.environ["EAACD_BENCHMARK_SPREAD"])
        head += torch.randn_like(head[0]) * spread / head.shape[1] ** 0.5


def chain(embeddings: Tensor, head: Tensor, certain: float) -> None:
    """In place: each pair of tokens leads to the next, and this share of them with no rival."""
    pairs = embeddings[1::2] = embeddings[::2].clone()
    head[::2] = F.normalize(pairs.roll(1, 0), dim=-1) * (LEAD / head.shape[1] ** 0.5)
    tied = torch.arange(len(pairs), dtype=torch.float64, device=head.device) * GOLDEN % 1 >= certain
    head[1::2] = head[::2] * tied[:, None]
