"""Jobs of a detector's size, each done by our op and by stock's tensor operations."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mmdet_asap import ops, stages
from mmdet_asap.measure.kernels import scenes
from mmdet_asap.measure.kernels.peers import Peer


class Workload(Protocol):
    title: str
    op: str
    inputs: list[list[Tensor]]  # on the CPU. Each way takes a copy on its own device.

    def ours(self, *inputs: list[Tensor]) -> Sequence[Tensor]: ...

    def stock(self, peer: Peer, *inputs: list[Tensor]) -> Sequence[Tensor]: ...


class Setting(NamedTuple):
    shape: tuple[int, int]
    strides: Sequence[int]
    scales: Sequence[float]
    nms_pre: int
    max_per_img: int


RPNS = {
    'paper': Setting((800, 1280), [16], [2, 4, 7, 13, 24], 12000, 300),
    'FPN': Setting((800, 1344), [4, 8, 16, 32, 64], [8], 1000, 1000),
}
RETINANET = Setting((800, 1344), [8, 16, 32, 64, 128], [4, 5.04, 6.35], 1000, 100)
_IOU = 0.7
_CLASSES, _FINAL_IOU, _SCORE_THRESHOLD = 80, 0.5, 0.05
_FINAL_NMS = stages.read_rule(dict(type='nms', iou_threshold=_FINAL_IOU))


def workloads(box_counts: Sequence[int]) -> Iterator[Workload]:
    for name in RPNS:
        yield from (Proposals(name, gamma) for gamma in (0, 0.3))
    yield OneStage()
    yield BoxHead()
    yield from map(Suppression, box_counts)


class Suppression:
    op = 'nms'

    def __init__(self, count: int) -> None:
        self.title = f'batched_nms, {count:,} boxes'
        self.inputs = [[*scenes.crowds(count), torch.zeros(count, dtype=torch.long)]]

    def ours(self, *inputs: list[Tensor]) -> Sequence[Tensor]:
        boxes, scores, labels = inputs[0]
        return ops.batched_nms(boxes, scores, labels, dict(type='nms', iou_threshold=_IOU))

    def stock(self, peer: Peer, *inputs: list[Tensor]) -> Sequence[Tensor]:
        boxes, scores, labels = inputs[0]
        return [peer(boxes, scores, labels, _IOU)]


class Proposals:
    op = 'rpn_proposals'

    def __init__(self, name: str, gamma: float) -> None:
        self.title, self.setting = f'proposals, {name}, gamma {gamma}', RPNS[name]
        scene, strides = scenes.Scene(self.setting.shape), self.setting.strides
        self._levels = [(scenes.templates(s, self.setting.scales), s) for s in strides]
        self._tables = [ops.neighbor_table(*level, gamma) for level in self._levels]
        maps = [scene.maps(*level) for level in self._levels]
        self.inputs = [list(levels) for levels in zip(*maps, strict=True)]

    def ours(self, *inputs: list[Tensor]) -> Sequence[Tensor]:
        (logits, deltas), (shape, _, _, nms_pre, limit) = inputs, self.setting
        found = ops.rpn_proposals(
            logits, deltas, self._tables, [shape], nms_pre=nms_pre, max_per_img=limit
        )
        return _awaited(found)

    def stock(self, peer: Peer, *inputs: list[Tensor]) -> Sequence[Tensor]:
        """RPNHead.predict_by_feat, without its bookkeeping."""
        parts, nms_pre = [], self.setting.nms_pre
        for level, (logits, deltas) in enumerate(zip(*inputs, strict=True)):
            templates, stride = self._levels[level]
            anchors = scenes.grid_anchors(templates.to(logits.device), stride, *logits.shape[2:])
            scores = logits[0].permute(1, 2, 0).reshape(-1).sigmoid()
            deltas = deltas[0].permute(1, 2, 0).reshape(-1, 4)
            if len(scores) > nms_pre:
                scores, best = (part[:nms_pre] for part in scores.sort(descending=True))
                anchors, deltas = anchors[best], deltas[best]
            labels = torch.full_like(scores, level, dtype=torch.long)
            parts.append((anchors, deltas, scores, labels))
        anchors, deltas, scores, labels = map(torch.cat, zip(*parts, strict=True))
        boxes = _decode(anchors, deltas, self.setting.shape)
        return _survivors(peer, boxes, scores, labels, _IOU, self.setting.max_per_img)


class OneStage:
    title, op = 'detections, RetinaNet', 'dense_detections'

    def __init__(self) -> None:
        self.setting = shape, strides, scales, nms_pre, limit = RETINANET
        self._levels = [(scenes.templates(s, scales), s) for s in strides]
        levels = tuple(stages.anchor_level(*level) for level in self._levels)
        self._settings = stages.DenseSettings(
            levels, _CLASSES, _FINAL_NMS, candidates=nms_pre, limit=limit, min_size=0
        )
        scene = scenes.Scene(shape)
        maps = [scene.maps(*level, _CLASSES) for level in self._levels]
        self.inputs = [list(levels) for levels in zip(*maps, strict=True)]

    def ours(self, *inputs: list[Tensor]) -> Sequence[Tensor]:
        logits, deltas = inputs
        shapes = [self.setting.shape]
        return _awaited(stages.dense_detections(logits, deltas, shapes, self._settings))

    def stock(self, peer: Peer, *inputs: list[Tensor]) -> Sequence[Tensor]:
        """RetinaHead.predict_by_feat, without its bookkeeping."""
        parts, nms_pre = [], self.setting.nms_pre
        for (templates, stride), logits, deltas in zip(self._levels, *inputs, strict=True):
            anchors = scenes.grid_anchors(templates.to(logits.device), stride, *logits.shape[2:])
            scores = logits[0].permute(1, 2, 0).reshape(-1, _CLASSES).sigmoid()
            passed = scores > _SCORE_THRESHOLD
            scores, best = (part[:nms_pre] for part in scores[passed].sort(descending=True))
            rows, labels = passed.nonzero()[best].unbind(1)
            deltas = deltas[0].permute(1, 2, 0).reshape(-1, 4)
            parts.append((anchors[rows], deltas[rows], scores, labels))
        anchors, deltas, scores, labels = map(torch.cat, zip(*parts, strict=True))
        boxes = _decode(anchors, deltas, self.setting.shape)
        return _survivors(peer, boxes, scores, labels, _FINAL_IOU, self.setting.max_per_img)


class BoxHead:
    title, op = 'detections, box head', 'box_detections'

    def __init__(self) -> None:
        self._scene, self._settings = scenes.Scene((800, 1344)), stages.BoxSettings(_FINAL_NMS)
        rois = self._scene.rois(1000)
        logits, deltas = self._scene.outputs(rois, _CLASSES)
        with_background = torch.nn.functional.pad(logits, (0, 1))
        self.inputs = [[rois], [with_background], [deltas.repeat(1, _CLASSES)]]

    def ours(self, *inputs: list[Tensor]) -> Sequence[Tensor]:
        rois, logits, deltas = inputs
        shapes = [self._scene.shape]
        return _awaited(stages.final_boxes(rois, logits, deltas, shapes, self._settings))

    def stock(self, peer: Peer, *inputs: list[Tensor]) -> Sequence[Tensor]:
        """BBoxHead.predict_by_feat, without its bookkeeping."""
        (rois,), (logits,), (deltas,) = inputs
        scores = logits.softmax(1)[:, :-1].reshape(-1)
        anchors = rois.repeat_interleave(_CLASSES, dim=0)
        boxes = _decode(anchors, deltas.view(-1, 4), self._scene.shape)
        passed = (scores > _SCORE_THRESHOLD).nonzero()[:, 0]
        boxes, scores = boxes[passed], scores[passed]
        kept = peer(boxes, scores, passed % _CLASSES, _FINAL_IOU)[: self._settings.limit]
        return boxes[kept], scores[kept]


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


def _survivors(
    peer: Peer, boxes: Tensor, scores: Tensor, labels: Tensor, iou: float, limit: int
) -> Sequence[Tensor]:
    solid = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
    if not solid.all():
        boxes, scores, labels = boxes[solid], scores[solid], labels[solid]
    kept = peer(boxes, scores, labels, iou)[:limit]
    return boxes[kept], scores[kept]
