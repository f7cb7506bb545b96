"""The exceptions that mean something other than "the code was wrong"."""


class UserError(ValueError):
    """A bad option, file or request. The message is one sentence that names the cause."""


class Unavailable(RuntimeError):
    """A sound request cannot be served just now. A server answers 503."""
