"""Jobs of a detector's size, each done by our op and by stock's tensor operations."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmdet_asap import ops, stages
from mmdet_asap.measure.kernels import scenes


class Workload(NamedTuple):
    title: str
    op: str
    inputs: Sequence[Any]  # on the CPU. Each way takes a copy on its own device.
    ours: Callable[..., Any]
    stock: Callable[..., Any]  # takes a library's batched NMS, and then the inputs


class Head(NamedTuple):
    shape: tuple[int, int]
    strides: Sequence[int]
    scales: Sequence[float]
    nms_pre: int
    max_per_img: int
    classes: int = 1  # an RPN has one


RPNS = {
    'paper': Head((800, 1280), [16], [2, 4, 7, 13, 24], 12000, 300),
    'FPN': Head((800, 1344), [4, 8, 16, 32, 64], [8], 1000, 1000),
}
_IOU, _FINAL_IOU, _SCORE_THRESHOLD, _CLASSES = 0.7, 0.5, 0.05, 80
RETINANET = Head((800, 1344), [8, 16, 32, 64, 128], [4, 5.04, 6.35], 1000, 100, _CLASSES)
_FINAL_NMS = stages.read_rule(dict(type='nms', iou_threshold=_FINAL_IOU))


def workloads(box_counts: Sequence[int]) -> Iterator[Workload]:
    for name, head in RPNS.items():
        yield from (anchor_head(f'proposals, {name}, gamma {g}', head, g) for g in (0, 0.3))
    yield anchor_head('detections, RetinaNet', RETINANET)
    yield box_head()
    for count in box_counts:
        yield Workload(
            f'batched_nms, {count:,} boxes',
            'nms',
            [*scenes.crowds(count), torch.zeros(count, dtype=torch.long)],
            partial(ops.batched_nms, nms_cfg=dict(type='nms', iou_threshold=_IOU)),
            lambda nms, *inputs: nms(*inputs, _IOU),
        )


def anchor_head(title: str, head: Head, gamma: float = 0) -> Workload:
    shape, strides, scales, nms_pre, limit, classes = head
    scene, levels = scenes.Scene(shape), [(scenes.templates(s, scales), s) for s in strides]
    maps = [list(own) for own in zip(*(scene.maps(*own, classes) for own in levels), strict=True)]
    tables = [ops.neighbor_table(*level, gamma) for level in levels]
    priors = tuple(stages.anchor_level(*level) for level in levels)
    dense = stages.DenseSettings(
        priors, classes, _FINAL_NMS, candidates=nms_pre, limit=limit, min_size=0
    )

    def ours(logits: list[Tensor], deltas: list[Tensor]) -> Any:
        if classes > 1:
            return _awaited(stages.dense_detections(logits, deltas, [shape], dense))
        return _awaited(
            ops.rpn_proposals(logits, deltas, tables, [shape], nms_pre=nms_pre, max_per_img=limit)
        )

    def stock(nms: Any, *outputs: list[Tensor]) -> Sequence[Tensor]:
        """RPNHead's or RetinaHead's predict_by_feat, without its bookkeeping."""
        parts: list[Sequence[Tensor]] = []
        for (templates, stride), logits, deltas in zip(levels, *outputs, strict=True):
            anchors = scenes.grid_anchors(templates.to(logits.device), stride, *logits.shape[2:])
            scores = logits[0].permute(1, 2, 0).reshape(-1, classes).sigmoid()
            if classes > 1:
                passed = scores > _SCORE_THRESHOLD
                scores, best = (own[:nms_pre] for own in scores[passed].sort(descending=True))
                rows, labels = passed.nonzero()[best].unbind(1)
            else:
                scores, rows = (own[:nms_pre] for own in scores[:, 0].sort(descending=True))
                labels = torch.full_like(rows, len(parts))
            parts.append(
                (anchors[rows], deltas[0].permute(1, 2, 0).reshape(-1, 4)[rows], scores, labels)
            )
        anchors, deltas, scores, labels = map(torch.cat, zip(*parts, strict=True))
        boxes = _decode(anchors, deltas, shape)
        solid = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        if not solid.all():
            boxes, scores, labels = boxes[solid], scores[solid], labels[solid]
        kept = nms(boxes, scores, labels, _FINAL_IOU if classes > 1 else _IOU)[:limit]
        return boxes[kept], scores[kept]

    return Workload(
        title, 'dense_detections' if classes > 1 else 'rpn_proposals', maps, ours, stock
    )


def box_head() -> Workload:
    scene, settings = scenes.Scene((800, 1344)), stages.BoxSettings(_FINAL_NMS)
    rois = scene.rois(1000)
    logits, deltas = scene.outputs(rois, _CLASSES)
    inputs = [rois, torch.nn.functional.pad(logits, (0, 1)), deltas.repeat(1, _CLASSES)]

    def ours(rois: Tensor, logits: Tensor, deltas: Tensor) -> Any:
        return _awaited(stages.final_boxes([rois], [logits], [deltas], [scene.shape], settings))

    def stock(nms: Any, rois: Tensor, logits: Tensor, deltas: Tensor) -> Sequence[Tensor]:
        """BBoxHead.predict_by_feat, without its bookkeeping."""
        scores = logits.softmax(1)[:, :-1].reshape(-1)
        boxes = _decode(rois.repeat_interleave(_CLASSES, dim=0), deltas.view(-1, 4), scene.shape)
        passed = (scores > _SCORE_THRESHOLD).nonzero()[:, 0]
        boxes, scores = boxes[passed], scores[passed]
        kept = nms(boxes, scores, passed % _CLASSES, _FINAL_IOU)[: settings.limit]
        return boxes[kept], scores[kept]

    return Workload('detections, box head', 'box_detections', inputs, ours, stock)


def _awaited(padded: Sequence[Tensor]) -> Sequence[Tensor]:
    padded[-1].tolist()  # a head waits for the counts
    return padded


def _decode(anchors: Tensor, deltas: Tensor, shape: tuple[int, int]) -> Tensor:
    centres, sides = scenes.centres_and_sides(anchors)
    growth = deltas[:, 2:].clamp(math.log(16 / 1000), math.log(1000 / 16)).exp()
    boxes = scenes.corners(centres + sides * deltas[:, :2], sides * growth)
    boxes[:, 0::2].clamp_(0, shape[1])
    boxes[:, 1::2].clamp_(0, shape[0])
    return boxes
