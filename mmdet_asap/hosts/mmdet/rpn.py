"""RPNHead's proposals."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.dense_heads import RPNHead
from mmdet.structures.bbox import HorizontalBoxes
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor
from torch.jit import is_tracing

from ...errors import InputError
from ...ops.arguments import as_limit, check_threshold
from ...stages import ProposalSettings, per_image, propose
from .coders import coder_of
from .methods import greedy_config, needs_our_stage
from .mixin import StageMixin, check_stock_methods, in_legacy_export, options_of, warn_of_stock
from .priors import anchor_levels
from .results import Metas, described, instances, scales_of


class RPNMixin(StageMixin):
    replaces = RPNHead
    bypasses = '_predict_by_feat_single', '_bbox_post_process'
    test_cfg: Any
    bbox_coder: Any

    def stage_settings(self: Any, cfg: Any) -> ProposalSettings:
        options = {} if cfg is None else options_of(cfg)
        nms_cfg = options.get('nms')
        if not isinstance(nms_cfg, dict):
            raise InputError("The proposal config has no `nms`: add nms=dict(type='ASAPNMS').")
        levels, iou_threshold = anchor_levels(self.prior_generator, nms_cfg)
        candidates = as_limit('nms_pre', options.get('nms_pre'))
        limit = as_limit('max_per_img', options.get('max_per_img'))
        return ProposalSettings(
            levels,
            coder_of(self.bbox_coder, box_objects=True),
            candidates=candidates if candidates > 0 else None,
            limit=limit if limit >= 0 else None,
            iou_threshold=iou_threshold,
            min_size=check_threshold('min_bbox_size', options.get('min_bbox_size', -1)),
            softmax=not self.use_sigmoid_cls,
        )

    def settings_or_warning(self, cfg: Any) -> Any:
        if is_tracing() and needs_our_stage(cfg.get('nms')):  # the fused op can be traced
            check_stock_methods(self, self.replaces, self.bypasses)
            return self.stage_settings(cfg)
        return super().settings_or_warning(cfg)

    def fall_back(self, cfg: Any, error: InputError) -> None:
        if cfg is None or needs_our_stage(cfg.get('nms')):
            raise error
        super().fall_back(cfg, error)

    def predict_by_feat(
        self,
        cls_scores: Sequence[Tensor],
        bbox_preds: Sequence[Tensor],
        score_factors: Sequence[Tensor] | None = None,
        batch_img_metas: Metas = (),
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        """Each image's proposals. As in RPNHead, `score_factors` and `with_nms` have no effect."""
        cfg, metas = self.test_cfg if cfg is None else cfg, batch_img_metas
        if in_legacy_export():
            cfg, settings = _for_stock(cfg), None
        else:
            settings = self.settings_or_warning(cfg)
        if settings is None:
            arguments = cls_scores, bbox_preds, score_factors, metas, cfg, rescale, with_nms
            return super().predict_by_feat(*arguments)  # type: ignore[misc]
        maps = described(cls_scores, metas), described(bbox_preds, metas)
        sizes = [meta['img_shape'] for meta in metas]
        found = propose(*maps, sizes, settings, scales_of(metas, rescale))
        as_objects = getattr(self.bbox_coder, 'use_box_type', False)
        rows = found.boxes, found.scores, torch.zeros_like(found.anchor_ids)
        return [
            instances(
                bboxes=HorizontalBoxes(boxes, clone=False) if as_objects else boxes,
                scores=scores,
                labels=labels,
            )
            for boxes, scores, labels in per_image(found.counts, *rows)
        ]


def _for_stock(cfg: Any) -> Any:
    if not needs_our_stage(cfg.get('nms')):
        return cfg
    warn_of_stock(InputError("This exporter gets greedy NMS in place of the config's method."))
    return ConfigDict(cfg, nms=greedy_config(cfg['nms']))
