def register() -> None:
    """Entry point."""
