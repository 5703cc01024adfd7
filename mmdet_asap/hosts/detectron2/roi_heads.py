"""The second stage's RoI pooling and final boxes.

The boxes are replaced in the RoI heads, and not in their predictor: its `inference` also tells
which proposal each box came from, which the heads drop but users read.
"""

from collections.abc import Sequence
from typing import Any

from detectron2.layers import ROIAlign
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads import FastRCNNOutputLayers, Res5ROIHeads, StandardROIHeads
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from ...errors import Unsupported
from ...ops.arguments import as_limit, check_positive
from ...ops.by_class import read_threshold
from ...stages import BoxSettings, PoolingSettings, final_boxes, pool
from ..conventions import InferenceMixin, PoolingMixin, finest_scale, greedy, numbered_rois
from ..stage import check_skipped_module, check_stock_methods
from ..swap import mixin
from .boxes import HOST, as_instances, coder_of

Features = dict[str, Tensor]


@mixin('detectron2.pooler')
class PoolerMixin(PoolingMixin):
    host, replaces = HOST, ROIPooler

    def stage_settings(self: Any, cfg: None) -> PoolingSettings:
        layers = self.level_poolers
        for layer in layers:
            if type(layer).forward is not ROIAlign.forward:
                raise Unsupported(f'it pools with {type(layer).__name__}, and our op is RoIAlign.')
            check_skipped_module(layer, ROIAlign)
        options = {(tuple(each.output_size), each.sampling_ratio, each.aligned) for each in layers}
        if len(options) > 1:
            raise Unsupported('its levels pool in different ways. Our op needs one way for all.')
        return PoolingSettings(
            tuple(1 / check_positive('spatial_scale', layer.spatial_scale) for layer in layers),
            *options.pop(),
            finest_scale(self.canonical_box_size, self.canonical_level, self.min_level),
        )

    def forward(self: Any, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        # Stock names a misfit, and knows what a batch of no images gives.
        fits = len(x) == len(self.level_poolers) and 0 < len(box_lists) == len(x[0])
        settings = self.pooling_settings(x) if fits and not x[0].is_quantized else None
        if settings is None:
            return super().forward(x, box_lists)  # type: ignore[misc]
        return pool(x, numbered_rois([boxes.tensor for boxes in box_lists]), settings)


class _BoxesMixin(InferenceMixin):
    host, stage = HOST, 'final boxes'

    def stage_settings(self: Any, cfg: None) -> BoxSettings:
        predictor = self.box_predictor
        predictor = predictor[-1] if isinstance(predictor, nn.ModuleList) else predictor
        check_stock_methods(predictor, FastRCNNOutputLayers, ('inference', 'predict_boxes'))
        limit = as_limit('test_topk_per_image', predictor.test_topk_per_image)
        return BoxSettings(
            greedy('test_nms_thresh', predictor.test_nms_thresh),
            coder_of(predictor.box2box_transform),
            score_threshold=read_threshold('test_score_thresh', predictor.test_score_thresh),
            limit=None if limit < 0 else limit,
            activation=Tensor.float,  # predict_probs has applied the predictor's own
        )

    def final_instances(
        self,
        scores: Sequence[Tensor],
        deltas: Tensor,
        proposals: list[Instances],
        settings: BoxSettings,
    ) -> list[Instances]:
        rois = [own.proposal_boxes.tensor for own in proposals]
        sizes, by_image = [own.image_size for own in proposals], deltas.split(list(map(len, rois)))
        found = final_boxes(rois, scores, by_image, sizes, settings)
        return as_instances(found, sizes, scores[0].dtype)


@mixin('detectron2.standard')
class StandardMixin(_BoxesMixin):
    replaces, method = StandardROIHeads, '_forward_box'

    def _forward_box(self: Any, features: Features, proposals: list[Instances]) -> Any:
        settings = self.inference_settings()
        if settings is None:
            return super()._forward_box(features, proposals)  # type: ignore[misc]
        maps = [features[name] for name in self.box_in_features]
        pooled = self.box_pooler(maps, [own.proposal_boxes for own in proposals])
        outputs = self.box_predictor(self.box_head(pooled))
        scores = self.box_predictor.predict_probs(outputs, proposals)
        return self.final_instances(scores, outputs[1], proposals, settings)


@mixin('detectron2.cascade')
class CascadeMixin(_BoxesMixin):
    replaces, method = CascadeROIHeads, '_forward_box'

    def _forward_box(
        self: Any, features: Features, proposals: list[Instances], targets: Any = None
    ) -> Any:
        settings = self.inference_settings()
        if settings is None:
            return super()._forward_box(features, proposals, targets)  # type: ignore[misc]
        maps = [features[name] for name in self.box_in_features]
        sizes, stages = [own.image_size for own in proposals], self.num_cascade_stages
        by_stage = []
        for stage in range(stages):
            predictor, outputs = self.box_predictor[stage], self._run_stage(maps, proposals, stage)
            by_stage.append(predictor.predict_probs(outputs, proposals))
            if stage + 1 < stages:
                boxes = predictor.predict_boxes(outputs, proposals)
                proposals = self._create_proposals_from_boxes(boxes, sizes)
        scores = [sum(image) * (1 / stages) for image in zip(*by_stage, strict=True)]
        return self.final_instances(scores, outputs[1], proposals, settings)


@mixin('detectron2.res5')
class Res5Mixin(_BoxesMixin):
    replaces = Res5ROIHeads

    def forward(
        self: Any, images: Any, features: Features, proposals: list[Instances], targets: Any = None
    ) -> Any:
        settings = self.inference_settings()
        if settings is None:
            return super().forward(images, features, proposals, targets)  # type: ignore[misc]
        maps = [features[name] for name in self.in_features]
        shared = self._shared_roi_transform(maps, [own.proposal_boxes for own in proposals])
        outputs = self.box_predictor(shared.mean(dim=[2, 3]))
        scores = self.box_predictor.predict_probs(outputs, proposals)
        instances = self.final_instances(scores, outputs[1], proposals, settings)
        return self.forward_with_given_boxes(features, instances), {}
