"""The base of the mixins that call a stage in place of a host's methods."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch.jit import is_tracing

from ..errors import ASAPError, InputError, Unsupported
from ..layers.code import is_ours, read_code
from ..layers.packing import has_hooks
from .swap import stock_class

Result = TypeVar('Result')

_MOST_ENTRIES = 16  # in the cache, for one owner
_entries: WeakKeyDictionary[Any, tuple[tuple[Any, Any], ...]] = WeakKeyDictionary()
_OWN_CODE = 'which our code would skip. For speed there, call mmdet_asap.ops in your own code.'


class StageMixin:
    """A row of a host's table. It goes in front of the class that it `replaces`."""

    host: ClassVar[str]  # for messages
    stage: ClassVar[str]  # its job, for the log
    replaces: ClassVar[type]
    method: ClassVar[str] = 'forward'  # the stock method that it overrides
    # The other stock methods that then never run. The module-level functions that these call are
    # found by `read_code`.
    bypasses: ClassVar[tuple[str, ...]] = ()

    def stage_settings(self: Any, cfg: Any) -> Any:
        """Reads the stage's settings from the module, which may still be a stock one.

        `cfg` is what they depend on beside the module, such as a call's test config. Raises
        Unsupported, or the InputError of an op that lacks a value which stock may take.
        """
        raise NotImplementedError

    @classmethod
    def check_module(cls, module: Any, cfg: Any = None) -> Any:
        """Returns the module's settings, or raises Unsupported if it must run stock code."""
        wraps_ours = (cls.method,) if isinstance(module, cls) else ()
        check_stock_methods(module, cls.replaces, (cls.method, *cls.bypasses), wraps_ours)
        try:
            return cls.stage_settings(module, cfg)
        except InputError as error:
            raise Unsupported(str(error)) from None

    def settings_or_warning(self, cfg: Any) -> Any:
        """Returns the settings for this call, or None if the stock code must run it."""
        try:
            if is_tracing():
                raise Unsupported('A trace would fix the numbers of boxes.')
            return self.check_module(self, cfg)
        except Unsupported as error:
            self.fall_back(cfg, error)
            return None

    def needs_ours(self, cfg: Any) -> bool:
        """Tells whether the settings hold something that the stock code cannot run."""
        return False

    def fall_back(self, cfg: Any, error: ASAPError) -> None:
        if self.needs_ours(cfg):
            raise InputError(str(error)) from None
        warn_of_stock(error, self.host)


def check_stock_methods(
    part: Any, stock: type, names: Iterable[str], wrapped: Iterable[str] = ()
) -> None:
    """Raises Unsupported unless these methods, and all that they call, are `stock`'s own.

    Those that are `wrapped` may be replaced on the instance.
    """
    kind, own, names = stock_class(part), vars(part), frozenset(names)
    for name in sorted(names) if kind is not stock or not own.keys().isdisjoint(names) else ():
        if name in own and name not in wrapped and not is_ours(own[name]):
            raise Unsupported(f'its {name} was replaced on the instance, {_OWN_CODE}')
        if kind is not stock and getattr(kind, name, None) is not getattr(stock, name, None):
            owner = next((base for base in kind.__mro__ if name in vars(base)), kind)
            raise Unsupported(f'{owner.__name__} overrides {name}, {_OWN_CODE}')
    if patched := read_code(stock, names, stock.__module__.partition('.')[0]).foreign:
        raise Unsupported(f'{patched} was patched, {_OWN_CODE}')


def check_skipped_module(module: Any, stock: type, names: Iterable[str] = ('forward',)) -> None:
    """As `check_stock_methods`, for a submodule that our code never calls."""
    check_stock_methods(module, stock, names)
    if has_hooks(module):
        name = stock_class(module).__name__
        raise Unsupported(f'its {name} has hooks, which our code would not call. Remove them.')


def has_stock_methods(part: Any, stock: type, names: Iterable[str]) -> bool:
    try:
        check_stock_methods(part, stock, names)
    except Unsupported:
        return False
    return True


def warn_of_stock(error: ASAPError, host: str) -> None:
    warnings.warn(f"mmdet_asap runs {host}'s slower code for this call. {error}", stacklevel=1)


def cached(owner: Any, values: Any, make: Callable[[], Result]) -> Result:
    """Returns what `make()` gave for equal `values`. The result must not refer to `owner`.

    Users change settings on a live model, so callers read the values again at every call. The
    cache goes with `owner` but lies outside it, so that copies and pickles hold none of it.
    """
    entries = _entries.get(owner, ())
    for known, result in entries:
        if known == values:
            return result
    result = make()
    if not is_recorded():  # an exporter's tensors are no real ones
        _entries[owner] = ((_snapshot(values), result), *entries[: _MOST_ENTRIES - 1])
    return result


def is_recorded() -> bool:
    """Tells whether a tracer, compiler or exporter is at work."""
    is_compiling = getattr(torch.compiler, 'is_compiling', None)  # since torch 2.3
    return bool(is_compiling and is_compiling()) or is_tracing()


def _snapshot(values: Any) -> Any:
    """Copies containers alone: other objects compare by identity."""
    if isinstance(values, dict):
        return {key: _snapshot(value) for key, value in dict.items(values)}
    if isinstance(values, list):
        return [_snapshot(value) for value in values]
    return tuple(map(_snapshot, values)) if isinstance(values, tuple) else values
