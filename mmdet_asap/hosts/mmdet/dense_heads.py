"""The detections of dense heads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from mmdet.models.dense_heads import GFLHead, TOODHead, YOLOXHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.dense_heads.gfl_head import Integral
from mmengine.structures import InstanceData
from torch import Tensor

from ...ops.arguments import as_limit, check_threshold
from ...ops.by_class import read_threshold
from ...stages import (
    CellCoder,
    CornerCoder,
    DenseSettings,
    Detections,
    DistributionCoder,
    dense_detections,
)
from ..stage import check_skipped_module, check_stock_methods
from ..swap import mixin
from .settings import (
    Metas,
    MMDetMixin,
    as_instances,
    coder_of,
    described,
    final_nms,
    levels_of,
    options_of,
    scales_of,
)

Maps = Sequence[Tensor]


@mixin('mmdet.dense')
class DenseHeadMixin(MMDetMixin):
    stage = 'detections'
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
        outputs = [described(maps, metas) for maps in (cls_scores, bbox_preds, score_factors)]
        settings = settings if with_nms else replace(settings, nms=None)
        sizes, scales = self.image_sizes(metas), scales_of(metas, rescale)
        return as_instances(self.padded(outputs, sizes, settings, scales))

    def padded(
        self, outputs: Sequence[Any], sizes: Any, settings: DenseSettings, scales: Any = None
    ) -> Detections:
        """Turns what `forward` returns into padded detections. The exporter calls this too."""
        logits, codes, *rest = outputs
        factors = rest[0] if rest and self.reads_score_factors else None
        return dense_detections(logits, codes, sizes, settings, scales, factors)

    def image_sizes(self, metas: Metas) -> list[Any]:
        return [meta['img_shape'] for meta in metas]


@mixin('mmdet.gfl')
class GFLMixin(DenseHeadMixin):
    replaces = GFLHead
    reads_score_factors = False

    def stage_settings(self: Any, cfg: Any) -> DenseSettings:
        check_skipped_module(self.integral, Integral)
        check_stock_methods(self, GFLHead, ['anchor_center'])
        coder = DistributionCoder(self.integral.project, coder_of(self.bbox_coder))
        return _settings(self, cfg, coder=coder)


@mixin('mmdet.tood')
class TOODMixin(DenseHeadMixin):
    replaces = TOODHead
    reads_score_factors = False

    def stage_settings(self: Any, cfg: Any) -> DenseSettings:
        return _settings(self, cfg, coder=CornerCoder(), activation='none')


@mixin('mmdet.yolox')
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
