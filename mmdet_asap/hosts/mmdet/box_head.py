"""BBoxHead's final boxes."""

from collections.abc import Sequence
from typing import Any

from mmdet.models.roi_heads import BBoxHead
from mmengine.structures import InstanceData
from torch import Tensor

from ...errors import InputError
from ...ops.arguments import as_limit
from ...ops.by_class import read_threshold
from ...stages import BoxSettings, final_boxes
from .coders import coder_of
from .mixin import StageMixin, final_nms, options_of
from .results import Metas, as_instances, scales_of


class BoxHeadMixin(StageMixin):
    replaces = BBoxHead
    bypasses = ('_predict_by_feat_single',)

    def stage_settings(self: Any, cfg: Any) -> BoxSettings:
        if self.predict_box_type != 'hbox':
            raise InputError(f'its predict_box_type is {self.predict_box_type!r}')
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
        inputs = rois, cls_scores, bbox_preds
        sizes = [meta['img_shape'] for meta in metas]
        return as_instances(final_boxes(*inputs, sizes, settings, scales_of(metas, rescale)))
