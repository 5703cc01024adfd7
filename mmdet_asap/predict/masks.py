"""Masks without torch: pasting a file's box masks, and work on COCO's run-length encoding (RLE)."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..errors import InputError

Size = tuple[int, int]  # (height, width)
RLE = dict[str, Any]  # {'size': [height, width], 'counts': bytes}, as pycocotools has it

_MOST_BYTES = 16 << 30  # of pixel masks, as in ops.paste_masks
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


def decode(masks: Sequence[RLE], size: Size) -> np.ndarray:
    """(K, height, width) bool. Only the pages that hold a mask's box take memory."""
    try:
        if len(masks) * size[0] * size[1] > _MOST_BYTES:
            raise MemoryError
        result = np.zeros((len(masks), *size), bool)
    except MemoryError:
        raise InputError(
            f'{len(masks)} masks of {size[1]} x {size[0]} pixels are past the free memory or the '
            "limit of 16 GiB. Give masks='rle'."
        ) from None
    for whole, mask in zip(result, masks, strict=True):
        box, pixels = crop(mask)
        whole[box] = pixels
    return result


def crop(mask: RLE) -> tuple[tuple[slice, slice], np.ndarray]:
    """The rows and columns that a mask spans, and its bool pixels there."""
    columns, starts, ends = _runs(mask)
    if not len(columns):
        return np.s_[:0, :0], np.zeros((0, 0), bool)
    top, bottom, left, right = starts.min(), ends.max(), columns[0], columns[-1] + 1
    flips = np.zeros((bottom - top + 1, right - left), bool)
    flips[starts - top, columns - left] = True
    flips[ends - top, columns - left] ^= True
    return np.s_[top:bottom, left:right], np.logical_xor.accumulate(flips, out=flips)[:-1]


def fit_masks(masks: Any, size: Size) -> Any:
    """Pads pixels or RLEs to the picture's size: RTMDet-Ins can fall a pixel or two short."""
    if isinstance(masks, list):
        return [
            own if tuple(own['size']) == size else place([(own, (0, 0, *own['size'][::-1]))], size)
            for own in masks
        ]
    if masks.shape[1:] == size:
        return masks
    return np.pad(masks, [(0, 0), (0, size[0] - masks.shape[1]), (0, size[1] - masks.shape[2])])


def place(parts: Iterable[tuple[RLE, Any]], size: Size) -> RLE:
    """The RLE of the union of smaller masks, each stretched over its (x1, y1, x2, y2) window."""
    spans = []
    for part, (x1, y1, x2, y2) in parts:
        (height, width), (columns, starts, ends) = part['size'], _runs(part)
        lefts, rights = (x1 + own * (x2 - x1) // width for own in (columns, columns + 1))
        rows = y1 + np.stack([starts, ends]) * (y2 - y1) // height
        run, columns = _ranges(lefts, rights)
        spans.append(columns * size[0] + rows[:, run])
    starts, ends = np.sort(np.concatenate(spans, 1))
    apart = starts[1:] > ends[:-1]
    return _from_edges(np.r_[starts[:1], starts[1:][apart], ends[:-1][apart], ends[-1:]], size)


def _runs(mask: RLE) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The column, the first row and the end row of each vertical run of set pixels."""
    height, edges = mask['size'][0], np.cumsum(_counts(mask['counts']))
    starts, ends = edges[:-1:2], edges[1::2]
    # A run that goes on at the top of the next column is cut there.
    run, columns = _ranges(starts // height, (ends - 1) // height + 1)
    tops = columns * height
    return columns, (starts[run] - tops).clip(min=0), (ends[run] - tops).clip(max=height)


def _ranges(firsts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the numbers of all these ranges in turn: the range that each is of, and the number."""
    lengths = ends - firsts
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return owners, np.arange(len(owners)) + (ends - np.cumsum(lengths))[owners]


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
