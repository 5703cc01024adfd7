"""RTMDet-Ins and CondInst: dense heads that predict a small network for each detection's mask."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import mmdet
import torch
from mmdet.models.dense_heads import CondInstBboxHead, CondInstMaskHead, RTMDetInsHead
from mmdet.models.utils import aligned_bilinear
from mmengine.structures import InstanceData
from mmengine.utils import digit_version
from torch import Tensor

from ...layers.tensors import autocast
from ...ops.arguments import check_threshold
from ...stages import (
    DenseSettings,
    Detections,
    DynamicSettings,
    WholeMaskSettings,
    dense_detections,
    dynamic_maps,
    per_image,
    with_kernels,
)
from ..swap import mixin
from .dense_heads import DenseHeadMixin, Maps
from .settings import (
    Metas,
    MMDetMixin,
    described,
    finished_masks,
    instances,
    levels_of,
    options_of,
    required,
    scales_of,
)

# A slip in RTMDet-Ins, which can cost its masks a row or a column. OneDL's fork mended it.
_SWAPS_SCALES = digit_version(mmdet.__version__)[:2] < (3, 4)


@dataclass(frozen=True)
class DynamicMaskSettings:
    networks: DynamicSettings
    masks: WholeMaskSettings


@dataclass(frozen=True, kw_only=True)
class RTMDetInsSettings(DenseSettings):
    networks: DynamicSettings
    masks: WholeMaskSettings


def _detect(outputs: Sequence[Any], sizes: Any, settings: DenseSettings, scales: Any) -> Any:
    logits, codes, factors, kernel_maps = outputs
    found = dense_detections(logits, codes, sizes, replace(settings, indexed=True), scales, factors)
    classes = settings.channels - (settings.activation == 'softmax')
    return with_kernels(found, kernel_maps, settings.levels, classes)


def _dense_settings(head: Any, cfg: Any) -> DenseSettings:
    activation: Any = 'sigmoid' if head.use_sigmoid_cls else 'softmax'  # whatever the loss is
    return replace(DenseHeadMixin.stage_settings(head, cfg), activation=activation)


@mixin('mmdet.rtmdet_ins')
class RTMDetInsMixin(MMDetMixin):
    replaces, stage = RTMDetInsHead, 'detections and masks'
    bypasses = (
        '_predict_by_feat_single',
        '_bbox_mask_post_process',
        '_mask_predict_by_feat_single',
        'parse_dynamic_params',
    )
    test_cfg: Any

    def stage_settings(self: Any, cfg: Any) -> RTMDetInsSettings:
        dense = _dense_settings(self, cfg)
        p = check_threshold('mask_thr_binary', options_of(cfg).get('mask_thr_binary', 0.5))
        logit = math.log(p / (1 - p)) if 0 < p < 1 else math.copysign(math.inf, p - 0.5)
        stride = self.prior_generator.strides[0][0]
        return RTMDetInsSettings(
            **vars(dense),
            networks=DynamicSettings(dense.levels[0], tuple(self.bias_nums), reach=8),
            masks=WholeMaskSettings(logit, stride, crops=False, swaps_scales=_SWAPS_SCALES),
        )

    def predict_by_feat(
        self,
        cls_scores: Maps,
        bbox_preds: Maps,
        kernel_preds: Maps,
        mask_feat: Tensor,
        score_factors: Maps | None = None,
        batch_img_metas: Metas = (),
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        cfg, metas = self.test_cfg if cfg is None else cfg, batch_img_metas
        settings = self.settings_or_warning(cfg) if with_nms else None
        outputs: Any = cls_scores, bbox_preds, kernel_preds, mask_feat, score_factors
        if settings is None:
            return super().predict_by_feat(*outputs, metas, cfg, rescale, with_nms)  # type: ignore[misc]
        outputs = [described(maps, metas) for maps in (*outputs[:3], [mask_feat], score_factors)]
        outputs[3] = outputs[3][0]
        sizes = [meta['img_shape'] for meta in metas]
        with autocast(mask_feat.device, None):
            found, *rest = self._predicted(outputs, sizes, settings, scales_of(metas, rescale))
        results = []
        for meta, own in zip(metas, per_image(found.counts, *found[:3], *rest), strict=True):
            *fields, maps = own
            names = 'bboxes', 'scores', 'labels', 'kernels', 'priors'
            if len(maps):
                masks = finished_masks(maps, meta, rescale, settings.masks).masks
            else:
                size = meta['ori_shape' if rescale else 'img_shape'][:2]
                masks = maps.new_zeros((0, *size), dtype=torch.bool)
            results.append(instances(**dict(zip(names, fields, strict=True)), masks=masks))
        return results

    def padded(
        self, outputs: Sequence[Any], sizes: Any, settings: RTMDetInsSettings, scales: Any = None
    ) -> tuple[Detections, Tensor]:
        """Turns what `forward` returns into padded detections, and their (B, K, h, w) logits."""
        found, _, _, maps = self._predicted((*outputs, None), sizes, settings, scales)
        return found, maps

    def _predicted(
        self, outputs: Sequence[Any], sizes: Any, settings: RTMDetInsSettings, scales: Any
    ) -> tuple[Detections, Tensor, Tensor, Tensor]:
        """As `padded`, with the kernels and priors that stock leaves in its results."""
        logits, codes, kernel_maps, features, factors = outputs
        maps = logits, codes, factors, kernel_maps
        found, kernels, priors = _detect(maps, sizes, settings, scales)
        return found, kernels, priors, dynamic_maps(features, kernels, priors, settings.networks)


@mixin('mmdet.condinst_boxes')
class CondInstBoxMixin(MMDetMixin):
    replaces, stage = CondInstBboxHead, 'detections'
    bypasses = DenseHeadMixin.bypasses
    test_cfg: Any
    stage_settings = _dense_settings

    def predict_by_feat(
        self,
        cls_scores: Maps,
        bbox_preds: Maps,
        score_factors: Maps | None = None,
        param_preds: Maps | None = None,
        batch_img_metas: Metas = (),
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        cfg, metas = self.test_cfg if cfg is None else cfg, batch_img_metas
        settings = self.settings_or_warning(cfg) if with_nms else None
        outputs: Any = cls_scores, bbox_preds, score_factors, param_preds
        if settings is None:
            return super().predict_by_feat(*outputs, metas, cfg, rescale, with_nms)  # type: ignore[misc]
        outputs, sizes = (
            [described(maps, metas) for maps in outputs],
            [m['img_shape'] for m in metas],
        )
        found, kernels, priors = self.padded(outputs, sizes, settings, scales_of(metas, rescale))
        names = 'bboxes', 'scores', 'labels', 'param_preds', 'points', 'strides'
        images = per_image(found.counts, *found[:3], kernels, priors[..., :2], priors[..., 2])
        return [instances(**dict(zip(names, fields, strict=True))) for fields in images]

    def padded(
        self, outputs: Sequence[Any], sizes: Any, settings: DenseSettings, scales: Any = None
    ) -> tuple[Detections, Tensor, Tensor]:
        """Turns what `forward` returns into padded detections, their kernels and their priors."""
        return _detect(outputs, sizes, settings, scales)


@mixin('mmdet.condinst_masks')
class CondInstMaskMixin(MMDetMixin):
    replaces, stage, method = CondInstMaskHead, 'masks', '_predict_by_feat_single'
    bypasses = 'forward_single', 'parse_dynamic_params', 'dynamic_conv_forward'
    test_cfg: Any

    def stage_settings(self: Any, cfg: Any) -> DynamicMaskSettings:
        level, threshold = levels_of(self.prior_generator)[0], required(cfg, 'mask_thr')
        return DynamicMaskSettings(
            DynamicSettings(level, tuple(self.bias_nums), self.size_of_interest),
            WholeMaskSettings(threshold, self.mask_out_stride, aligned=True),
        )

    def padded(self: Any, outputs: Sequence[Tensor], settings: DynamicMaskSettings) -> Tensor:
        """(B, K, h, w) logits, from the mask features and the box head's kernels and priors.

        It is their sigmoids that are resized.
        """
        features, kernels, priors = outputs
        maps = dynamic_maps(features, kernels, priors, settings.networks)
        return aligned_bilinear(maps, int(self.mask_feat_stride / self.mask_out_stride))

    def forward_single(self: Any, mask_feat: Tensor, positive_info: InstanceData) -> tuple[Tensor]:
        predicts = not (self.training or torch.is_grad_enabled()) and len(positive_info)
        settings = self.settings_or_warning(self.test_cfg) if predicts else None
        if settings is None:
            return super().forward_single(mask_feat, positive_info)  # type: ignore[misc]
        priors = torch.column_stack([positive_info.points, positive_info.strides]).float()
        outputs = mask_feat, positive_info.param_preds, priors
        with autocast(mask_feat.device, None):
            return (self.padded([own[None] for own in outputs], settings)[0],)

    def _predict_by_feat_single(
        self, mask_preds: Tensor, bboxes: Tensor, img_meta: Any, rescale: bool, cfg: Any = None
    ) -> Any:
        settings = self.settings_or_warning(self.test_cfg if cfg is None else cfg)
        if settings is None:
            return super()._predict_by_feat_single(mask_preds, bboxes, img_meta, rescale, cfg)  # type: ignore[misc]
        masks = finished_masks(mask_preds.sigmoid(), img_meta, rescale, settings.masks).masks
        if rescale:  # this is where MMDetection rescales the boxes
            bboxes /= bboxes.new_tensor(img_meta['scale_factor']).repeat(2)
        return masks
