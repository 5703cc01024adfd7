"""Finishes the masks of a file that gives each as a small map of the whole picture."""

import math
from typing import Any

import numpy as np

from .found import Found
from .masks import encode
from .metadata import Metadata
from .resizing import Pair, interpolate


def finish_masks(found: Found, size: Pair, metadata: Metadata, rle: bool) -> Found:
    """Brings `found.masks`, (K, h, w) floats, to a picture of this size, and thresholds them.

    Only the window of each mask that can pass the threshold is computed.
    """
    boxes, scores, labels, maps = found
    rule, threshold = metadata.whole_masks, metadata.mask_threshold
    assert rule is not None
    resized, padded, whole = metadata.resize.sizes(*size)
    weights = []  # for each side, (the picture's pixels, a map's cells): both resizes in one
    for axis, cells in enumerate(maps.shape[1:]):
        own = np.eye(cells, dtype=np.float32)
        own = interpolate(own, cells * rule.stride if rule.stride else whole[axis])
        if rule.crops:
            own = interpolate(own[: padded[axis]], size[axis])
        else:
            side = 1 - axis if rule.swaps_scales else axis
            scale = resized[side] / size[side]
            own = interpolate(own, math.ceil(len(own) * (1 / scale)))[: size[axis]]
        weights.append(own)

    masks: Any = [] if rle else np.zeros((len(maps), *size), bool)
    for row, cells in enumerate(maps):
        passing = cells > threshold
        (top, down, rows), (left, across, columns) = (
            _window(own, passing.any(1 - axis)) for axis, own in enumerate(weights)
        )
        values = down @ cells[rows, columns] @ across.T
        mask = values > threshold
        if isinstance(masks, list):
            masks.append(encode([(top, left, mask)], size))
        else:
            masks[row, top : top + len(down), left : left + len(across)] = mask
        if rule.scored:
            inside = 1 / (1 + np.exp(-values[mask]))
            scores[row] *= inside.sum() / (len(inside) + 1e-6)
            ys, xs = (np.flatnonzero(mask.any(axis)) for axis in (1, 0))
            if len(inside):
                boxes[row] = left + xs[0], top + ys[0], left + xs[-1] + 1, top + ys[-1] + 1
    return Found(boxes, scores, labels, masks)


def _window(weights: np.ndarray, passing: np.ndarray) -> tuple[int, np.ndarray, slice]:
    """Along one side: the first pixel that reads a passing cell, all such pixels' weights, and
    the cells that they read."""
    pixels = np.flatnonzero(weights @ passing.astype(np.float32))
    if not len(pixels):
        return 0, weights[:0, :0], slice(0)
    own = weights[pixels[0] : pixels[-1] + 1]
    cells = slice(np.flatnonzero(own[0])[0], np.flatnonzero(own[-1])[-1] + 1)
    return int(pixels[0]), own[:, cells], cells
