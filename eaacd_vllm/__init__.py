"""Expert-aware adaptive contrast decoding (EAACD) for stock vLLM."""


def register() -> None:
    """Let `vllm.LLM` take `decoding` and `decoding_config`. `vllm serve` needs no such call."""
    from eaacd_vllm import plugin

    plugin.register()
