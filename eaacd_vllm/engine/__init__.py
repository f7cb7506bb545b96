"""Everything that reaches into vLLM's engine, and so depends on its exact version.

docs/architecture.md follows one step through these modules.
"""
