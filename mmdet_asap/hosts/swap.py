"""Replaces a module's methods by changing its class, so that it still copies, pickles and trains.

The new class is the module's own with mixins in front. Nothing is added to the module's state.
"""

import functools
from typing import Any

from torch import nn


class Swapped:
    """The base of the classes that `swap` makes."""

    _made_from: tuple[type, ...]  # the stock class, then its mixins

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle could not find the class by name.
        return new_module, self._made_from, *super().__reduce_ex__(2)[2:]


def swap(module: Any, mixin: type) -> None:
    """Puts `mixin`'s methods in front of the module's own, unless they are there."""
    if not isinstance(module, mixin):
        module.__class__ = swapped_class(*_parts(module), mixin)


def unswap(module: Any, mixin: type) -> None:
    """Undoes `swap`, if it was done."""
    module.__class__ = swapped_class(*(part for part in _parts(module) if part is not mixin))


def stock_class(module: Any) -> type:
    """The class that the module had before any `swap`."""
    return module._made_from[0] if '_made_from' in type(module).__dict__ else type(module)


@functools.cache
def swapped_class(stock: type, *mixins: type) -> type:
    if not mixins:
        return stock
    members = {'_made_from': (stock, *mixins), '__module__': __name__}
    # mmengine's `init_cfg` finds a layer by the names of its class and its direct bases.
    parents = [base for base in stock.__bases__ if issubclass(base, nn.Module)]
    bases = Swapped, *reversed(mixins), stock, *parents
    return type(f'Accelerated{stock.__name__}', bases, members)


def new_module(stock: type, *mixins: type) -> Any:
    """Pickled models name this function and the mixins, so these must keep their places."""
    return object.__new__(swapped_class(stock, *mixins))


def _parts(module: Any) -> tuple[type, ...]:
    return vars(type(module)).get('_made_from', (type(module),))
