"""Which RoI extractors and mask heads can be accelerated, and why not the others."""

from collections.abc import Iterator
from typing import Any

from mmdet.models import BaseRoIExtractor, FCNMaskHead, SingleRoIExtractor
from torch import nn

from ...errors import InputError
from ...ops.runtime import build
from ..swap import stock_class, swap
from .extractors import ExtractorMixin, RoIAlignMixin
from .heads import Outcome, with_test_cfg
from .mask_head import MaskHeadMixin
from .mixin import StageMixin, check_stock_methods
from .mmcv_ops import guard_mmcv_ops

ROI_PARTS = BaseRoIExtractor, FCNMaskHead


def accelerate_roi_parts(model: nn.Module) -> list[Outcome]:
    """Changes the modules' classes."""
    guard_mmcv_ops(model)  # first, so that it lies on the way to mmcv's op and not to ours
    outcomes = []
    for path, module, cfg in with_test_cfg(model):
        if isinstance(module, ROI_PARTS):
            outcomes.append(Outcome(path, stock_class(module).__name__, *_accelerate(module, cfg)))
    return outcomes


def _accelerate(module: Any, cfg: Any) -> tuple[Any, str]:
    """The extent and reason of an `Outcome`."""
    reason = ''
    for extent, parts, mixin, method in _ways(module):
        try:
            for part in parts:
                if not isinstance(part, mixin):
                    mixin.stage_settings(part, cfg)
                    check_stock_methods(part, mixin.replaces, (method, *mixin.bypasses))
        except InputError as error:
            reason = error.cause
            continue
        build.load()  # a failure should come now, and not at the first validation
        for part in parts:
            swap(part, mixin)
        return extent, reason
    return 'stock', reason


def _ways(module: Any) -> Iterator[tuple[str, list[nn.Module], type[StageMixin], str]]:
    """Best first: the extent, the modules to change, their mixin and the method it replaces."""
    if isinstance(module, FCNMaskHead):
        yield 'whole', [module], MaskHeadMixin, '_predict_by_feat_single'
        return
    if isinstance(module, SingleRoIExtractor):
        yield 'whole', [module], ExtractorMixin, 'forward'
    yield 'layers', list(module.roi_layers), RoIAlignMixin, 'forward'
