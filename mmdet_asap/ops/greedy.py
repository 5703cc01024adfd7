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
from .nms_config import NMSConfig, either_threshold, hard_nms_config, read_rule, soft_nms_config
from .padding import fake_nms, longs, trim
from .runtime.dispatch import can_read, declare
from .runtime.self_check import Samples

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
    config = hard_nms_config(threshold, offset, score_threshold, max_num, overlap, merge)
    return suppress(boxes, scores, None, config)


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
    config = soft_nms_config(iou_threshold, sigma, min_score, method, offset, max_num)
    return suppress(boxes, scores, None, config)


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
    scores, labels, config = read_batched(boxes, scores, idxs, nms_cfg, class_agnostic)
    return suppress(boxes, scores, labels, config.limited_to(as_limit('max_num', max_num)))


def read_batched(
    boxes: Any, scores: Any, labels: Any, nms_cfg: Any, class_agnostic: bool = False
) -> tuple[Any, Any, NMSConfig]:
    """Converts the arguments of `batched_nms` to the scores, labels and settings of `suppress`."""
    if hasattr(nms_cfg, 'keys'):
        class_agnostic = nms_cfg.get('class_agnostic', class_agnostic)
        if 'score_threshold' in nms_cfg and is_by_class(floors := nms_cfg['score_threshold']):
            scores = _passing_by_label(as_tensor('boxes', boxes, width=4), scores, labels, floors)
            nms_cfg = {**nms_cfg, 'score_threshold': 0}
    config = read_rule(nms_cfg)
    if config.class_ious and not class_agnostic and can_read(labels := as_tensor('idxs', labels)):
        check_labels('iou_threshold', config.class_ious, labels)
    return scores, None if class_agnostic else labels, config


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
    config = read_rule(nms_cfg).limited_to(as_limit('max_num', max_num))
    agnostic = nms_cfg is not None and bool(nms_cfg.get('class_agnostic', False))
    boxes = as_tensor('multi_bboxes', multi_bboxes, width=4)
    if boxes.ndim == 3 and boxes.shape[2] == 4:
        check_size('multi_bboxes', boxes.numel() // 4)  # flattening may copy
        boxes = boxes.flatten(1)
    scores = as_tensor('multi_scores', multi_scores, boxes, width=2)
    if score_factors is not None:
        score_factors = as_tensor('score_factors', score_factors, boxes).reshape(-1)
    threshold = read_threshold('score_thr', score_thr)
    result = _suppress_classes(boxes, scores, threshold, config, agnostic, score_factors)
    if not isinstance(multi_bboxes, Tensor):
        result = tuple(tensor.detach().numpy() for tensor in result)  # type: ignore[misc]
    return result if return_inds else result[:2]


def suppress(boxes: Array, scores: Array, labels: Any, config: NMSConfig) -> tuple[Array, Array]:
    """`batched_nms` with settings that are already checked. With no labels, all boxes compete."""
    # Plain tensors skip the conversions, as a small call takes only microseconds.
    is_plain = type(boxes) is type(scores) is Tensor and scores.ndim == 1
    corners: Any = boxes if is_plain else as_tensor('boxes', boxes, width=4)
    ranks: Any = scores if is_plain else one_per_box('scores', scores, corners)
    labels = labels if labels is None else one_per_box('idxs', labels, corners)
    if config.is_for_tiles:
        result = match_boxes(corners, ranks, labels, config)[:3]
    else:
        result = _nms(boxes=corners, scores=ranks, labels=labels, last=config)
    if is_plain and not (corners.requires_grad or ranks.requires_grad):
        return trim(result)  # type: ignore[return-value]
    return like_input(result, boxes, corners, ranks, config)


def match_boxes(boxes: Tensor, scores: Tensor, labels: Tensor | None, config: NMSConfig) -> Any:
    """NMS for tiles. Returns a padded result, and for each box the row that holds it, or -1."""
    return _match_boxes(
        boxes=boxes,
        scores=scores,
        labels=labels,
        over_smaller=config.over_smaller,
        merges=config.merges,
        threshold=config.iou_threshold,
        offset=config.offset,
        score_threshold=config.score_threshold,
        max_num=config.max_num,
        class_thresholds=config.class_ious,
    )


def like_input(
    result: Sequence[Tensor],
    given: Any,
    boxes: Tensor,
    scores: Tensor,
    config: NMSConfig | None = None,
) -> tuple[Any, Any]:
    """Trims a result. It gets the input's gradient, or is numpy if no tensor was `given`."""
    dets, indices = trim(result)
    if not isinstance(given, Tensor):
        return dets.numpy(), indices.numpy()
    if wants_gradient(boxes, scores):
        dets = _with_gradient(dets, boxes[indices], scores[indices], config)
    return dets, indices


def wants_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _with_gradient(dets: Tensor, boxes: Tensor, scores: Tensor, config: NMSConfig | None) -> Tensor:
    """Rebuilds `dets` from the kept input rows, except for merged boxes and decayed scores."""
    kept_boxes = dets[:, :4] if config and config.merges else boxes.float()
    kept_scores = dets[:, 4] if config and config.is_soft else scores.float()
    return torch.cat([kept_boxes, kept_scores[:, None]], dim=1)


def _suppress_classes(
    boxes: Tensor,
    scores: Tensor,
    threshold: Threshold,
    config: NMSConfig,
    class_agnostic: bool,
    factors: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`multiclass_nms` with `return_inds`, with settings that are already checked."""
    if isinstance(threshold, tuple) or config.is_for_tiles:
        _check_shapes(boxes, scores, factors, threshold, config)
        each = threshold if isinstance(threshold, tuple) else (threshold,) * (scores.shape[1] - 1)
        scores, threshold = only_above(scores, as_column((*each, math.inf), scores)), -math.inf
    if config.is_for_tiles:
        return _match_classes(boxes, scores[:, :-1], config, class_agnostic, factors)
    countable = config.max_num <= 0 and scores.is_cpu and can_read(scores)  # a GPU would wait
    if countable and _FEW_SCORES < scores.numel() <= MAX_CANDIDATES:
        # However the threshold rounds to the scores' type, >= misses no candidate.
        config = config.limited_to(int(torch.count_nonzero(scores >= threshold)) + 1)
    result = _multiclass_nms(
        boxes=boxes,
        scores=scores,
        factors=factors,
        score_thr=threshold,
        class_agnostic=class_agnostic,
        last=config,
    )
    dets, indices = trim(result)
    classes = max(scores.shape[1] - 1, 1)
    labels = indices % classes
    if wants_gradient(boxes, scores, factors):
        rows = indices // classes
        kept_boxes = boxes.reshape(-1, 4)[rows if boxes.shape[1] == 4 else indices]
        kept_scores = scores[rows, labels] * (1 if factors is None else factors[rows])
        dets = _with_gradient(dets, kept_boxes, kept_scores, config)
    return dets, labels, indices


def _check_shapes(
    boxes: Tensor, scores: Tensor, factors: Tensor | None, threshold: Threshold, config: NMSConfig
) -> None:
    """Checks the arguments for the steps in torch. The op checks its own."""
    rows, classes = (scores.shape[0], scores.shape[1] - 1) if scores.ndim == 2 else (-1, -1)
    fits = classes >= 0 and boxes.shape in ((rows, 4), (rows, 4 * classes))
    if not fits or (factors is not None and factors.shape[0] != rows):
        raise InputError(
            f'multi_bboxes has shape {list(boxes.shape)} and multi_scores {list(scores.shape)}: '
            'pass (N, 4) or (N, 4C) boxes, (N, C + 1) scores, and N score_factors if any.'
        )
    check_size('multi_scores', rows * classes)
    check_count('score_thr', threshold, classes)
    check_count('iou_threshold', config.class_ious, classes)


def _match_classes(
    boxes: Tensor, scores: Tensor, config: NMSConfig, class_agnostic: bool, factors: Tensor | None
) -> tuple[Tensor, ...]:
    """`multiclass_nms` for tiles, on (N, C) scores with NaN for those below the threshold."""
    rows, labels = (~scores.isnan()).nonzero().unbind(1)
    indices = rows * scores.shape[1] + labels
    chosen = boxes.reshape(-1, 4)[rows if boxes.shape[1] == 4 else indices]
    ranks = scores[rows, labels] * (1 if factors is None else factors[rows].float())
    dets, kept = suppress(chosen, ranks, None if class_agnostic else labels, config)
    return dets, labels[kept], indices[kept]


def _fake_multiclass(boxes: Tensor, scores: Tensor, max_num: int, **_: Any) -> tuple[Tensor, ...]:
    return fake_nms(boxes, max_num, scores.shape[0] * (scores.shape[1] - 1))


def _fake_match(boxes: Tensor, max_num: int, **_: Any) -> tuple[Tensor, ...]:
    return *fake_nms(boxes, max_num), longs(boxes, boxes.shape[0])


def _nms_cases() -> Iterator[dict[str, Any]]:
    samples, config = Samples(), hard_nms_config((0.4, 0.2), 1, 0, -1)
    boxes, scores = samples.boxes(1200), samples.scores(1200)
    yield dict(config._asdict(), boxes=boxes, scores=scores, labels=torch.arange(1200) % 2)


def _multiclass_cases() -> Iterator[dict[str, Any]]:
    samples, config = Samples(), soft_nms_config(0.3, 0.5, 0.05, 'gaussian', 0, 200)
    boxes, scores, factors = samples.boxes(1200), samples.scores(1200, 3), samples.uniform(1200)
    options = dict(config._asdict(), score_thr=0.1, class_agnostic=False)
    yield dict(options, boxes=boxes, scores=scores, factors=factors)


_nms = declare('nms', fake_nms, _nms_cases)
_multiclass_nms = declare('multiclass_nms', _fake_multiclass, _multiclass_cases)
_match_boxes = declare('match_boxes', _fake_match)
