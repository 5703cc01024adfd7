"""Errors that a user can cure. Each message is one line: the cause, then the cure."""

from collections.abc import Iterator


class ASAPError(Exception):
    """The command line prints these without a traceback."""

    @property
    def cause(self) -> str:
        """The message without its cure, which may not suit another caller."""
        return str(self).rsplit(': ', 1)[0]


class InputError(ASAPError, ValueError):
    """An argument, config, file or tensor that cannot be used."""


class BuildError(ASAPError, RuntimeError):
    """A part of the stack is missing, or does not compile."""


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, then each error during whose handling the one before was raised."""
    while error:
        yield error
        error = error.__context__
