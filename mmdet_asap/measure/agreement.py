"""How much of a reference's result a rival gives too."""

import torch
from torch import Tensor

_TOLERANCE = 0.02  # pixels; two decoders differ by rounding
_CHUNK = 1024  # rows a pass, which keeps the memory linear
SAME_IOU = 0.75


def find_twins(boxes: Tensor, reference: Tensor) -> Tensor:
    """For each row of `boxes`, the row of `reference` that equals it but for rounding, or -1."""
    if not len(boxes) or not len(reference):
        return boxes.new_full((len(boxes),), -1, dtype=torch.long)
    twins = []
    for chunk in boxes.split(_CHUNK):
        distances, rows = torch.cdist(chunk.float(), reference.float(), p=torch.inf).min(1)
        twins.append(torch.where(distances <= _TOLERANCE, rows, -1))
    return torch.cat(twins)


def agreement(result: Tensor, reference: Tensor) -> float:
    """The share, in percent, of the longer of two results that the other holds too.

    A result is (K,) indices, or (K, D) rows such as boxes with their labels.
    """
    shorter, longer = sorted((result.cpu(), reference.cpu()), key=len)
    if not len(longer):
        return 100.0
    shared = torch.isin(longer, shorter) if longer.ndim == 1 else find_twins(longer, shorter) >= 0
    return 100 * min(int(shared.sum()), len(shorter)) / len(longer)


def _ious(boxes: Tensor, others: Tensor) -> Tensor:
    """The tables of whole detectors use this file, and need no MMDetection."""
    starts = torch.maximum(boxes[:, None, :2], others[:, :2])
    shared = (torch.minimum(boxes[:, None, 2:], others[:, 2:]) - starts).clamp(min=0).prod(2)
    first, second = ((own[:, 2:] - own[:, :2]).prod(1) for own in (boxes, others))
    return shared / (first[:, None] + second - shared).clamp(min=1e-6)


def match(boxes: Tensor, others: Tensor, least_iou: float) -> Tensor:
    """Pairs boxes one to one, the best IoU first. Gives each box's IoU, or 0 for no partner."""
    pairs: list[tuple[float, int, int]] = []
    for first in range(0, len(boxes), _CHUNK):
        ious = _ious(boxes[first : first + _CHUNK], others)
        rows, columns = (ious >= least_iou).nonzero().T
        found = (-ious[rows, columns], rows + first, columns)
        pairs += zip(*(part.tolist() for part in found), strict=True)
    best, taken = [0.0] * len(boxes), set()
    for negative_iou, row, column in sorted(pairs):
        if not best[row] and column not in taken:
            best[row] = -negative_iou
            taken.add(column)
    return torch.tensor(best)


def shared_detections(rows: Tensor, reference: Tensor) -> int:
    """How many (K, 6) detections have a partner of their label in `reference`, at `SAME_IOU`."""
    # The margin lets a box that clipping has flattened match itself.
    grown = [own[:, :4] + own.new_tensor([-0.5, -0.5, 0.5, 0.5]) for own in (rows, reference)]
    labels = rows[:, 5], reference[:, 5]
    return sum(
        int(match(grown[0][labels[0] == c], grown[1][labels[1] == c], SAME_IOU).count_nonzero())
        for c in labels[0].unique()
    )
