"""ASAP-NMS and Soft-NMS, for which ONNX has no operator, as loops that keep one box a round.

onnxscript compiles these functions from their source, so they use only what it understands.
Boxes are (B, 4, N) here, and all else is (B, N) or a scalar. Each loop returns (B, N) scores,
which are `ABSENT` unless their box is kept.
"""

from typing import TypeAlias

from onnxscript import BOOL, FLOAT, INT64, script
from onnxscript import opset18 as op

from .tensors import ABSENT

Floats: TypeAlias = FLOAT[...]  # of any shape
Longs: TypeAlias = INT64[...]


@script()
def _overlaps(boxes: Floats, areas: Floats, place: Longs) -> Floats:
    """Each box's IoU with the one at its image's (B, 1) place."""
    own = op.GatherElements(boxes, op.Expand(op.Unsqueeze(place, [2]), [1, 4, 1]), axis=2)
    low, high = op.Split(boxes, axis=1, num_outputs=2)
    own_low, own_high = op.Split(own, axis=1, num_outputs=2)
    sides = op.Relu(op.Min(high, own_high) - op.Max(low, own_low))
    width, height = op.Split(sides, axis=1, num_outputs=2)
    shared = op.Squeeze(width * height, [1])
    return shared / op.Max(areas + op.GatherElements(areas, place, axis=1) - shared, 1e-30)


@script()
def _areas(boxes: Floats) -> Floats:
    x1, y1, x2, y2 = op.Split(boxes, axis=1, num_outputs=4)
    return op.Squeeze((x2 - x1) * (y2 - y1), [1])


@script()
def _has_any(scores: Floats) -> BOOL:
    # OpenVINO does not know the type of a value within a loop, and this operator asks for it.
    return op.ReduceMax(op.Cast(scores, to=FLOAT.dtype), keepdims=0) > ABSENT


@script()
def asap_nms(
    boxes: Floats,
    scores: Floats,
    groups: Longs,
    rounds: INT64,
    threshold: Floats,
    anchors: Floats,
    gammas: Floats,
) -> Floats:
    areas, anchor_areas = _areas(boxes), _areas(anchors)
    places = op.Range(0, op.Squeeze(op.Shape(scores, start=1)), 1)
    kept = op.Min(scores, ABSENT)
    going = rounds > 0
    while going:
        place = op.ArgMax(scores, axis=1)
        chosen = op.Equal(places, place)
        kept = op.Where(chosen, op.Max(kept, scores), kept)
        same_group = op.Equal(groups, op.GatherElements(groups, place, axis=1))
        neighbours = op.And(same_group, _overlaps(anchors, anchor_areas, place) >= gammas)
        suppressed = op.And(neighbours, _overlaps(boxes, areas, place) > threshold)
        scores = op.Where(op.Or(chosen, suppressed), ABSENT, scores)
        rounds = rounds - 1
        going = op.And(rounds > 0, _has_any(scores))
    return kept


@script()
def soft_nms(
    boxes: Floats,
    scores: Floats,
    groups: Longs,
    rounds: INT64,
    threshold: Floats,
    decay: Floats,
    min_score: Floats,
) -> Floats:
    """From `threshold` up, a score's weight is (a + b IoU) exp(c IoU^2), for `decay` (a, b, c)."""
    areas = _areas(boxes)
    a, b, c = op.Split(decay, num_outputs=3)
    places = op.Range(0, op.Squeeze(op.Shape(scores, start=1)), 1)
    kept = op.Min(scores, ABSENT)
    scores = op.Where(scores >= min_score, scores, ABSENT)
    going = rounds > 0
    while going:
        place = op.ArgMax(scores, axis=1)
        chosen = op.Equal(places, place)
        kept = op.Where(chosen, op.Max(kept, scores), kept)
        iou = _overlaps(boxes, areas, place)
        same_group = op.Equal(groups, op.GatherElements(groups, place, axis=1))
        decays = op.And(op.And(same_group, iou >= threshold), scores > 0.0)
        scores = op.Where(decays, scores * (a + b * iou) * op.Exp(c * iou * iou), scores)
        scores = op.Where(op.Or(chosen, scores < min_score), ABSENT, scores)
        rounds = rounds - 1
        going = op.And(rounds > 0, _has_any(scores))
    return kept


HELPERS = _overlaps, _areas, _has_any
