"""The proposal stage: from an RPN's raw maps, or from boxes that are already decoded.

Shapes: B images, A templates a cell, H x W cells on a level, N boxes in, K rows out.
Anchors are numbered as in mmdet: by level, row, column, then template.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from .arguments import (
    as_levels,
    as_limit,
    as_tensor,
    as_whole,
    check_fraction,
    check_threshold,
    one_per_box,
)
from .decoding import LOG_RATIO_RANGE, coder_numbers, frames
from .greedy import Array, like_input
from .padding import fake_batch, fake_nms, longs, padded_size
from .runtime.dispatch import can_read, declare
from .runtime.self_check import Samples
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
    _count_work: bool = False,
) -> Proposals:
    """Selects, decodes and suppresses in one compiled call.

    Args:
        cls_scores: for each level, (B, A, H, W) objectness logits.
        bbox_preds: for each level, (B, 4A, H, W) deltas, as for DeltaXYWHBBoxCoder.
        tables: for each level, its `neighbor_table`.
        img_shapes: each image's (height, width), to which its boxes are clipped. None: no clipping.
            A (B, 2) tensor stays on its device, and an input of an exported graph.
        nms_pre: candidates for each level. 0 or less: all.
        max_per_img: proposals for each image. 0 or less: all.
        iou_threshold: a kept neighbour suppresses above this IoU.
        min_bbox_size: width and height must exceed this. Negative: no minimum.
        means, stds: the coder's `target_means` and `target_stds`.
        scale_factors: each image's (x, y) factors, by which its boxes are divided.
        log_ratio_range: the least and the greatest log of a box's side over its anchor's.
        _count_work: for benchmarks. `counts` is then (B, 2): the candidates that the CPU kernel
            reached, and the IoU tests that it made.
    """
    logits = as_levels('cls_scores', cls_scores, 'score maps')
    like, clip = logits[0], img_shapes is not None
    sizes = img_shapes if clip else [None] * (like.shape[0] if like.ndim else 0)
    listed, rows = frames(like, sizes, scale_factors, clip)
    result = (_rpn_work if _count_work else _rpn_proposals)(
        logits=logits,
        deltas=as_levels('bbox_preds', bbox_preds),
        tables=[table.packed(like) for table in as_tables(tables)],
        frames=listed,
        frame_rows=rows,
        coder=coder_numbers(means, stds, log_ratio_range),
        nms_pre=as_limit('nms_pre', nms_pre),
        max_per_img=as_limit('max_per_img', max_per_img),
        iou_threshold=check_fraction('iou_threshold', iou_threshold),
        min_size=check_threshold('min_bbox_size', min_bbox_size),
    )
    return Proposals(*result)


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
    ids = one_per_box('anchor_ids', anchor_ids, corners)
    sides = _sides([map_sizes] if isinstance(tables, NeighborTable) else map_sizes)
    result = _asap_nms(
        boxes=corners,
        scores=ranks,
        anchor_ids=ids,
        tables=[table.packed(corners) for table in as_tables(tables)],
        map_sizes=sides,
        iou_threshold=check_fraction('iou_threshold', iou_threshold),
        max_num=as_limit('max_num', max_num),
    )
    if not corners.is_cpu and can_read(ids):  # the CPU op checks them itself
        result = _check_anchors(result, ids, as_tables(tables), sides)
    return like_input(result, boxes, corners, ranks)


def _check_anchors(result: Any, ids: Any, tables: Any, sides: list[int]) -> tuple[Tensor, ...]:
    """Refuses anchors that do not exist. It fetches the result's count too, to wait only once."""
    dets, indices, count = result
    levels = zip(tables, sides[::2], sides[1::2], strict=True)
    total = sum(len(table.steps) * height * width for table, height, width in levels)
    numbers = torch.stack([count, ((ids < 0) | (ids >= total)).sum()]).cpu()
    if numbers[1]:
        raise InputError(
            f'anchor_ids holds numbers outside the {total} anchors of the maps: check map_sizes '
            'against the tables.'
        )
    return dets, indices, numbers[0]


def _sides(map_sizes: Any) -> list[int]:
    try:
        return [as_whole('map_sizes', side) for size in map_sizes for side in size]
    except TypeError:
        raise InputError(f'map_sizes is {map_sizes!r}: pass an (H, W) for each table.') from None


def _fake_proposals(logits: Any, nms_pre: int, max_per_img: int, **_: Any) -> tuple[Tensor, ...]:
    candidates = sum(padded_size(math.prod(level.shape[1:]), nms_pre) for level in logits)
    return fake_batch(logits[0], logits[0].shape[0], candidates, max_per_img)


def _fake_work(logits: Any, **rest: Any) -> tuple[Tensor, ...]:
    return *_fake_proposals(logits, **rest)[:3], longs(logits[0], logits[0].shape[0], 2)


def _check_table() -> Tensor:
    """A small table for the CUDA check. Its third template is strided."""
    halves = torch.tensor([[16, 16], [20, 12], [40, 40]], dtype=torch.float32)
    return neighbor_table(torch.cat([-halves, halves], 1), 8, 0.3, strided_above=8).packed(halves)


def _proposal_cases() -> Iterator[dict[str, Any]]:
    samples = Samples()
    logits = [samples.scores(2, 3, 40, 64) + 8, (samples.scores(2, 3, 16, 20) + 8).half()]
    deltas = [samples.uniform(2, 12, *maps.shape[2:]) * 0.4 - 0.2 for maps in logits]
    clips, coder = [0, 500, 300, 1, 1, 0, 400, 320, 0.5, 2], [0] * 4 + [1] * 4 + [4]
    case = dict(logits=logits, deltas=deltas, tables=[_check_table()] * 2, coder=coder, min_size=0)
    case.update(nms_pre=1100, max_per_img=900, iou_threshold=0.5)
    yield dict(case, frames=clips, frame_rows=None)


def _asap_cases() -> Iterator[dict[str, Any]]:
    samples, options = Samples(), dict(map_sizes=[10, 10], iou_threshold=0.3, max_num=-1)
    boxes, scores, ids = samples.boxes(1200), samples.scores(1200), torch.arange(1200) % 300
    yield dict(options, boxes=boxes, scores=scores, anchor_ids=ids, tables=[_check_table()])


_rpn_proposals = declare('rpn_proposals', _fake_proposals, _proposal_cases)
_rpn_work = declare('rpn_work', _fake_work)
_asap_nms = declare('asap_nms', fake_nms, _asap_cases)
