"""The RPN's proposals and RetinaNet's detections."""

from typing import Any

import torch
from detectron2.modeling import RetinaNet
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ...ops.arguments import check_threshold
from ...ops.by_class import read_threshold
from ...stages import (
    DenseSettings,
    Level,
    ProposalNMS,
    ProposalSettings,
    dense_detections,
    per_image,
    propose,
)
from ..conventions import (
    InferenceMixin,
    ProposalsMixin,
    count,
    greedy,
    grid_levels,
    proposal_method,
)
from ..stage import check_skipped_module
from ..swap import mixin
from .boxes import HOST, as_instances, coder_of


@mixin('detectron2.rpn')
class RPNMixin(ProposalsMixin):
    host, replaces = HOST, RPN
    bypasses = 'predict_proposals', '_decode_proposals'

    def stage_settings(self: Any, cfg: None) -> ProposalSettings:
        method = proposal_method(self)
        return ProposalSettings(
            _levels(self.anchor_generator, method),
            coder_of(self.box2box_transform),
            candidates=count('pre_nms_topk', self.pre_nms_topk[False]),
            limit=count('post_nms_topk', self.post_nms_topk[False]),
            iou_threshold=method.iou_threshold,
            min_size=check_threshold('min_box_size', self.min_box_size),
        )

    def forward(
        self: Any, images: Any, features: dict[str, Tensor], gt_instances: Any = None
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        settings = self.inference_settings()
        if settings is None:
            return super().forward(images, features, gt_instances)  # type: ignore[misc]
        logits, deltas = self.rpn_head([features[name] for name in self.in_features])
        with torch.no_grad():
            found = propose(logits, deltas, images.image_sizes, settings)
            # Inverting the sigmoid would lose the best logits, whose scores are all 1.
            by_anchor = torch.cat([level.permute(0, 2, 3, 1).flatten(1) for level in logits], 1)
            chosen = by_anchor.gather(1, found.anchor_ids.clamp(min=0))
        rows = zip(images.image_sizes, per_image(found.counts, found.boxes, chosen), strict=True)
        return [
            Instances(size, proposal_boxes=Boxes(boxes), objectness_logits=own)
            for size, (boxes, own) in rows
        ], {}


@mixin('detectron2.retinanet')
class RetinaNetMixin(InferenceMixin):
    host, replaces, stage, method = HOST, RetinaNet, 'detections', 'forward_inference'
    bypasses = (
        '_transpose_dense_predictions',
        'inference_single_image',
        '_decode_multi_level_predictions',
        '_decode_per_level_predictions',
    )

    def stage_settings(self: Any, cfg: None) -> DenseSettings:
        return DenseSettings(
            _levels(self.anchor_generator),
            self.num_classes,
            greedy('test_nms_thresh', self.test_nms_thresh),
            coder_of(self.box2box_transform, clip=False),  # detector_postprocess clips, after NMS
            score_threshold=read_threshold('test_score_thresh', self.test_score_thresh),
            candidates=count('test_topk_candidates', self.test_topk_candidates),
            limit=count('max_detections_per_image', self.max_detections_per_image),
        )

    def forward_inference(
        self, images: Any, features: list[Tensor], predictions: list[list[Tensor]]
    ) -> list[Instances]:
        logits, deltas = predictions
        settings = self.inference_settings([*logits, *deltas])
        if settings is None:
            return super().forward_inference(images, features, predictions)  # type: ignore[misc]
        found = dense_detections(logits, deltas, images.image_sizes, settings)
        return as_instances(found, images.image_sizes, logits[0].dtype)


def _levels(generator: Any, method: ProposalNMS | None = None) -> tuple[Level, ...]:
    check_skipped_module(generator, DefaultAnchorGenerator, ('forward', '_grid_anchors'))
    templates = list(generator.cell_anchors)
    return grid_levels(generator, templates, generator.strides, generator.offset, method)
