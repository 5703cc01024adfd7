"""An NMS op's padded result, in the form that mmcv gives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_tracing

from .padding import floats, is_mostly_padding, longs, padded_size
from .rule import Rule


def fake_survivors(like: Tensor, candidates: int, max_num: int) -> tuple[Tensor, ...]:
    rows = padded_size(candidates, max_num)
    return floats(like, rows, 5), longs(like, rows), longs(like)


def trim(result: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """The (K, 5) boxes with their scores, and their (K,) indices."""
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


def as_given(
    result: Sequence[Tensor], given: Any, boxes: Tensor, scores: Tensor, rule: Rule | None = None
) -> tuple[Any, Any]:
    """`trim`, as numpy arrays unless the boxes were `given` as a tensor, and with any gradient."""
    dets, indices = trim(result)
    if not isinstance(given, Tensor):
        return dets.numpy(), indices.numpy()
    if wants_gradient(boxes, scores):
        dets = with_gradient(dets, boxes[indices], scores[indices], rule)
    return dets, indices


def wants_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def with_gradient(dets: Tensor, boxes: Tensor, scores: Tensor, rule: Rule | None) -> Tensor:
    """Gradients reach the kept boxes unless they are merged, and their scores unless decayed."""
    kept_boxes = dets[:, :4] if rule and rule.merges else boxes.float()
    kept_scores = dets[:, 4] if rule and rule.is_soft else scores.float()
    return torch.cat([kept_boxes, kept_scores[:, None]], dim=1)
