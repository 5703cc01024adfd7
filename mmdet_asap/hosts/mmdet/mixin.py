"""What the mixins that stand in for MMDetection's methods share."""

import warnings
from collections.abc import Iterable
from typing import Any, ClassVar

from torch.jit import is_tracing

from ...errors import InputError
from ...stages import read_rule
from ..swap import stock_class


class StageMixin:
    """Goes in front of a stock class, and calls a stage in place of that class's methods."""

    replaces: ClassVar[type]
    bypasses: ClassVar[tuple[str, ...]]  # the stock methods that then never run

    def stage_settings(self: Any, cfg: Any) -> Any:
        """Raises InputError with the reason if there are none. `self` may be a stock module."""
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
        warn_of_stock(error)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for cache in ('_plans', '_tables'):  # which release 0.1 pickled
            state.pop(cache, None)
        super().__setstate__(state)  # type: ignore[misc]


def check_stock_methods(part: Any, stock: type, names: Iterable[str]) -> None:
    """Raises InputError unless these methods of `part` are those that MMDetection gave `stock`."""
    kind, own = stock_class(part), vars(part)
    for name in names:
        if name in own:
            raise InputError(f'its {name} was replaced on the instance')
        method = getattr(kind, name, None)
        if method is not getattr(stock, name, None):
            owner = next((base for base in kind.__mro__ if name in vars(base)), kind)
            raise InputError(f'{owner.__name__} overrides {name}')
        home = getattr(method, '__globals__', {}).get('__name__', '')
        if method and not home.startswith(('mmdet.', 'mmcv.')):
            raise InputError(f'{stock.__name__}.{name} was patched')


def options_of(cfg: Any) -> dict[str, Any]:
    """A test config as a plain dict, whose look-ups are several times faster than ConfigDict's."""
    if isinstance(cfg, dict):
        return dict(dict.items(cfg))
    if not hasattr(cfg, 'keys'):
        raise InputError(f'its test_cfg is a {type(cfg).__name__}')
    return dict(cfg)


def final_nms(options: dict[str, Any]) -> dict[str, Any]:
    """The `nms` and `class_agnostic` of a stage's settings."""
    if 'nms' not in options:
        raise InputError('its test_cfg has no nms')
    nms_cfg = options['nms']
    rule = read_rule(nms_cfg)
    return dict(
        nms=rule, class_agnostic=nms_cfg is not None and bool(nms_cfg.get('class_agnostic'))
    )


def warn_of_stock(error: InputError) -> None:
    warnings.warn(f"mmdet_asap runs MMDetection's slower code for this call. {error}", stacklevel=1)
