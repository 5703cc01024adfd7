"""Finds the heads of an MMDetection model, and its stages' methods, and reads their results."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from mmdet.models.dense_heads import RPNHead
from mmdet.models.roi_heads import BaseRoIExtractor
from mmdet.structures.bbox import get_box_tensor

from mmdet_asap.hosts.mmdet.rpn import RPNMixin
from mmdet_asap.measure.scoring import Detections
from mmdet_asap.measure.subjects import Method, detections, members

# The tensors that an RoI head hands to its box head's `predict_by_feat`, in that method's order.
BOX_INPUTS = ('rois', 'cls_scores', 'bbox_preds')


class Heads(NamedTuple):
    """A detector's heads, or None for those that it lacks."""

    rpn: Any
    dense: Any
    roi: Any
    box: Any  # the RoI head's last box head


def find_heads(model: Any) -> Heads:
    rpn, dense = getattr(model, 'rpn_head', None), getattr(model, 'bbox_head', None)
    if isinstance(dense, RPNHead):  # an RPN alone
        rpn, dense = dense, None
    roi = getattr(model, 'roi_head', None)
    box = getattr(roi, 'bbox_head', None)
    return Heads(rpn, dense, roi, members(box)[-1])


def detections_of(instances: Any) -> Detections:
    """One image's InstanceData. A panoptic model may have none."""
    if instances is None or 'bboxes' not in instances:
        return Detections(np.zeros((0, 6), np.float32))
    boxes = get_box_tensor(instances.bboxes)
    return detections(boxes, instances.scores, instances.labels, instances.get('masks'))


def stage_methods(model: Any) -> Iterator[Method]:
    """Each object and method to time, and its stage. No head takes another path for these."""
    heads = find_heads(model)
    yield model, 'extract_feat', 'backbone_ms'
    for head, stage in ((heads.rpn, 'proposals_ms'), (heads.dense, 'final_nms_ms')):
        yield head, 'forward', 'convolutions_ms'
        yield head, 'predict_by_feat', stage
    if heads.roi is None:
        return
    yield heads.roi, 'predict', 'roi_head_ms'
    yield heads.box, 'predict_by_feat', 'final_nms_ms'
    for name, child in heads.roi.named_children():
        for part in members(child):
            pools = isinstance(part, BaseRoIExtractor)
            yield part, 'forward', 'pooling_ms' if pools else 'roi_layers_ms'
            if name == 'mask_head':
                yield part, 'predict_by_feat', 'masks_ms'


def proposal_nms(model: Any) -> list[Any]:
    """The `nms` sections of the RPN heads that run our stage."""
    heads = (part for part in model.modules() if isinstance(part, RPNMixin))
    return [head.test_cfg['nms'] for head in heads if head.test_cfg]
