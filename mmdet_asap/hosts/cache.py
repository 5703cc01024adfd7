"""Keeps what is slow to work out from a model, for as long as the values behind it stay.

Users change settings on a live model, so the values are read again at every call. The cache lies
outside the model, whose copies and pickles then hold none of it.
"""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

Result = TypeVar('Result')

_MOST_ENTRIES = 16  # for one owner
_entries: WeakKeyDictionary[Any, tuple[tuple[Any, Any], ...]] = WeakKeyDictionary()


def cached(owner: Any, values: Any, make: Callable[[], Result]) -> Result:
    """What `make()` gave for equal `values`. It goes with `owner`, to which it must not refer."""
    entries = _entries.get(owner, ())
    for known, result in entries:
        if known == values:
            return result
    result = make()
    _entries[owner] = ((_snapshot(values), result), *entries[: _MOST_ENTRIES - 1])
    return result


def _snapshot(values: Any) -> Any:
    """Copies containers alone: other objects compare by identity."""
    if isinstance(values, dict):
        return {key: _snapshot(value) for key, value in dict.items(values)}
    if isinstance(values, list):
        return [_snapshot(value) for value in values]
    return tuple(map(_snapshot, values)) if isinstance(values, tuple) else values
