"""Packs images' detections into the batches that rescoring networks take.

Shapes: B images, D detections in all, N detections in the fullest image of a group.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmdet_asap.coco.arrays import Annotations, Detections
from mmdet_asap.coco.overlaps import ranges

# Pairs of detections in one group: its (B, N, N) tensors then stay in the CPU's cache.
PAIRS_PER_GROUP = 1 << 17


class Batch(NamedTuple):
    """Detections end to end: by image, then by falling score."""

    boxes: Tensor  # (D, 4) x, y, w, h over the image's size
    scores: Tensor  # (D,)
    labels: Tensor  # (D,)
    counts: Tensor  # (B,)
    sizes: Tensor  # (B, 2) width, height


def make_batch(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, counts: np.ndarray, sizes: np.ndarray
) -> Batch:
    """Normalises (x, y, w, h) boxes by their image's size. A negative side becomes 0."""
    boxes = boxes / np.tile(sizes, 2).repeat(counts, axis=0)
    boxes[:, 2:] = boxes[:, 2:].clip(min=0)
    return Batch(
        boxes=torch.as_tensor(boxes, dtype=torch.float32),
        scores=torch.as_tensor(scores.clip(0, 1), dtype=torch.float32),
        labels=torch.as_tensor(labels, dtype=torch.int64),
        counts=torch.as_tensor(counts, dtype=torch.int64),
        sizes=torch.as_tensor(sizes, dtype=torch.float32),
    )


def gather(
    detections: Detections, truth: Annotations, images: Sequence[int] | np.ndarray
) -> tuple[Batch, np.ndarray]:
    """The batch of these images, and the rows of `detections` that it holds."""
    images = np.asarray(images)
    starts = detections.starts[images]
    counts = detections.starts[images + 1] - starts
    rows = ranges(starts, counts)
    columns = detections.boxes[rows], detections.scores[rows], detections.labels[rows]
    return make_batch(*columns, counts, truth.sizes[images]), rows


def padded_groups(counts: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Groups images of like size, so that little work is spent on padding.

    Yields (B, N) rows of the batch, and the (B, N) mask of those that are not padding.
    """
    starts = counts.cumsum(0) - counts
    counts, images = counts.sort(descending=True, stable=True)
    sizes = [size for size in counts.tolist() if size]
    first = 0
    while first < len(sizes):
        width, last = sizes[first], first + 1
        limit = min(len(sizes), first + PAIRS_PER_GROUP // width**2)
        while last < limit and 2 * sizes[last] + 16 > width:
            last += 1
        places = torch.arange(width, device=counts.device)
        mask = places < counts[first:last, None]
        yield starts[images[first:last], None] + places * mask, mask
        first = last
