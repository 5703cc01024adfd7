"""Errors that a user can act on. Each message is one line: the cause, then what to do."""


class ASAPError(Exception):
    """The command line prints these without a traceback."""


class InputError(ASAPError, ValueError):
    """An argument, config, file or tensor that cannot be used."""


class BuildError(ASAPError, RuntimeError):
    """A part of the stack is missing, or does not compile."""


class Unsupported(ASAPError):
    """A part of a model must run its framework's own code. The user has made no mistake."""
