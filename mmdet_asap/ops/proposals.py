"""The proposal stage: from an RPN's raw maps, or from boxes that are already decoded.

Shapes: B images, A templates a cell, H x W cells on a level, N boxes in, K rows out.
Anchors are numbered as in mmdet: by level, row, column, then template.
"""

import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from .arguments import (
    as_levels,
    as_limit,
    as_numbers,
    as_tensor,
    as_whole,
    check_fraction,
    check_threshold,
    one_per_box,
)
from .decoding import LOG_RATIO_RANGE, coder_numbers, frame_rows, frames
from .greedy import Array
from .padding import floats, longs, padded_size
from .runtime.dispatch import can_read, declare
from .runtime.self_check import Samples
from .survivors import as_given, fake_survivors
from .table import NeighborTable, as_tables, neighbor_table


class Proposals(NamedTuple):
    """Each image's proposals, best first. Rows past its count are 0, with anchor -1."""

    boxes: Tensor  # (B, K, 4)
    scores: Tensor  # (B, K)
    anchor_ids: Tensor  # (B, K)
    counts: Tensor  # (B,)


def rpn_proposals(
    cls_scores: Sequence[Tensor],
    bbox_preds: Sequence[Tensor],
    tables: Sequence[NeighborTable],
    img_shapes: Sequence[Sequence[float]] | Tensor | None,
    *,
    nms_pre: int = 1000,
    max_per_img: int = 1000,
    iou_threshold: float = 0.7,
    min_bbox_size: float = 0,
    means: Sequence[float] = (0.0, 0.0, 0.0, 0.0),
    stds: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    scale_factors: Sequence[Sequence[float]] | None = None,
    log_ratio_range: Sequence[float] = LOG_RATIO_RANGE,
) -> Proposals:
    """Selects, decodes and suppresses in one compiled call.

    Args:
        cls_scores: for each level, (B, A, H, W) objectness logits.
        bbox_preds: for each level, (B, 4A, H, W) deltas, as for DeltaXYWHBBoxCoder.
        tables: for each level, its `neighbor_table`.
        img_shapes: each image's (height, width), to which its boxes are clipped. None: no clipping.
            As a (B, 2) tensor, they stay an input of an exported graph.
        nms_pre: candidates for each level. 0 or less: all.
        max_per_img: proposals for each image. 0 or less: all.
        iou_threshold: a kept neighbour suppresses above this IoU.
        min_bbox_size: width and height must exceed this. Negative: no minimum.
        means, stds: the coder's `target_means` and `target_stds`.
        scale_factors: each image's (x, y) factors, by which its boxes are divided.
        log_ratio_range: the least and the greatest log of a box's side over its anchor's.
    """
    inputs = _inputs(
        cls_scores,
        bbox_preds,
        tables,
        img_shapes,
        nms_pre,
        max_per_img,
        iou_threshold,
        min_bbox_size,
        means,
        stds,
        scale_factors,
        log_ratio_range,
    )
    return Proposals(*_rpn_proposals(inputs[0][0], *inputs))


def rpn_work(*arguments: Any, **options: Any) -> Tensor:
    """(B, 2) candidates reached and IoU tests made by the CPU's `rpn_proposals(...)`."""
    named = inspect.signature(rpn_proposals).bind(*arguments, **options)
    named.apply_defaults()
    inputs = _inputs(**named.arguments)
    return _rpn_work(inputs[0][0], *inputs)[-1]


def _inputs(
    cls_scores: Any,
    bbox_preds: Any,
    tables: Any,
    img_shapes: Any,
    nms_pre: Any,
    max_per_img: Any,
    iou_threshold: Any,
    min_bbox_size: Any,
    means: Any,
    stds: Any,
    scale_factors: Any,
    log_ratio_range: Any,
) -> tuple[Any, ...]:
    logits = as_levels('cls_scores', cls_scores, 'score maps')
    like = logits[0]
    coder = coder_numbers(
        as_numbers('means', means, 4),
        as_numbers('stds', stds, 4),
        as_numbers('log_ratio_range', log_ratio_range, 2),
    )
    if isinstance(img_shapes, Tensor) and not can_read(img_shapes):
        listed, rows = [], frame_rows(like, img_shapes, scale_factors, clip=True)
    else:
        listed, rows = frames(img_shapes, scale_factors, like.shape[0] if like.ndim else 0), None
    return (
        logits,
        as_levels('bbox_preds', bbox_preds),
        [table.packed(like) for table in as_tables(tables)],
        listed,
        coder,
        as_limit('nms_pre', nms_pre),
        as_limit('max_per_img', max_per_img),
        check_fraction('iou_threshold', iou_threshold),
        check_threshold('min_bbox_size', min_bbox_size),
        rows,
    )


def asap_nms(
    boxes: Array,
    scores: Array,
    anchor_ids: Array,
    tables: NeighborTable | Sequence[NeighborTable],
    map_sizes: Sequence[int] | Sequence[Sequence[int]],
    iou_threshold: float = 0.7,
    max_num: int = -1,
) -> tuple[Array, Array]:
    """NMS in which a box competes only with the boxes of its anchor's neighbours.

    Args:
        boxes, scores: (N, 4) and (N,), tensors or numpy arrays.
        anchor_ids: (N,) the anchor of each box. Boxes of anchors that strided placement leaves
            out are dropped.
        tables, map_sizes: one level's table and (H, W), or a list of each.
        iou_threshold: a kept neighbour suppresses above this IoU.
        max_num: boxes to keep. 0 or less: all.

    Returns:
        (K, 5) boxes with their scores, best first, and their (K,) indices.
    """
    corners = as_tensor('boxes', boxes, width=4)
    ranks = one_per_box('scores', scores, corners)
    result = _asap_nms(
        corners,
        corners,
        ranks,
        one_per_box('anchor_ids', anchor_ids, corners),
        [table.packed(corners) for table in as_tables(tables)],
        _sides([map_sizes] if isinstance(tables, NeighborTable) else map_sizes),
        check_fraction('iou_threshold', iou_threshold),
        as_limit('max_num', max_num),
    )
    return as_given(result, boxes, corners, ranks)


def _sides(map_sizes: Any) -> list[int]:
    try:
        return [as_whole('map_sizes', side) for size in map_sizes for side in size]
    except TypeError:
        raise InputError(f'map_sizes is {map_sizes!r}: pass an (H, W) for each table.') from None


def _fake_proposals(
    logits: Sequence[Tensor],
    deltas: Any,
    tables: Any,
    frames: Any,
    coder: Any,
    nms_pre: int,
    max_per_img: int,
    *rest: Any,
) -> tuple[Tensor, ...]:
    like, batch = logits[0], logits[0].shape[0]
    candidates = sum(padded_size(math.prod(level.shape[1:]), nms_pre) for level in logits)
    shape = batch, padded_size(candidates, max_per_img)
    return floats(like, *shape, 4), floats(like, *shape), longs(like, *shape), longs(like, batch)


def _fake_work(logits: Sequence[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    return *_fake_proposals(logits, *rest)[:3], longs(logits[0], logits[0].shape[0], 2)


def _fake_asap(boxes: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return fake_survivors(boxes, boxes.shape[0], max_num=rest[-1])


def _check_table() -> Tensor:
    """Its third template is strided."""
    halves = torch.tensor([[16, 16], [20, 12], [40, 40]], dtype=torch.float32)
    return neighbor_table(torch.cat([-halves, halves], 1), 8, 0.3, strided_above=8).packed(halves)


def _proposal_cases() -> Iterator[tuple[Any, ...]]:
    samples = Samples()
    logits = [samples.scores(2, 3, 40, 64) + 8, (samples.scores(2, 3, 16, 20) + 8).half()]
    deltas = [samples.uniform(2, 12, *maps.shape[2:]) * 0.4 - 0.2 for maps in logits]
    clips, coder = [0, 500, 300, 1, 1, 0, 400, 320, 0.5, 2], [0] * 4 + [1] * 4 + [4]
    yield logits, deltas, [_check_table()] * 2, clips, coder, 1100, 900, 0.5, 0


def _asap_cases() -> Iterator[tuple[Any, ...]]:
    samples, anchor_ids = Samples(), torch.arange(1200) % 300
    yield samples.boxes(1200), samples.scores(1200), anchor_ids, [_check_table()], [10, 10], 0.3, -1


_rpn_proposals = declare('rpn_proposals', _fake_proposals, _proposal_cases)
_rpn_work = declare('rpn_work', _fake_work)
_asap_nms = declare('asap_nms', _fake_asap, _asap_cases)
