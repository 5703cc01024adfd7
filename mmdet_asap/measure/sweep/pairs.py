"""Pairs of candidates: how their anchors' IoU foretells their own, and pictures of some."""

from collections.abc import Sequence
from typing import Any

import mmcv
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from mmdet.structures.bbox import bbox_overlaps
from torch import Tensor

from mmdet_asap.measure import plots
from mmdet_asap.measure.report import Column, Table
from mmdet_asap.ops import nms

Levels = Sequence[tuple[Tensor, ...]]  # from `ProposalStage.candidates`

_BINS = 10
_SAMPLED = 128  # candidates a level, each paired with all the others
_PICTURES = 3
_LEADERS = 50  # kept proposals among which the pictures' pairs are sought
_KINDS = ('skipped', 'missed', 'compared, kept', 'compared, suppressed')


class Pairs:
    def __init__(self, iou_threshold: float, gamma: float) -> None:
        self.iou_threshold, self.gamma = iou_threshold, gamma
        self._counts = torch.zeros(2, _BINS, dtype=torch.float64)  # all pairs; those that overlap
        self._examples: list[tuple[str, list[Tensor | None]]] = []
        self._random = torch.Generator().manual_seed(0)

    def add(self, levels: Levels, meta: dict[str, Any]) -> None:
        levels = [tuple(column.cpu() for column in level) for level in levels if len(level[0])]
        for boxes, _, anchors, _ in levels:
            rows = torch.randperm(len(boxes), generator=self._random)[:_SAMPLED]
            bins = (bbox_overlaps(anchors[rows], anchors) * _BINS).long().clamp(max=_BINS - 1)
            bins[torch.arange(len(rows)), rows] = _BINS  # a candidate and itself are no pair
            overlapping = bbox_overlaps(boxes[rows], boxes) > self.iou_threshold
            counts = [own.bincount(minlength=_BINS) for own in (bins.flatten(), bins[overlapping])]
            self._counts += torch.stack([own[:_BINS] for own in counts]) * len(boxes) / len(rows)
        if levels and len(self._examples) < _PICTURES and meta.get('img_path'):
            scale = torch.tensor([*meta.get('scale_factor', (1, 1))] * 2)
            pairs = self._choose(max(levels, key=lambda level: float(level[1][0])))
            self._examples.append(
                (meta['img_path'], [p if p is None else p / scale for p in pairs])
            )

    def table(self) -> Table:
        columns = (
            Column('anchor_iou', "Anchors' IoU"),
            Column('overlapping', f'% of these pairs above {self.iou_threshold:g}'),
            Column('skipped', 'Skipped %', 2),
            Column('missed', 'Missed %', 1),
        )
        pairs, overlapping = self._counts
        skipped, missed = 100 * self._counts.cumsum(1) / self._counts.sum(1, True).clamp(min=1)
        rows = [
            dict(
                anchor_iou=f'{i / _BINS:.1f} to {(i + 1) / _BINS:.1f}',
                overlapping=float(100 * overlapping[i] / pairs[i]),
                skipped=float(skipped[i]),
                missed=float(missed[i]),
            )
            for i in range(_BINS)
            if pairs[i]
        ]
        note = (
            "With gamma at a row's upper end, the table skips that share of all pairs, and misses "
            'that share of the pairs that overlap.'
        )
        return Table('prior', "Pairs of a level's candidates that overlap", columns, rows, [note])

    def figure(self) -> Figure | None:
        if not self._examples:
            return None
        figure, axes = plots.panels(len(_KINDS), len(self._examples), height=2.6)
        figure.set_figwidth(11)
        panels = iter(axes)
        for path, pairs in self._examples:
            picture = mmcv.imread(path, channel_order='rgb')
            for kind, pair in zip(_KINDS, pairs, strict=True):
                _draw(next(panels), picture, kind, pair)
        figure.suptitle(
            f'gamma {self.gamma:g}. Red: the better proposal. Green: the other. '
            'Dashed: their anchors.',
            fontsize=10,
        )
        return figure

    def _choose(self, level: tuple[Tensor, ...]) -> list[Tensor | None]:
        """For each kind, the best kept proposal that has such a partner, and its best partner."""
        boxes, logits, anchors, _ = level
        _, kept = nms(boxes, logits, self.iou_threshold, max_num=_LEADERS)
        later = torch.arange(len(boxes)) > kept[:, None]
        near = bbox_overlaps(anchors[kept], anchors) >= self.gamma
        same = bbox_overlaps(boxes[kept], boxes) > self.iou_threshold
        chosen: list[Tensor | None] = []
        for fits in (~near & ~same, ~near & same, near & ~same, near & same):
            found = (fits & later).nonzero()[:1].tolist()
            rows = [int(kept[found[0][0]]), found[0][1]] if found else None
            chosen.append(None if rows is None else torch.cat([boxes[rows], anchors[rows]]))
        return chosen


def _draw(panel: Any, picture: Any, kind: str, pair: Tensor | None) -> None:
    panel.set_axis_off()
    if pair is None:
        panel.set_title(f'{kind}: no such pair', fontsize=8)
        return
    panel.imshow(picture, alpha=0.6)
    for (x1, y1, x2, y2), color, line in zip(
        pair.tolist(), ('red', 'green') * 2, ('-', '-', '--', '--'), strict=True
    ):
        panel.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=color, ls=line))
    (x1, y1), (x2, y2) = pair[:, :2].amin(0).tolist(), pair[:, 2:].amax(0).tolist()
    pad = 0.15 * max(x2 - x1, y2 - y1)
    panel.set(xlim=(x1 - pad, x2 + pad), ylim=(y2 + pad, y1 - pad))
    own, prior = bbox_overlaps(pair[0::2], pair[1::2], is_aligned=True).tolist()
    panel.set_title(f'{kind}: IoU {own:.2f}, anchors {prior:.2f}', fontsize=8)
