"""Listens to one object's calls, and leaves its class alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


@contextmanager
def intercept(owner: Any, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Sends this object's calls of `method` to `wrapper(method, ...)`, if it has such a method."""
    if not hasattr(owner, method):
        yield
        return
    own = vars(owner).get(method)
    setattr(owner, method, partial(wrapper, getattr(owner, method)))
    try:
        yield
    finally:
        if own is None:
            delattr(owner, method)
        else:
            setattr(owner, method, own)
