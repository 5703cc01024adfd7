"""Finds the heads of an MMDetection model, and reads their results."""

from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.models.dense_heads import RPNHead, SSDHead
from mmdet.structures.bbox import get_box_tensor
from torch import nn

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
    return Heads(rpn, dense, roi, box[-1] if isinstance(box, nn.ModuleList) else box)


def mend_ssd(model: nn.Module) -> None:
    """Lets a stock SSDHead predict. MMDetection 3.3 reads its `loss_cls`, and it has none."""
    for head in model.modules():
        if isinstance(head, SSDHead) and not hasattr(head, 'loss_cls'):
            head.loss_cls = None


def as_rows(instances: Any) -> np.ndarray:
    """An image's (K, 6) boxes, scores and labels."""
    if instances is None or 'bboxes' not in instances:  # as from a panoptic model
        return np.zeros((0, 6), np.float32)
    columns = get_box_tensor(instances.bboxes), instances.scores[:, None], instances.labels[:, None]
    return torch.cat([column.float() for column in columns], 1).cpu().numpy()
