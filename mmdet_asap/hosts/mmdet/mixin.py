"""What the mixins that stand in for MMDetection's methods share."""

from typing import Any

from torch.jit import is_tracing
from torch.onnx import is_in_onnx_export

from ...errors import InputError
from ...stages import read_rule
from .. import mixin
from ..mixin import check_stock_methods as check_stock_methods
from .extra_options import needs_our_code


class StageMixin(mixin.StageMixin):
    host = 'MMDetection'

    def fall_back(self, cfg: Any, error: InputError) -> None:
        if needs_our_code(cfg):
            raise error
        super().fall_back(cfg, error)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for cache in ('_plans', '_tables'):  # which release 0.1 pickled
            state.pop(cache, None)
        super().__setstate__(state)  # type: ignore[misc]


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


def in_legacy_export() -> bool:
    """Whether torch's tracing exporter is at work, which mmdeploy uses. It knows no op of ours."""
    return is_tracing() and is_in_onnx_export()


def warn_of_stock(error: InputError) -> None:
    mixin.warn_of_stock(error, StageMixin.host)
