"""The detections of the DETR family's heads."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmdet.models.dense_heads import DETRHead
from mmengine.structures import InstanceData
from torch import Tensor

from ...errors import Unsupported
from ...ops.arguments import as_limit
from ...stages import Detections, QuerySettings, query_detections
from ..swap import mixin
from .settings import MMDetMixin, as_instances, options_of, scales_of


@mixin('mmdet.queries')
class QueryHeadMixin(MMDetMixin):
    replaces, stage, method = DETRHead, 'detections', '_predict_by_feat_single'
    test_cfg: Any

    def stage_settings(self: Any, cfg: Any) -> QuerySettings:
        given = options_of(cfg).get('max_per_img')
        if given is not None and as_limit('max_per_img', given) < 0:
            raise Unsupported(f'its max_per_img is {given}: give a number of detections.')
        activation: Any = 'sigmoid' if self.loss_cls.use_sigmoid else 'softmax'
        return QuerySettings(activation, None if given is None else int(given))

    def _predict_by_feat_single(
        self, cls_score: Tensor, bbox_pred: Tensor, img_meta: Mapping, rescale: bool = True
    ) -> InstanceData:
        settings = self.settings_or_warning(self.test_cfg)
        if settings is None:
            return super()._predict_by_feat_single(cls_score, bbox_pred, img_meta, rescale)  # type: ignore[misc]
        outputs, size = ([cls_score[None]], [bbox_pred[None]]), img_meta['img_shape'][:2]
        found = self.padded(outputs, [size], settings, scales_of([img_meta], rescale))
        return as_instances(found)[0]

    def padded(
        self, outputs: Sequence[Any], sizes: Any, settings: QuerySettings, scales: Any = None
    ) -> Detections:
        """Turns what `forward` returns into padded detections. The exporter calls this too."""
        logits, boxes = outputs  # of each decoder layer
        return query_detections(logits[-1], boxes[-1], sizes, settings, scales)
