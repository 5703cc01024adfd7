"""The detections of dense heads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from mmdet.models.dense_heads import GFLHead, TOODHead, YOLOXHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.dense_heads.gfl_head import Integral
from mmengine.structures import InstanceData
from torch import Tensor

from ...errors import InputError
from ...ops.arguments import as_limit, check_threshold
from ...ops.by_class import read_threshold
from ...stages import CellCoder, CornerCoder, DenseSettings, DistributionCoder, dense_detections
from .coders import coder_of
from .mixin import StageMixin, check_stock_methods, final_nms, options_of
from .priors import levels_of
from .results import Metas, as_instances, described, scales_of

Maps = Sequence[Tensor]


class DenseHeadMixin(StageMixin):
    replaces: ClassVar[type] = BaseDenseHead
    bypasses: ClassVar[tuple[str, ...]] = '_predict_by_feat_single', '_bbox_post_process'
    reads_score_factors = True
    test_cfg: Any

    def stage_settings(self: Any, cfg: Any) -> DenseSettings:
        loss = getattr(self, 'loss_cls', None)  # SSDHead has none
        activation = 'sigmoid' if self.use_sigmoid_cls else 'softmax'
        if getattr(loss, 'custom_cls_channels', False):
            activation = self.loss_cls.get_activation
        return _settings(self, cfg, coder=coder_of(self.bbox_coder), activation=activation)

    def predict_by_feat(
        self,
        cls_scores: Maps,
        bbox_preds: Maps,
        score_factors: Maps | None = None,
        batch_img_metas: Metas = (),
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        cfg, metas = self.test_cfg if cfg is None else cfg, batch_img_metas
        settings = self.settings_or_warning(cfg if with_nms else {**options_of(cfg), 'nms': None})
        if settings is None:
            arguments = cls_scores, bbox_preds, score_factors, metas, cfg, rescale, with_nms
            return super().predict_by_feat(*arguments)  # type: ignore[misc]
        found = dense_detections(
            described(cls_scores, metas),
            described(bbox_preds, metas),
            self.image_sizes(metas),
            settings if with_nms else replace(settings, nms=None),
            scales_of(metas, rescale),
            described(score_factors, metas) if self.reads_score_factors else None,
        )
        return as_instances(found)

    def image_sizes(self, metas: Metas) -> list[Any]:
        return [meta['img_shape'] for meta in metas]


class GFLMixin(DenseHeadMixin):
    replaces = GFLHead
    reads_score_factors = False

    def stage_settings(self: Any, cfg: Any) -> DenseSettings:
        if type(self.integral) is not Integral:
            raise InputError(f'its integral is a {type(self.integral).__name__}')
        check_stock_methods(self, GFLHead, ['anchor_center'])
        coder = DistributionCoder(self.integral.project, coder_of(self.bbox_coder))
        return _settings(self, cfg, coder=coder)


class TOODMixin(DenseHeadMixin):
    replaces = TOODHead
    reads_score_factors = False

    def stage_settings(self: Any, cfg: Any) -> DenseSettings:
        return _settings(self, cfg, coder=CornerCoder(), activation='none')


class YOLOXMixin(DenseHeadMixin):
    """As in stock, `nms_pre`, `max_per_img` and `min_bbox_size` are not read."""

    replaces = YOLOXHead
    bypasses = ('_bbox_post_process',)

    def stage_settings(self: Any, cfg: Any) -> DenseSettings:
        check_stock_methods(self, YOLOXHead, ['_bbox_decode'])
        read = {key: value for key, value in options_of(cfg).items() if key in ('nms', 'score_thr')}
        return _settings(self, read, coder=CellCoder(), top_k_per='prior')

    def predict_by_feat(  # type: ignore[override]
        self, cls_scores: Maps, bbox_preds: Maps, objectnesses: Maps, *rest: Any, **options: Any
    ) -> list[InstanceData]:
        return super().predict_by_feat(cls_scores, bbox_preds, objectnesses, *rest, **options)

    def image_sizes(self, metas: Metas) -> list[Any]:
        return [None] * len(metas)  # it does not clip, so its images need none


def _settings(head: Any, cfg: Any, **particulars: Any) -> DenseSettings:
    options = options_of(cfg)
    candidates = as_limit('nms_pre', options.get('nms_pre'))
    limit = as_limit('max_per_img', options.get('max_per_img'))
    return DenseSettings(
        levels_of(head.prior_generator),
        head.cls_out_channels,
        **final_nms(options),
        score_threshold=read_threshold('score_thr', options.get('score_thr', 0)),
        candidates=candidates if candidates >= 0 else None,
        limit=limit if limit >= 0 else None,
        min_size=check_threshold('min_bbox_size', options.get('min_bbox_size', -1)),
        **particulars,
    )
