"""NMS on a batch's candidates, and padding of those that it keeps."""

import functools
import math
from typing import NamedTuple

from ...ops.nms_config import HARD, SOFT_METHODS, NMSConfig
from . import loops
from .boxes import for_nms, is_usable
from .tensors import (
    ABSENT,
    FLOAT,
    Value,
    count,
    divide,
    floats,
    is_present,
    longs,
    only,
    op,
    rows,
)


class Candidates(NamedTuple):
    boxes: Value  # (B, N, 4)
    scores: Value  # (B, N)
    labels: Value  # (B, N)


def usable(candidates: Candidates, min_size: float, floor: float) -> Candidates:
    """Drops the boxes that are too small or not finite, and the scores up to `floor`."""
    boxes, scores, labels = candidates
    passing = op.And(is_usable(boxes, min_size), op.Greater(scores, floats(max(floor, ABSENT))))
    boxes = op.Where(op.Unsqueeze(passing, [2]), boxes, floats(0))
    return Candidates(boxes, only(passing, scores), labels)


def suppress(candidates: Candidates, groups: int, nms: NMSConfig, limit: Value) -> Value:
    """Runs NMS within each of `groups` labels. Returns (B, N) scores, `ABSENT` unless kept."""
    boxes, scores = for_nms(candidates.boxes, nms.offset), candidates.scores
    labels = candidates.labels if groups > 1 else op.Mul(candidates.labels, longs(0))
    thresholds = floats(nms.class_ious or nms.iou_threshold)
    thresholds = op.Gather(thresholds, labels) if nms.class_ious else thresholds
    if nms.method == HARD:
        apart = _shifted_apart(boxes, labels, groups)
        if not nms.class_ious:
            return _greedy(apart, scores, nms.iou_threshold, limit)
        # The operator takes one threshold, so it runs once for each that there is.
        parts = (
            _greedy(apart, only(op.Equal(thresholds, floats(value)), scores), value, limit)
            for value in sorted(set(nms.class_ious))
        )
        return functools.reduce(op.Max, parts)
    decay = 0.0, 0.0, 0.0
    if nms.method == SOFT_METHODS['linear']:
        decay = 1, -1, 0
    elif nms.method == SOFT_METHODS['gaussian']:
        thresholds, decay = floats(0), (1, 0, -1 / nms.sigma)
    numbers = thresholds, floats(decay), floats(max(nms.min_score, ABSENT))
    return loops.soft_nms(_columns(boxes), scores, labels, op.Squeeze(limit), *numbers)


def suppress_neighbours(
    candidates: Candidates, anchors: Value, gammas: list[float], threshold: float, limit: Value
) -> Value:
    """As `suppress`, by ASAP-NMS. The labels are levels."""
    boxes, scores, levels = candidates
    # The table is worked out in doubles, and an IoU can equal gamma exactly.
    least = op.Gather(floats([gamma - 1e-5 for gamma in gammas]), levels)
    rounds, boxes = op.Squeeze(limit), _columns(for_nms(boxes, 0))
    return loops.asap_nms(
        boxes, scores, levels, rounds, floats(threshold), _columns(anchors), least
    )


def padded(candidates: Candidates, limit: Value) -> tuple[Value, ...]:
    """(B, K) results, best first, and their counts. Padding is 0, with label -1."""
    margins = op.Concat(longs([0, 0, 0]), limit, axis=0)
    scores, places = op.TopK(op.Pad(candidates.scores, margins, floats(ABSENT)), limit, axis=1)
    present = is_present(scores)
    places = op.Where(present, places, longs(0))
    return (
        op.Where(op.Unsqueeze(present, [2]), rows(candidates.boxes, places), floats(0)),
        op.Where(present, scores, floats(0)),
        op.Where(present, op.GatherElements(candidates.labels, places, axis=1), longs(-1)),
        count(present),
    )


def _greedy(boxes: Value, scores: Value, threshold: float, limit: Value) -> Value:
    # With all groups as one class, the operator stops at the limit.
    numbers = limit, floats([threshold]), floats([ABSENT / 2])
    kept = op.NonMaxSuppression(boxes, op.Unsqueeze(scores, [1]), *numbers)
    places = op.Gather(kept, longs([0, 2]), axis=1)
    return op.ScatterND(op.Min(scores, floats(ABSENT)), places, op.GatherND(scores, places))


def _shifted_apart(boxes: Value, labels: Value, groups: int) -> Value:
    """Shifts each label's boxes so that they overlap no other's, as `batched_nms` does.

    The shifts form a square grid. They are smaller than along a diagonal, and so round less.
    """
    if groups == 1:
        return boxes
    extent = op.Sub(op.ReduceMax(boxes, [1, 2]), op.ReduceMin(boxes, [1, 2]))
    y, x = divide(op.Unsqueeze(labels, [2]), longs(math.isqrt(groups - 1) + 1))
    tiles = op.Cast(op.Concat(x, y, x, y, axis=2), to=FLOAT)
    return op.Add(boxes, op.Mul(tiles, op.Add(op.Ceil(extent), floats(1))))


def _columns(boxes: Value) -> Value:
    return op.Transpose(boxes, perm=[0, 2, 1])
