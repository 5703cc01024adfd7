"""How much of a reference's result another result holds too."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

SAME_IOU = 0.75
_TOLERANCE = 0.02  # pixels; two decoders differ by rounding
_CHUNK = 1024  # rows a pass, which keeps the memory linear


def agreement(result: Tensor, reference: Tensor) -> float:
    """The share, in percent, of the longer of two results that the other holds too.

    A result is (K,) indices, or (K, D) rows such as boxes with their labels.
    """
    shorter, longer = sorted((result.cpu(), reference.cpu()), key=len)
    if not len(shorter):
        return 0.0 if len(longer) else 100.0
    if longer.ndim == 1:
        shared = torch.isin(longer, shorter)
    else:
        distances = (
            torch.cdist(own.float(), shorter.float(), p=torch.inf) for own in longer.split(_CHUNK)
        )
        shared = torch.cat([own.amin(1) <= _TOLERANCE for own in distances])
    return 100 * min(int(shared.sum()), len(shorter)) / len(longer)


def match(shapes: Any, others: Any, least_iou: float) -> np.ndarray:
    """Pairs (K, 4) boxes, or lists of RLE masks, one to one and the best IoU first.

    Returns the IoU of each of `shapes` with its partner, or 0 if it has none.
    """
    from pycocotools.mask import iou

    best, taken = np.zeros(len(shapes)), set()
    if len(shapes) and len(others):
        if not isinstance(shapes, list):
            shapes, others = (np.hstack([b[:, :2], b[:, 2:] - b[:, :2]]) for b in (shapes, others))
        ious = iou(shapes, others, [0] * len(others))
        for row, column in sorted(
            np.argwhere(ious >= least_iou).tolist(), key=lambda at: -ious[at[0], at[1]]
        ):
            if not best[row] and column not in taken:
                best[row] = ious[row, column]
                taken.add(column)
    return best


def shared_detections(rows: Any, reference: Any, *, masks: Sequence[Any] = ()) -> int:
    """How many (K, 6) detections have a partner of their label in `reference`, at `SAME_IOU`.

    With `masks`, the RLEs of both, the IoU is that of the masks. Equal shapes always pair off.
    """
    both = np.asarray(rows, float), np.asarray(reference, float)
    count = 0
    for label in np.unique(both[0][:, 5]):
        places = [np.flatnonzero(own[:, 5] == label) for own in both]
        if masks:
            from pycocotools.mask import area

            shapes = [[own[i] for i in at] for own, at in zip(masks, places, strict=True)]
            count += min(sum(not area(mask) for mask in own) for own in shapes)
        else:
            # The margin lets a box that clipping has flattened match itself.
            shapes = [
                own[at, :4] + [-0.5, -0.5, 0.5, 0.5] for own, at in zip(both, places, strict=True)
            ]
        count += int(np.count_nonzero(match(shapes[0], shapes[1], SAME_IOU)))
    return count
