"""Replaces a module's methods by changing its class, so that it still copies, pickles and trains.

The new class is the module's own, with mixins in front.
"""

import functools
import importlib
from collections.abc import Callable
from enum import IntEnum
from typing import Any, TypeVar

from torch import nn

Kind = TypeVar('Kind', bound=type)


class Rank(IntEnum):
    """A mixin's method runs around those of lower ranks, whichever was swapped in first."""

    GUARD = 0
    STAGE = 1
    LAYERS = 2
    SCALES = 3
    FINAL_SCORES = 4


_keys: dict[type, str] = {}
_ranks: dict[type, Rank] = {}


def mixin(key: str, rank: Rank = Rank.STAGE) -> Callable[[Kind], Kind]:
    """Registers a mixin as 'HOST.NAME'. Pickles hold the key, so it must never change."""

    def register(kind: Kind) -> Kind:
        _keys[kind], _ranks[kind] = key, rank
        return kind

    return register


def mixin_of(key: str) -> Any:
    importlib.import_module(f'.{key.partition(".")[0]}', __package__)
    return next(kind for kind, own in _keys.items() if own == key)


class Swapped:
    """The base of the classes that `swap` makes."""

    _made_from: tuple[type, ...]  # the stock class, then its mixins

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle could not find the class by name.
        parts = tuple(_keys.get(part, part) for part in self._made_from)
        return new_module, parts, *super().__reduce_ex__(2)[2:]


def swap(module: Any, mixin: type) -> None:
    """Puts `mixin`'s methods in front of the module's own, unless they are there."""
    if not isinstance(module, mixin):
        module.__class__ = _class_with(*_bases(module), mixin)


def class_without(module: Any, base: type) -> type:
    """Returns the module's class without the mixins that derive from `base`."""
    stock, *mixins = _bases(module)
    kept: list[Any] = [own for own in mixins if not issubclass(own, base)]
    return swapped_class(stock, *kept)


def stock_class(module: Any) -> type:
    """Returns the class that the module had before any `swap`."""
    return _bases(module)[0]


@functools.cache
def swapped_class(stock: type, *mixins: type) -> type:
    if not mixins:
        return stock
    members = {'_made_from': (stock, *mixins), '__module__': __name__}
    # mmengine's `init_cfg` finds a layer by the names of its class and its direct bases.
    parents = [base for base in stock.__bases__ if issubclass(base, nn.Module)]
    bases = Swapped, *reversed(mixins), stock, *parents
    return type(f'Accelerated{stock.__name__}', bases, members)


def new_module(stock: type, *mixins: str | type) -> Any:
    """Makes an empty module for a pickle to fill. A mixin without a key comes as itself."""
    kinds = (mixin_of(own) if isinstance(own, str) else own for own in mixins)
    return object.__new__(_class_with(stock, *kinds))


# The one name of ours that a pickled model holds.
new_module.__module__, new_module.__qualname__ = 'mmdet_asap', '_new_module'


def _class_with(stock: type, *mixins: type) -> type:
    return swapped_class(stock, *sorted(mixins, key=lambda own: _ranks.get(own, Rank.STAGE)))


def _bases(module: Any) -> tuple[type, ...]:
    return vars(type(module)).get('_made_from', (type(module),))
