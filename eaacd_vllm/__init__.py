"""Expert-aware adaptive contrast decoding (EAACD) for stock vLLM."""
