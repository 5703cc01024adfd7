"""Masks without torch: a file's box masks as pixels or as COCO's run-length encoding (RLE)."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

Size = tuple[int, int]  # (height, width)
RLE = dict[str, Any]  # {'size': [height, width], 'counts': bytes}, as pycocotools has it

_STRIP = 256  # columns that are pasted at a time, which bounds the memory that a large box takes


def paste_masks(
    masks: np.ndarray, boxes: np.ndarray, size: Size, threshold: float, rle: bool = False
) -> np.ndarray | list[RLE]:
    """(K, height, width) bool, or K RLEs, from (K, h, w) probabilities that span their boxes."""
    pasted = (_strips(*pair, size, threshold) for pair in zip(masks, boxes, strict=True))
    if rle:
        return [encode(strips, size) for strips in pasted]
    result = np.zeros((len(masks), *size), bool)
    for whole, strips in zip(result, pasted, strict=True):
        for top, left, strip in strips:
            whole[top : top + strip.shape[0], left : left + strip.shape[1]] = strip
    return result


def encode(strips: Iterable[tuple[int, int, np.ndarray]], size: Size) -> RLE:
    """The RLE of a mask that is empty but for (top, left, bool pixels) strips, left to right."""
    edges = [np.zeros(0, np.int64)]
    for top, left, strip in strips:
        columns, rows = np.nonzero(np.diff(strip.T, prepend=False, append=False))
        edges.append((columns + left) * size[0] + rows + top)
    return _from_edges(np.concatenate(edges), size)


def _from_edges(edges: np.ndarray, size: Size) -> RLE:
    """The RLE of a mask whose pixels, counted down each column in turn, flip at `edges`."""
    from pycocotools.mask import frPyObjects

    places, flips = np.unique(edges, return_counts=True)
    area = size[0] * size[1]
    counts = np.diff(places[(flips % 2 == 1) & (places < area)], prepend=0, append=area)
    return dict(frPyObjects({'size': list(size), 'counts': counts.tolist()}, *size))


def _strips(
    mask: np.ndarray, box: np.ndarray, size: Size, threshold: float
) -> Iterator[tuple[int, int, np.ndarray]]:
    top, down = _weights(box[1], box[3], size[0], mask.shape[0])
    left, across = _weights(box[0], box[2], size[1], mask.shape[1])
    tall = down @ mask
    for first in range(0, len(across), _STRIP):
        yield top, left + first, tall @ across[first : first + _STRIP].T >= threshold


def _weights(low: float, high: float, pixels: int, cells: int) -> tuple[int, np.ndarray]:
    """The first pixel within one of a box's side, and the bilinear weights of all such pixels."""
    first, end = np.clip([np.floor(low) - 1, np.ceil(high) + 1], 0, pixels).astype(int)
    centres = np.arange(first, end) + 0.5
    shares = (centres - low) / (high - low) if high != low else np.full_like(centres, 0.5)
    distances = np.abs(shares[:, None] * cells - 0.5 - np.arange(cells))
    return int(first), (1 - distances).clip(min=0).astype(np.float32)
