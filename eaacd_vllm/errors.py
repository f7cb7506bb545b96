"""The one exception that means "the input was wrong", as opposed to "the code was"."""


class UserError(ValueError):
    """A bad option, file or request. The message is one sentence that names the cause."""
