"""The `eaacd` command."""
