"""Sizes a benchmark's random model and its KV cache to the card's free memory."""

from typing import Any

# The rest is for activations, graphs and CUDA itself.
WEIGHTS_SHARE, CACHE_SHARE = 0.5, 0.3
MOST_CACHE_GIB = 32


def cache_gib(free_bytes: int) -> float:
    return min(MOST_CACHE_GIB, CACHE_SHARE * free_bytes / 2**30)


def layers_that_fit(config: dict[str, Any], free_bytes: int) -> int:
    """In 16 bits, by an estimate that takes attention for four square matrices."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    experts = config.get("num_experts") or config.get("n_routed_experts") or 0
    width = experts * config.get("moe_intermediate_size", 0) + config["intermediate_size"]
    layer, embeddings = 2 * hidden * (4 * hidden + 3 * width), 4 * hidden * config["vocab_size"]
    if (fitting := int((WEIGHTS_SHARE * free_bytes - embeddings) / layer)) < min(2, layers):
        needed = (embeddings + 2 * layer) / WEIGHTS_SHARE / 2**30
        raise SystemExit(
            f"Two layers of this model need a GPU with {needed:.0f} GiB free, and this one has "
            f"{free_bytes / 2**30:.0f}."
        )
    return min(layers, fitting)
