"""Checkpoints with scales for an FP8 KV cache, and a reference that rounds as that cache does."""

import json
import math
import shutil
import sys

import torch
from safetensors.torch import load_file, save_file

from tests.support.reference import Reference

SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}


def with_scales(source, path, scales):
    """A copy of `source` as llm-compressor would save it, given each layer's two scales."""
    shutil.copytree(source, path)
    config = json.loads((path / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "dense",
        "config_groups": {},
        "kv_cache_scheme": SCHEME,
    }
    (path / "config.json").write_text(json.dumps(config))
    tensors = load_file(source / "model.safetensors")
    for layer, pair in enumerate(scales):
        for name, scale in zip("kv", pair, strict=True):
            tensors[f"model.layers.{layer}.self_attn.{name}_scale"] = torch.tensor([scale])
    save_file(tensors, path / "model.safetensors")
    return path


class RoundingReference(Reference):
    """Float32's own noise can tip a rounding, so `closest` says how near one came to a tie."""

    def __init__(self, path, dtype, scales, monkeypatch):
        super().__init__(path)
        self.dtype, self.closest = dtype, math.inf
        modeling = sys.modules[type(self.model.model).__module__]
        stock = modeling.eager_attention_forward

        def attention(module, query, key, value, *args, **kwargs):
            pair = map(self._rounded, (key, value), scales[module.layer_idx])
            return stock(module, query, *pair, *args, **kwargs)

        monkeypatch.setattr(modeling, "eager_attention_forward", attention)

    def _rounded(self, x, scale):
        numbers = torch.arange(256).byte().view(self.dtype).float()
        numbers = numbers[numbers.isfinite()].unique()
        ties = (numbers[1:] + numbers[:-1]) / 2 * scale
        weighty = ties[numbers.diff() * scale > 1e-3]  # a smaller step changes no logit enough
        self.closest = min(self.closest, float((x[..., None] - weighty).abs().min()))
        return (x / scale).clamp(numbers[0], numbers[-1]).to(self.dtype).float() * scale
