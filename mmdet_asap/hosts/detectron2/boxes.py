"""Detectron2's box transform as the stages' coder, and their results as its instances."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.structures import Boxes, Instances

from ...stages import DeltaCoder, Detections, per_image
from ..conventions import delta_coder
from ..stage import check_stock_methods

HOST = 'Detectron2'


def coder_of(transform: Any, clip: bool = True) -> DeltaCoder:
    check_stock_methods(transform, Box2BoxTransform, ['apply_deltas'])
    return delta_coder(transform.weights, transform.scale_clamp, clip)


def as_instances(found: Detections, sizes: Sequence[Any], dtype: torch.dtype) -> list[Instances]:
    """Returns each image's instances, with scores of `dtype`. Boxes are always fp32."""
    images = per_image(found.counts, found.boxes, found.scores.to(dtype), found.labels)
    return [
        Instances(size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=labels)
        for size, (boxes, scores, labels) in zip(sizes, images, strict=True)
    ]
