"""All that runs in a worker. docs/architecture.md follows one step through these modules."""
