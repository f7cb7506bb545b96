"""All that runs in a worker. docs/internals/architecture.md follows a step through them."""
