"""The second forward passes, and the views of the KV cache that they read."""
