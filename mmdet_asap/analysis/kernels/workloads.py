"""Jobs of a detector's size, each done by our op and by stock's tensor operations."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mmdet_asap import ops
from mmdet_asap.analysis.kernels import scenes
from mmdet_asap.analysis.kernels.peers import Peer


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
_IOU = 0.7


def workloads(box_counts: Sequence[int]) -> Iterator[Workload]:
    for name in RPNS:
        yield from (Proposals(name, gamma) for gamma in (0, 0.3))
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
        found.counts.tolist()  # the head waits for them
        return found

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
