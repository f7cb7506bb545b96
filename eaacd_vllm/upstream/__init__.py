"""Our contract with vLLM: the releases that work, and every change that we make to them."""
