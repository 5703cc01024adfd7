"""The second stage: RoI pooling, final boxes and full-size masks."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from mmcv.ops import RoIAlign
from mmdet.models import BBoxHead, FCNMaskHead, SingleRoIExtractor
from mmengine.structures import InstanceData
from torch import Tensor

from ...errors import InputError, Unsupported
from ...layers.tensors import large_map, reusing_memory
from ...ops.arguments import as_limit, check_fraction, check_positive
from ...ops.by_class import read_threshold
from ...ops.runtime.dispatch import can_read
from ...stages import (
    BoxSettings,
    Detections,
    MaskSettings,
    PoolingSettings,
    can_pool,
    final_boxes,
    final_masks,
    pool,
)
from ..rle import wants_rle
from ..stage import cached, check_skipped_module, is_recorded, warn_of_stock
from ..swap import mixin, stock_class
from .settings import (
    HOST,
    Metas,
    MMDetMixin,
    as_instances,
    coder_of,
    final_nms,
    options_of,
    scales_of,
)


class _PoolingMixin(MMDetMixin):
    stage, method = 'RoI pooling', 'forward'

    def _pooled(self, maps: Sequence[Tensor], rois: Tensor, scale_factor: Any) -> Tensor | None:
        """Returns None if mmcv's op must run."""
        settings = self.settings_or_warning(None) if can_pool(maps) else None
        if settings is None:
            return None
        try:
            return pool(maps, rois, settings, scale_factor, _room(self, maps[0], rois, settings))
        except InputError as error:
            warn_of_stock(error, HOST)
            return None


@mixin('mmdet.extractor')
class ExtractorMixin(_PoolingMixin):
    replaces = SingleRoIExtractor
    bypasses = ('map_roi_levels', 'roi_rescale')

    def stage_settings(self: Any, cfg: Any) -> PoolingSettings:
        strides, options = zip(*map(_read_layer, self.roi_layers), strict=True)
        if len(set(options)) > 1:
            raise Unsupported('its levels pool in different ways, so each is pooled on its own.')
        for layer in self.roi_layers:
            check_skipped_module(layer, RoIAlign)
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


@mixin('mmdet.roi_align')
class RoIAlignMixin(_PoolingMixin):
    replaces = RoIAlign

    @classmethod
    def check_module(cls, module: Any, cfg: Any = None) -> Any:
        _check_kind(module)
        return super().check_module(module, cfg)

    def stage_settings(self: Any, cfg: Any) -> PoolingSettings:
        stride, options = _read_layer(self)
        return PoolingSettings((stride,), *options)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        pooled = self._pooled([input], rois, None)
        return super().forward(input, rois) if pooled is None else pooled  # type: ignore[misc]


def _room(module: Any, finest: Tensor, rois: Tensor, settings: PoolingSettings) -> Tensor | None:
    """Returns memory on huge pages for a large result: the last one's, if that is dropped."""
    if is_recorded() or not can_read(rois) or finest.dtype == torch.float16:
        return None
    shape = len(rois), finest.shape[1], *settings.output_size
    with reusing_memory(cached(module, 'memory', lambda: deque(maxlen=1))):
        return large_map(shape, finest.dtype, channels_last=False)


def _check_kind(layer: Any) -> None:
    if not isinstance(layer, RoIAlign):
        raise Unsupported(f'it pools with {stock_class(layer).__name__}, and our op is RoIAlign.')


def _read_layer(layer: Any) -> tuple[float, tuple[tuple[int, int], int, bool]]:
    """Returns its stride, and the settings that all levels must share."""
    _check_kind(layer)
    if layer.pool_mode != 'avg':
        raise Unsupported(f"its pool_mode is {layer.pool_mode!r}, and our op has only 'avg'.")
    height, width = layer.output_size
    stride = 1 / check_positive('spatial_scale', layer.spatial_scale)
    return stride, ((height, width), layer.sampling_ratio, layer.aligned)


@mixin('mmdet.box_head')
class BoxHeadMixin(MMDetMixin):
    replaces, stage = BBoxHead, 'final boxes'
    bypasses = ('_predict_by_feat_single',)

    def stage_settings(self: Any, cfg: Any) -> BoxSettings:
        if self.predict_box_type != 'hbox':
            raise Unsupported(f"its predict_box_type is {self.predict_box_type!r}, not 'hbox'.")
        options = options_of(cfg)
        limit = as_limit('max_per_img', options.get('max_per_img'))
        return BoxSettings(
            **final_nms(options),
            coder=coder_of(self.bbox_coder),
            score_threshold=read_threshold('score_thr', options.get('score_thr', 0)),
            limit=limit if limit > 0 else None,
            activation=self.loss_cls.get_activation if self.custom_cls_channels else None,
        )

    def predict_by_feat(
        self,
        rois: Sequence[Tensor],
        cls_scores: Sequence[Tensor],
        bbox_preds: Sequence[Tensor | None],
        batch_img_metas: Metas,
        rcnn_test_cfg: Any = None,
        rescale: bool = False,
    ) -> list[InstanceData]:
        cfg, metas = rcnn_test_cfg, batch_img_metas
        settings = None if cfg is None else self.settings_or_warning(cfg)  # None asks for all boxes
        if settings is None:
            arguments = rois, cls_scores, bbox_preds, metas, cfg, rescale
            return super().predict_by_feat(*arguments)  # type: ignore[misc]
        outputs, sizes = (rois, cls_scores, bbox_preds), [meta['img_shape'] for meta in metas]
        return as_instances(self.padded(outputs, sizes, settings, scales_of(metas, rescale)))

    def padded(
        self,
        outputs: Sequence[Any],
        sizes: Any,
        settings: BoxSettings,
        scales: Any = None,
        counts: Tensor | None = None,
    ) -> Detections:
        """Turns RoIs, logits and deltas into padded detections. The exporter calls this too."""
        rois, logits, deltas = outputs
        return final_boxes(rois, logits, deltas, sizes, settings, scales, counts)


@mixin('mmdet.mask_head')
class MaskHeadMixin(MMDetMixin):
    replaces, stage, method = FCNMaskHead, 'masks', '_predict_by_feat_single'

    def stage_settings(self: Any, cfg: Any) -> MaskSettings:
        threshold = 0.5 if cfg is None else options_of(cfg).get('mask_thr_binary', 0.5)
        return MaskSettings(check_fraction('mask_thr_binary', threshold), self.class_agnostic)

    def _predict_by_feat_single(
        self,
        mask_preds: Tensor,
        bboxes: Tensor,
        labels: Tensor,
        img_meta: dict[str, Any],
        rcnn_test_cfg: Any,
        rescale: bool = False,
        activate_map: bool = False,
    ) -> Any:
        rle = wants_rle()
        settings = self.settings_or_warning(rcnn_test_cfg) if bboxes.is_cpu or rle else None
        if settings is not None:
            x, y = bboxes.new_tensor(img_meta['scale_factor'][:2]).tolist()
            height, width = img_meta['ori_shape'][:2]
            boxes = bboxes / bboxes.new_tensor([x, y, x, y]) if rescale else bboxes
            size = (height, width) if rescale else (round(height * y), round(width * x))
            try:
                maps = torch.as_tensor(mask_preds)
                masks = final_masks(maps, boxes, labels, size, settings, not activate_map, rle)
            except InputError as error:
                warn_of_stock(error, HOST)
            else:
                bboxes.copy_(boxes)  # this is where MMDetection rescales a mask model's boxes
                return masks
        arguments = mask_preds, bboxes, labels, img_meta, rcnn_test_cfg, rescale, activate_map
        return super()._predict_by_feat_single(*arguments)  # type: ignore[misc]
