"""All that runs in a worker. docs/request-path.md follows one step through these modules."""
