"""What the mixins that stand in for a host's methods share."""

import warnings
from collections.abc import Iterable
from typing import Any, ClassVar

from torch.jit import is_tracing

from ..errors import InputError
from .swap import stock_class

_HOMES = 'mmdet.', 'mmcv.', 'detectron2.', 'torchvision.'


class StageMixin:
    """Goes in front of a stock class, and calls a stage in place of that class's methods."""

    host: ClassVar[str]
    replaces: ClassVar[type]
    bypasses: ClassVar[tuple[str, ...]]  # the stock methods that then never run

    def stage_settings(self: Any, cfg: Any) -> Any:
        """Raises InputError with the reason if there are none. `self` may be a stock module.

        `cfg` is what the settings depend on beside the module, such as a call's test config.
        """
        raise NotImplementedError

    def settings_or_warning(self, cfg: Any) -> Any:
        """The settings for this call, or None if the stock code must run it."""
        try:
            if is_tracing():
                raise InputError('A trace would fix the numbers of boxes.')
            check_stock_methods(self, self.replaces, self.bypasses)
            return self.stage_settings(cfg)
        except InputError as error:
            self.fall_back(cfg, error)
            return None

    def fall_back(self, cfg: Any, error: InputError) -> None:
        warn_of_stock(error, self.host)


def check_stock_methods(part: Any, stock: type, names: Iterable[str]) -> None:
    """Raises InputError unless these methods of `part` are those that its host gave `stock`."""
    kind, own = stock_class(part), vars(part)
    for name in names:
        if name in own:
            raise InputError(f'its {name} was replaced on the instance')
        method = getattr(kind, name, None)
        if method is not getattr(stock, name, None):
            owner = next((base for base in kind.__mro__ if name in vars(base)), kind)
            raise InputError(f'{owner.__name__} overrides {name}')
        home = getattr(method, '__globals__', {}).get('__name__', '')
        if method and not home.startswith(_HOMES):
            raise InputError(f'{stock.__name__}.{name} was patched')


def warn_of_stock(error: InputError, host: str) -> None:
    warnings.warn(f"mmdet_asap runs {host}'s slower code for this call. {error}", stacklevel=1)
