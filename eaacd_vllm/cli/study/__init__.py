"""The paper's three studies of a mixture-of-experts model, run through transformers."""
