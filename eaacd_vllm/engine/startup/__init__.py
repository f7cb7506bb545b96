"""What a worker does before it serves: the warm-up and the self-check."""
