"""Computes the pairwise rescorer's input features. Saved weights depend on every column.

Each feature is scaled to about 1, and none changes when the image is mirrored.

Shapes: B images, D detections in all, Q detections being described, M detections they are
compared with.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from mmdet_asap.rescoring.batches import PAIRS_PER_GROUP, Batch, padded_groups

NUM_OWN_FEATURES = 14
NUM_PAIR_FEATURES = 50
# A detection is compared with this many of its image's strongest, so time stays linear past it.
MOST_NEIGHBOURS = 2048

_LEAST_SIDE = 1e-4


def score_logits(scores: Tensor) -> Tensor:
    return torch.logit(scores, eps=1e-6)


def own_features(batch: Batch, images: Tensor | None = None) -> Tensor:
    """(D, NUM_OWN_FEATURES): score, size, shape, place, and nearness to the image's edges.

    `images` has the number of each detection's image. By default it follows from the counts.
    """
    images = torch.repeat_interleave(batch.counts) if images is None else images
    scores, (x, y, w, h) = batch.scores, batch.boxes.clamp(-2, 2).T
    log_w, log_h = (side.clamp(min=_LEAST_SIDE).log() for side in (w, h))
    aspect = (batch.sizes[:, 0] / batch.sizes[:, 1]).log()[images]
    margins = torch.stack([x, 1 - x - w, y, 1 - y - h])
    left, right, top, bottom = (-30 * margins.clamp(min=0)).exp()
    columns = [
        *(score_logits(scores) / 4, scores, scores.sqrt()),
        *(log_w + 1, log_h + 1, log_w - log_h + aspect, w, h, aspect),
        *((4 * x + 2 * w - 2).abs() - 1, 4 * y + 2 * h - 2, left + right, top, bottom),
    ]
    return torch.stack(columns, dim=1)


def pair_features(batch: Batch) -> Tensor:
    """(D, NUM_PAIR_FEATURES): rank, and overlap with the image's other detections."""
    features = batch.scores.new_empty(len(batch.scores), NUM_PAIR_FEATURES)
    for rows, mask in padded_groups(batch.counts):
        neighbours, real = rows[:, :MOST_NEIGHBOURS], mask[:, :MOST_NEIGHBOURS]
        step = PAIRS_PER_GROUP // neighbours.shape[1]
        for first in range(0, rows.shape[1], step):
            own, keep = rows[:, first : first + step], mask[:, first : first + step]
            features[own[keep]] = _compare(batch, own, neighbours, real)[keep]
    return features


def padded_pair_features(batch: Batch, real: Tensor) -> Tensor:
    """`pair_features` where each image has N rows, of which the (B, N) `real` are detections."""
    rows = torch.arange(real.numel(), device=real.device).view_as(real)
    return _compare(batch, rows, rows[:, :MOST_NEIGHBOURS], real[:, :MOST_NEIGHBOURS]).flatten(0, 1)


def _compare(batch: Batch, own: Tensor, neighbours: Tensor, real: Tensor) -> Tensor:
    """(B, Q, NUM_PAIR_FEATURES), from (B, Q) and (B, M) rows of the batch.

    The (B, M, Q) masks are floats, and are worked on in place: torch's bool kernels and fresh
    memory would each cost more than the arithmetic.
    """
    # A group's first image is its fullest, so its rows show how every rank compares.
    rank_order = (own[:1, None] - neighbours[:1, :, None]).sign().float()
    not_itself, stronger = rank_order.abs(), rank_order.clamp(min=0)
    other_class = batch.labels[own].float()[:, None] - batch.labels[neighbours].float()[..., None]
    other_class.abs_().clamp_(max=1)
    iou, inside = (
        part.mul_(not_itself) for part in _overlaps(batch.boxes[own], batch.boxes[neighbours])
    )
    scores = batch.scores[neighbours] * real
    weights = torch.stack([real.float(), scores], dim=1)
    part = torch.empty_like(iou)

    def by_class(closeness: Tensor) -> Iterator[Tensor]:
        """`closeness` for the neighbours of other classes, then for those of the same."""
        yield torch.mul(closeness, other_class, out=part)
        yield torch.sub(closeness, part, out=part)

    sums = []

    def add_sums(closeness: Tensor, stronger_too: bool) -> None:
        for selected in by_class(closeness):
            sums.append(weights @ selected)
        if stronger_too:
            for selected in by_class(closeness * stronger):
                sums.append(weights @ selected)

    best = [selected.amax(1) for selected in by_class(not_itself * scores[..., None])]
    add_sums(not_itself, stronger_too=True)
    add_sums(inside, stronger_too=True)
    add_sums(iou, stronger_too=False)
    add_sums(iou.pow_(3), stronger_too=True)
    # The floor keeps the ninth power clear of subnormal numbers, which are slow.
    add_sums(iou.clamp_(min=1e-4).pow_(3), stronger_too=False)

    count, support = torch.stack(sums, dim=2).unbind(1)
    score = batch.scores[own][:, None]
    share = score / (score + support + 1e-6)
    columns = [count.log1p() / 2, (support + 1e-3).log() / 3 + 1, share, torch.stack(best, dim=1)]
    return torch.cat(columns, dim=1).mT


def _overlaps(own: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """(B, M, Q) intersections, over the union and over the own box."""
    x, y, w, h = own.permute(2, 0, 1).contiguous()[:, :, None]
    u, v, p, q = neighbours.permute(2, 0, 1).contiguous()[..., None]
    common = torch.minimum(x + w, u + p).sub_(torch.maximum(x, u)).clamp_(min=0)
    common *= torch.minimum(y + h, v + q).sub_(torch.maximum(y, v)).clamp_(min=0)
    area = (w * h).clamp(min=_LEAST_SIDE**2)
    union = (area + p * q).sub_(common).clamp_(min=_LEAST_SIDE**2)
    return torch.div(common, union, out=union), common.div_(area)
