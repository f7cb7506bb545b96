"""The text side of grounding: sentences, citations and the fitted file. No PyTorch, no vLLM."""
