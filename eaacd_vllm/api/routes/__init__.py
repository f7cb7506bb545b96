"""The routes that we add to vLLM's server."""
