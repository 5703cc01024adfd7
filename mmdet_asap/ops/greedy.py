"""Exact NMS and Soft-NMS, with the signatures of mmcv and mmdet.

Shapes: N boxes in, C classes, K boxes kept. Results are fp32, best first, and ties go to the
lower index. A box with a NaN score or a corner that is not finite is dropped.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from ..errors import InputError
from .arguments import MAX_CANDIDATES, as_limit, as_tensor, check_size, one_per_box
from .by_class import (
    Threshold,
    as_column,
    check_count,
    check_labels,
    is_by_class,
    only_above,
    read_threshold,
)
from .matching import match_boxes
from .rule import Rule, either_threshold, hard_rule, read_rule, soft_rule
from .runtime.dispatch import can_read, declare
from .runtime.self_check import Samples
from .survivors import as_given, fake_survivors, trim, wants_gradient, with_gradient

if TYPE_CHECKING:
    import numpy as np

Array = TypeVar('Array', Tensor, 'np.ndarray')

_SOFT_IOU = 0.3
_FEW_SCORES = 1 << 14  # filling a row of padding for each is cheaper than counting candidates


def nms(
    boxes: Array,
    scores: Array,
    iou_threshold: float | None = None,
    offset: int = 0,
    score_threshold: float = 0,
    max_num: int = -1,
    *,
    iou_thr: float | None = None,
    overlap: str = 'iou',
    merge: bool = False,
) -> tuple[Array, Array]:
    """Returns (K, 5) boxes with their scores, and their (K,) indices.

    A kept box suppresses those that overlap it above `iou_threshold` (`iou_thr` is mmcv's older
    name). A positive `score_threshold` drops scores up to it, and a positive `max_num` ends the
    work at that many boxes. With `offset=1`, a box's last pixel counts as inside it.

    For the tiles of a large image, `overlap='smaller'` measures the intersection over the smaller
    box, and `merge=True` grows a kept box to hold those that it suppresses. With either, an overlap
    equal to the threshold counts, as in SAHI.
    """
    threshold = either_threshold(iou_threshold, iou_thr)
    if threshold is None:
        raise InputError('nms needs an iou_threshold: pass one between 0 and 1.')
    rule = hard_rule(threshold, offset, score_threshold, max_num, overlap, merge)
    return suppress(boxes, scores, None, rule)


def soft_nms(
    boxes: Array,
    scores: Array,
    iou_threshold: float = _SOFT_IOU,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = 'linear',
    offset: int = 0,
    max_num: int = -1,
    *,
    iou_thr: float | None = None,
) -> tuple[Array, Array]:
    """Returns (K, 5) boxes with their decayed scores, and their (K,) indices.

    From `iou_threshold` up, 'linear' multiplies a score by 1 - IoU and 'naive' by 0. 'gaussian'
    multiplies it by exp(-IoU^2 / sigma) at any IoU. No box below `min_score` is returned.
    """
    if iou_thr is not None:
        given = None if iou_threshold is _SOFT_IOU else iou_threshold
        iou_threshold = either_threshold(given, iou_thr)
    rule = soft_rule(iou_threshold, sigma, min_score, method, offset, max_num)
    return suppress(boxes, scores, None, rule)


def batched_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    nms_cfg: Mapping[str, Any] | None,
    class_agnostic: bool = False,
    *,
    max_num: int = -1,
) -> tuple[Tensor, Tensor]:
    """`nms` or `soft_nms` among the boxes that share a label in `idxs`.

    `nms_cfg` holds `type` and that function's arguments. None only sorts the boxes. Its
    `iou_threshold` and `score_threshold` may each be a list, with a value for each label from 0 up.
    """
    scores, labels, rule = read_batched(boxes, scores, idxs, nms_cfg, class_agnostic)
    return suppress(boxes, scores, labels, rule.limited_to(as_limit('max_num', max_num)))


def read_batched(
    boxes: Any, scores: Any, labels: Any, nms_cfg: Any, class_agnostic: bool = False
) -> tuple[Any, Any, Rule]:
    """The arguments of `suppress` that follow the boxes, for `batched_nms`."""
    if hasattr(nms_cfg, 'keys'):
        class_agnostic = nms_cfg.get('class_agnostic', class_agnostic)
        if 'score_threshold' in nms_cfg and is_by_class(floors := nms_cfg['score_threshold']):
            scores = _passing_by_label(as_tensor('boxes', boxes, width=4), scores, labels, floors)
            nms_cfg = {**nms_cfg, 'score_threshold': 0}
    rule = read_rule(nms_cfg)
    if rule.class_ious and not class_agnostic and can_read(labels := as_tensor('idxs', labels)):
        check_labels('iou_threshold', rule.class_ious, labels)
    return scores, None if class_agnostic else labels, rule


def _passing_by_label(boxes: Tensor, scores: Any, labels: Any, given: Any) -> Tensor:
    floors: Any = read_threshold('score_threshold', given)
    scores, labels = one_per_box('scores', scores, boxes), one_per_box('idxs', labels, boxes)
    if scores.shape != labels.shape:
        return scores  # which the op refuses
    if can_read(labels):
        check_labels('score_threshold', floors, labels)
    floors = tuple(floor if floor > 0 else -math.inf for floor in floors)  # as for one value
    return only_above(scores, as_column(floors, scores)[labels.long()])


def multiclass_nms(
    multi_bboxes: Tensor,
    multi_scores: Tensor,
    score_thr: float | Sequence[float],
    nms_cfg: Mapping[str, Any] | None,
    max_num: int = -1,
    score_factors: Tensor | None = None,
    return_inds: bool = False,
    box_dim: int = 4,
) -> tuple[Tensor, ...]:
    """NMS in each class, on the scores above `score_thr`.

    Args:
        multi_bboxes: (N, 4) boxes that the classes share, or (N, 4C) or (N, C, 4).
        multi_scores: (N, C + 1), with the background last.
        score_thr: one value, or one for each class. So is the `iou_threshold` of `nms_cfg`.
        score_factors: (N,) multipliers for the scores that pass `score_thr`.

    Returns:
        (K, 5) boxes with their scores, their (K,) labels and, with `return_inds`, their (K,)
        indices into the N x C scores.
    """
    if box_dim != 4:
        raise InputError(f"box_dim is {box_dim}: use mmdet's multiclass_nms for rotated boxes.")
    rule = read_rule(nms_cfg).limited_to(as_limit('max_num', max_num))
    agnostic = nms_cfg is not None and bool(nms_cfg.get('class_agnostic', False))
    boxes = as_tensor('multi_bboxes', multi_bboxes, width=4)
    if boxes.ndim == 3 and boxes.shape[2] == 4:
        check_size('multi_bboxes', boxes.numel() // 4)  # flattening may copy
        boxes = boxes.flatten(1)
    scores = as_tensor('multi_scores', multi_scores, boxes, width=2)
    if score_factors is not None:
        score_factors = as_tensor('score_factors', score_factors, boxes).reshape(-1)
    threshold = read_threshold('score_thr', score_thr)
    result = suppress_classes(boxes, scores, threshold, rule, agnostic, score_factors)
    if not isinstance(multi_bboxes, Tensor):
        result = tuple(tensor.detach().numpy() for tensor in result)  # type: ignore[misc]
    return result if return_inds else result[:2]


def suppress(boxes: Array, scores: Array, labels: Any, rule: Rule) -> tuple[Array, Array]:
    """`batched_nms` by a rule that is already read. With no labels, all boxes compete."""
    if (
        type(boxes) is type(scores) is Tensor
        and scores.ndim == 1
        and not rule.is_for_tiles
        and not (boxes.requires_grad or scores.requires_grad)
    ):  # the usual case, sooner
        labels = labels if labels is None else one_per_box('idxs', labels, boxes)
        return trim(_nms(boxes, boxes, scores, labels, *rule))
    corners = as_tensor('boxes', boxes, width=4)
    ranks = one_per_box('scores', scores, corners)
    labels = labels if labels is None else one_per_box('idxs', labels, corners)
    if rule.is_for_tiles:
        result = match_boxes(corners, ranks, labels, rule)[:3]
    else:
        result = _nms(corners, corners, ranks, labels, *rule)
    return as_given(result, boxes, corners, ranks, rule)


def suppress_classes(
    boxes: Tensor,
    scores: Tensor,
    threshold: Threshold,
    rule: Rule,
    class_agnostic: bool,
    factors: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`multiclass_nms` with `return_inds`, by a rule that is already read."""
    if isinstance(threshold, tuple) or rule.is_for_tiles:
        _check_shapes(boxes, scores, factors, threshold, rule)
        each = threshold if isinstance(threshold, tuple) else (threshold,) * (scores.shape[1] - 1)
        scores, threshold = only_above(scores, as_column((*each, math.inf), scores)), -math.inf
    if rule.is_for_tiles:
        return _match_classes(boxes, scores[:, :-1], rule, class_agnostic, factors)
    if rule.max_num <= 0 and can_read(scores) and _FEW_SCORES < scores.numel() <= MAX_CANDIDATES:
        # However the threshold rounds to the scores' type, >= misses no candidate.
        rule = rule.limited_to(int(torch.count_nonzero(scores >= threshold)) + 1)
    inputs = boxes, scores, factors, threshold, class_agnostic
    dets, indices = trim(_multiclass_nms(boxes, *inputs, *rule))
    classes = max(scores.shape[1] - 1, 1)
    labels = indices % classes
    if wants_gradient(boxes, scores, factors):
        rows = indices // classes
        kept_boxes = boxes.reshape(-1, 4)[rows if boxes.shape[1] == 4 else indices]
        kept_scores = scores[rows, labels] * (1 if factors is None else factors[rows])
        dets = with_gradient(dets, kept_boxes, kept_scores, rule)
    return dets, labels, indices


def _check_shapes(
    boxes: Tensor, scores: Tensor, factors: Tensor | None, threshold: Threshold, rule: Rule
) -> None:
    """For the steps in torch. The op checks its own arguments."""
    rows, classes = (scores.shape[0], scores.shape[1] - 1) if scores.ndim == 2 else (-1, -1)
    fits = classes >= 0 and boxes.shape in ((rows, 4), (rows, 4 * classes))
    if not fits or (factors is not None and factors.shape[0] != rows):
        raise InputError(
            f'multi_bboxes has shape {list(boxes.shape)} and multi_scores {list(scores.shape)}: '
            'pass (N, 4) or (N, 4C) boxes, (N, C + 1) scores, and N score_factors if any.'
        )
    check_size('multi_scores', rows * classes)
    check_count('score_thr', threshold, classes)
    check_count('iou_threshold', rule.class_ious, classes)


def _match_classes(
    boxes: Tensor, scores: Tensor, rule: Rule, class_agnostic: bool, factors: Tensor | None
) -> tuple[Tensor, ...]:
    """Of (N, C) scores, with NaN for those that did not pass."""
    rows, labels = (~scores.isnan()).nonzero().unbind(1)
    indices = rows * scores.shape[1] + labels
    chosen = boxes.reshape(-1, 4)[rows if boxes.shape[1] == 4 else indices]
    ranks = scores[rows, labels] * (1 if factors is None else factors[rows].float())
    dets, kept = suppress(chosen, ranks, None if class_agnostic else labels, rule)
    return dets, labels[kept], indices[kept]


def _fake_nms(boxes: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return fake_survivors(boxes, boxes.shape[0], Rule(*rest[2:]).max_num)


def _fake_multiclass(boxes: Tensor, scores: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return fake_survivors(boxes, scores.shape[0] * (scores.shape[1] - 1), Rule(*rest[3:]).max_num)


def _nms_cases() -> Iterator[tuple[Any, ...]]:
    samples, labels = Samples(), torch.arange(1200) % 2
    yield samples.boxes(1200), samples.scores(1200), labels, *hard_rule((0.4, 0.2), 1, 0, -1)


def _multiclass_cases() -> Iterator[tuple[Any, ...]]:
    samples, gaussian = Samples(), soft_rule(0.3, 0.5, 0.05, 'gaussian', 0, 200)
    yield samples.boxes(1200), samples.scores(1200, 3), samples.uniform(1200), 0.1, False, *gaussian


_nms = declare('nms', _fake_nms, _nms_cases)
_multiclass_nms = declare('multiclass_nms', _fake_multiclass, _multiclass_cases)
