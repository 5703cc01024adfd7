"""`ops.paste_masks` in numpy, for where there is no torch."""

import numpy as np


def paste(
    masks: np.ndarray, boxes: np.ndarray, size: tuple[int, int], threshold: float
) -> np.ndarray:
    """(K, height, width) bool, from (K, h, w) probabilities and (K, 4) corners."""
    result = np.zeros((len(masks), *size), bool)
    for whole, mask, (x1, y1, x2, y2) in zip(result, masks, boxes, strict=True):
        rows, down = _weights(y1, y2, size[0], mask.shape[0])
        columns, across = _weights(x1, x2, size[1], mask.shape[1])
        whole[rows, columns] = down @ mask @ across.T >= threshold
    return result


def _weights(low: float, high: float, pixels: int, cells: int) -> tuple[slice, np.ndarray]:
    """The pixels within one of a box along a side, and their bilinear weights on a mask's cells."""
    first, end = np.clip([np.floor(low) - 1, np.ceil(high) + 1], 0, pixels).astype(int)
    centres = np.arange(first, end) + 0.5
    shares = (centres - low) / (high - low) if high != low else np.full_like(centres, 0.5)
    distances = np.abs(shares[:, None] * cells - 0.5 - np.arange(cells))
    return slice(first, end), (1 - distances).clip(min=0).astype(np.float32)
