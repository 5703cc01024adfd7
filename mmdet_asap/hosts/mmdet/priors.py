"""A prior generator as the stages' levels."""

from typing import Any

from mmdet.models.task_modules import AnchorGenerator, MlvlPointGenerator

from ...errors import InputError
from ...stages import Level, ProposalNMS, anchor_level, point_level
from ..cache import cached
from .methods import build_method
from .mixin import check_stock_methods


def levels_of(generator: Any) -> tuple[Level, ...]:
    if isinstance(generator, AnchorGenerator):
        return anchor_levels(generator, None)[0]
    _check_grid(generator, MlvlPointGenerator)
    strides, offset = generator.strides, generator.offset
    return cached(
        generator, (strides, offset), lambda: tuple(point_level(each, offset) for each in strides)
    )


def anchor_levels(generator: Any, nms_cfg: Any) -> tuple[tuple[Level, ...], float]:
    """The levels under a proposal config's `nms`, and its IoU threshold."""
    _check_grid(generator, AnchorGenerator)

    def make() -> tuple[tuple[Level, ...], float]:
        method = ProposalNMS() if nms_cfg is None else build_method(nms_cfg)
        if len(generator.base_anchors) != len(generator.strides):
            raise InputError('its anchor generator has not one stride for each level')
        pairs = zip(generator.base_anchors, generator.strides, strict=True)
        return tuple(anchor_level(*pair, method=method) for pair in pairs), method.iou_threshold

    templates = [corners.tolist() for corners in generator.base_anchors]
    options = None if nms_cfg is None else dict(dict.items(nms_cfg))
    return cached(generator, (options, generator.strides, templates), make)


def _check_grid(generator: Any, stock: type) -> None:
    try:
        check_stock_methods(generator, stock, ('grid_priors', 'single_level_grid_priors'))
    except InputError:
        raise InputError(f'{type(generator).__name__} places priors its own way') from None
