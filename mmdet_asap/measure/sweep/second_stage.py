"""Detections for many sets of proposals, with the RoI head run once a distinct proposal."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from mmdet.models.roi_heads import BBoxHead, CascadeRoIHead, StandardRoIHead
from mmengine.structures import InstanceData
from torch import Tensor

from mmdet_asap.measure.heads import BOX_INPUTS, Heads, detections_of
from mmdet_asap.measure.scoring import Detections
from mmdet_asap.measure.subjects import intercept

_CHUNK = 1000  # proposals a pass, which bounds the memory


def is_separable(stock: Heads) -> bool:
    """Whether the RoI head treats each proposal alone, up to its box head's `predict_by_feat`."""
    return (
        type(stock.roi) in (StandardRoIHead, CascadeRoIHead)
        and not stock.roi.with_mask
        and type(stock.box)._predict_by_feat_single is BBoxHead._predict_by_feat_single
    )


def detections_from(heads: Heads, features: Any, sample: Any, proposals: Any) -> Detections:
    """Runs the whole RoI head on one set."""
    return detections_of(heads.roi.predict(features, [proposals], [sample], rescale=True)[0])


def detections_from_each(
    heads: Heads, features: Any, sample: Any, sets: Sequence[Tensor]
) -> list[Detections]:
    """What `detections_from` gives for each set of boxes, for a separable head."""
    distinct, members = torch.cat(list(sets)).unique(dim=0, return_inverse=True)
    if not len(distinct):
        return [detections_of(None) for _ in sets]
    metas, chunks = [sample.metainfo], []

    def keep(_: Callable[..., Any], **arguments: Any) -> None:
        chunks.append([arguments[name][0] for name in BOX_INPUTS])

    with intercept(heads.box, 'predict_by_feat', keep):
        for chunk in distinct.split(_CHUNK):
            heads.roi.predict_bbox(features, metas, [InstanceData(bboxes=chunk)], None)
    # A head that does not regress has no bbox_preds.
    outputs = [None if own[0] is None else torch.cat(own) for own in zip(*chunks, strict=True)]
    found = []
    for rows in members.split([len(boxes) for boxes in sets]):
        inputs = [[None if output is None else output[rows]] for output in outputs]
        (result,) = heads.box.predict_by_feat(*inputs, metas, heads.roi.test_cfg, rescale=True)
        found.append(detections_of(result))
    return found
