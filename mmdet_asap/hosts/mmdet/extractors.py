"""RoI pooling, for a whole SingleRoIExtractor or for the RoIAlign layers of another extractor."""

from collections.abc import Sequence
from typing import Any

import torch
from mmcv.ops import RoIAlign
from mmdet.models import SingleRoIExtractor
from torch import Tensor

from ...errors import InputError
from ...ops.arguments import check_positive
from ...ops.runtime.dispatch import can_read
from ...stages import PoolingSettings, can_pool, pool
from ..network.fusion import is_watched
from ..network.pages import idle_empty
from ..swap import stock_class
from .mixin import StageMixin, warn_of_stock


class _PoolingMixin(StageMixin):
    def _pooled(self, maps: Sequence[Tensor], rois: Tensor, scale_factor: Any) -> Tensor | None:
        """None if mmcv's op must run."""
        settings = self.settings_or_warning(None) if can_pool(maps) else None
        if settings is None:
            return None
        try:
            return pool(maps, rois, settings, scale_factor, _room(maps[0], rois, settings))
        except InputError as error:
            warn_of_stock(error)
            return None


class ExtractorMixin(_PoolingMixin):
    replaces = SingleRoIExtractor
    bypasses = ('map_roi_levels', 'roi_rescale')

    def stage_settings(self: Any, cfg: Any) -> PoolingSettings:
        strides, options = zip(*map(_read_layer, self.roi_layers), strict=True)
        if len(set(options)) > 1:
            raise InputError('its levels pool in different ways')
        if any(map(is_watched, self.roi_layers)):
            raise InputError('its RoI layers have hooks')
        size, sampling_ratio, aligned = options[0]
        finest_scale = check_positive('finest_scale', self.finest_scale)
        return PoolingSettings(strides, size, sampling_ratio, aligned, finest_scale)

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        # MMDetection ignores the factor where there is one level.
        pooled = self._pooled(feats, rois, roi_scale_factor if len(feats) > 1 else None)
        if pooled is None:
            return super().forward(feats, rois, roi_scale_factor)  # type: ignore[misc]
        return pooled


class RoIAlignMixin(_PoolingMixin):
    replaces = RoIAlign
    bypasses = ()

    def stage_settings(self: Any, cfg: Any) -> PoolingSettings:
        stride, options = _read_layer(self)
        return PoolingSettings((stride,), *options)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        pooled = self._pooled([input], rois, None)
        return super().forward(input, rois) if pooled is None else pooled  # type: ignore[misc]


def _room(finest: Tensor, rois: Tensor, settings: PoolingSettings) -> Tensor | None:
    """Memory that a prepared network has left idle. It needs no page faults."""
    if not can_read(rois) or finest.dtype == torch.float16:
        return None
    return idle_empty((len(rois), finest.shape[1], *settings.output_size), finest.dtype)


def _read_layer(layer: Any) -> tuple[float, tuple[tuple[int, int], int, bool]]:
    """Its stride, and the settings that all levels must share."""
    if stock_class(layer).forward is not RoIAlign.forward:  # type: ignore[attr-defined]
        raise InputError(f'it pools with {stock_class(layer).__name__}')
    if layer.pool_mode != 'avg':
        raise InputError(f'its pool_mode is {layer.pool_mode!r}')
    height, width = layer.output_size
    stride = 1 / check_positive('spatial_scale', layer.spatial_scale)
    return stride, ((height, width), layer.sampling_ratio, layer.aligned)
