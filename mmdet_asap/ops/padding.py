"""The compiled ops' padded results: their shapes, for fake kernels, and cutting the padding off.

A result's size follows from the op's arguments, and a count says how many of its rows are real.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_tracing

_SLACK = 16  # rows of padding that are not worth a copy


def padded_size(size: Any, limit: int) -> Any:
    """The rows of a result. A limit of 0 or less is none."""
    return torch.sym_min(size, limit) if limit > 0 else size


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def longs(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int64)


def fake_nms(boxes: Tensor, max_num: int, candidates: Any = None, **_: Any) -> tuple[Tensor, ...]:
    """An NMS op's empty boxes with scores, indices and count. By default, a box is a candidate."""
    rows = padded_size(boxes.shape[0] if candidates is None else candidates, max_num)
    return floats(boxes, rows, 5), longs(boxes, rows), longs(boxes)


def fake_batch(like: Tensor, batch: int, candidates: Any, limit: int) -> tuple[Tensor, ...]:
    """A batch's empty boxes, scores, labels or anchors, and counts."""
    shape = batch, padded_size(candidates, limit)
    return floats(like, *shape, 4), floats(like, *shape), longs(like, *shape), longs(like, batch)


def is_mostly_padding(rows: int, kept: int) -> bool:
    """Whether the real rows should be copied. A view holds all rows in memory, and pickles them."""
    return rows > 2 * kept + _SLACK


def trim(result: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Cuts an NMS op's result to its (K, 5) boxes with their scores, and their (K,) indices."""
    dets, indices, count = result
    if is_tracing():  # a trace follows a tensor, and would take a number for a constant
        return dets[:count], indices[:count]
    kept, rows = count.item(), indices.shape[0]
    if isinstance(kept, torch.SymInt):  # under torch.export, which needs its bounds
        torch._check(kept >= 0)
        torch._check(kept <= rows)
        return dets.narrow(0, 0, kept), indices.narrow(0, 0, kept)
    if kept == rows:
        return dets, indices
    if is_mostly_padding(rows, kept):
        return dets.narrow_copy(0, 0, kept), indices.narrow_copy(0, 0, kept)
    return dets.resize_(kept, 5), indices.resize_(kept)  # a third of a slice's time
