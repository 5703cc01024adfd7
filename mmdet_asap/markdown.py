"""Keeps a user's names as text in a Markdown page or on a terminal."""

import re

# An underscore between two letters or digits starts no emphasis.
_MARKUP = re.compile(r'[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])')


def printable(text: str) -> str:
    """`text` with spaces for its line breaks and control codes."""
    return ''.join(letter if letter.isprintable() else ' ' for letter in text)


def escape(text: str) -> str:
    """`text` on one line, so that none of it acts as Markdown or HTML."""
    return _MARKUP.sub(r'\\\g<0>', printable(text))
