"""The detections of a head that predicts one box for each query, as DETR does. It needs no NMS."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ..ops.detections import Detections


@dataclass(frozen=True)
class QuerySettings:
    """The settings of `query_detections`.

    Attributes:
        activation: 'sigmoid' ranks every pair of query and class. 'softmax' ranks each query's best
            class, but for the last channel, which is the background's.
        limit: for each image. None: the number of queries.
    """

    activation: Literal['sigmoid', 'softmax']
    limit: int | None = 100


def query_detections(
    logits: Tensor, boxes: Tensor, image_sizes: Any, settings: QuerySettings, scales: Any = None
) -> Detections:
    """Returns each image's best detections, in fp32 at least.

    Args:
        logits: (B, R, C), for R queries.
        boxes: (B, R, 4) centres and sides, as fractions of the image's.
        image_sizes: (B, 2) heights and widths, to which the boxes are clipped.
        scales: (B, 2) the (x, y) factors that the boxes are then divided by.
    """
    dtype = torch.promote_types(boxes.dtype, torch.float32)
    logits, (_, queries, classes) = logits.to(dtype), logits.shape
    limit = queries if settings.limit is None else settings.limit
    if settings.activation == 'sigmoid':
        scores, pairs = logits.sigmoid().flatten(1).topk(min(limit, queries * classes))
        rows, labels = pairs // classes, pairs % classes
    else:
        scores, labels = logits.softmax(2)[:, :, :-1].max(2)
        scores, rows = scores.topk(min(limit, queries))
        labels = labels.gather(1, rows)
    centres, sides = boxes.to(dtype).gather(1, rows[:, :, None].expand(-1, -1, 4)).split(2, 2)
    extents = _for_corners(image_sizes, centres).flip(2)
    corners = torch.cat([centres - sides / 2, centres + sides / 2], 2) * extents
    corners = corners.clamp(min=0).minimum(extents)
    if scales is not None:
        corners = corners / _for_corners(scales, centres)
    return Detections(corners, scores, labels, rows.new_full(rows.shape[:1], rows.shape[1]))


def _for_corners(pairs: Any, like: Tensor) -> Tensor:
    """Returns (B, 1, 4), with each image's pair twice."""
    pairs = pairs.to(like) if isinstance(pairs, Tensor) else like.new_tensor(pairs)
    return pairs.repeat(1, 2)[:, None]
