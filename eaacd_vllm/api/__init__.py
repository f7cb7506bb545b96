"""What clients meet: request validation, the routes under /v1/decoding, and metrics."""
