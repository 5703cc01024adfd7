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


def fit_masks(masks: Any, size: Size) -> Any:
    """Pads pixels or RLEs to the picture's size: RTMDet-Ins can fall a pixel or two short."""
    if isinstance(masks, list):
        return [own if tuple(own['size']) == size else place([(own, 0, 0)], size) for own in masks]
    missing = [(0, whole - own) for whole, own in zip(size, masks.shape[1:], strict=True)]
    return (
        masks
        if masks.shape[1:] == size
        else np.pad(masks[:, : size[0], : size[1]], [(0, 0), *missing])
    )


def place(parts: Iterable[tuple[RLE, int, int]], size: Size) -> RLE:
    """The RLE of the union of smaller masks, each given with the (top, left) at which it lies."""
    from pycocotools.mask import merge

    wholes = []
    for part, top, left in parts:
        columns, starts, ends = runs(part)
        offsets = (columns + left) * size[0] + top
        wholes.append(_from_edges(np.concatenate([starts + offsets, ends + offsets]), size))
    return wholes[0] if len(wholes) == 1 else dict(merge(wholes))


def runs(mask: RLE) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The column, the first row and the end row of each vertical run of set pixels."""
    height, edges = mask['size'][0], np.cumsum(_counts(mask['counts']))
    starts, ends = edges[:-1:2], edges[1::2]
    # A run that goes on at the top of the next column is cut there.
    firsts, spans = starts // height, (ends - 1) // height - starts // height + 1
    run = np.repeat(np.arange(len(spans)), spans)
    columns = firsts[run] + np.arange(len(run)) - (np.cumsum(spans) - spans)[run]
    tops = columns * height
    return columns, (starts[run] - tops).clip(min=0), (ends[run] - tops).clip(max=height)


def _counts(text: bytes) -> np.ndarray:
    """The run lengths in an RLE's text. pycocotools decodes it only to a full-size mask."""
    # Each character holds five bits of a signed number, lowest first, and a bit for "more follows".
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    lasts = np.flatnonzero(codes < 32)
    lengths = np.diff(lasts, prepend=-1)
    firsts = lasts - lengths + 1
    shifts = 5 * (np.arange(len(codes)) - np.repeat(firsts, lengths))
    counts = np.add.reduceat((codes & 31) << shifts, firsts) - (codes[lasts] >> 4 << 5 * lengths)
    for first in (1, 2):  # From the fourth on, a number is the difference from two places back.
        counts[first::2] = np.cumsum(counts[first::2])
    return counts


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
