"""From a request to what the engine may run: our hooks on vLLM, admission and passages."""
