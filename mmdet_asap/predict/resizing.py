"""Turns a picture into an exported graph's input, as its config's test pipeline did."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

Pair = tuple[int, int]  # (height, width)

_ONE = 2048  # OpenCV's weights have 11 bits
_GREY = np.array([3735, 19235, 9798], np.int32)  # its weights for blue, green and red, in 15 bits


class Resized(NamedTuple):
    pixels: np.ndarray  # (H, W, channels), with the picture at the top left
    size: Pair  # of the resized picture, with the pipeline's padding
    scale: tuple[float, float]  # (x, y) factors from the original


@dataclass(frozen=True)
class ResizeRule:
    """How a picture is resized and padded.

    Attributes:
        scale: the size to resize to. None: the picture's own, times `factor`.
        fit: how a picture is brought to `scale`. 'stretch' gives that size, 'inside' keeps the
            shape, and 'sides' also turns `scale` to suit the picture.
        pad_value: the pipeline's own padding, in BGR, which counts as picture. None: it has none.
        pad_to, pad_multiple: that padding makes a square, or a size, and then a multiple.
        multiple: the model then pads to a multiple of this, which does not count as picture.
        size: the only size that the graph takes. None: any.
        factor: for the height and the width.
        grey: the graph takes one channel, and not BGR.
        floats: it takes float32 pixels, which are resized without rounding, and not uint8.
    """

    scale: Pair | None
    fit: Literal['stretch', 'inside', 'sides']
    pad_value: tuple[int, int, int] | None = None
    pad_to: Literal['square'] | Pair | None = None
    pad_multiple: int = 1
    multiple: int = 1
    size: Pair | None = None
    factor: tuple[float, float] = 1, 1
    grey: bool = False
    floats: bool = False

    @property
    def input_multiple(self) -> int:
        """What divides both sides of every input. The model's padding can undo the pipeline's."""
        return self.multiple if self.pad_multiple % self.multiple else self.pad_multiple

    @property
    def size_step(self) -> int:
        """What must divide both sides of a fixed `size`, so that neither padding exceeds it."""
        return math.lcm(self.multiple, self.pad_multiple)

    def sizes(self, height: int, width: int) -> tuple[Pair, Pair, Pair]:
        """A picture's size once resized, with the pipeline's padding, and as the graph's input."""
        rows, columns = self.scale or (
            max(int(side * factor + 0.5), 1)
            for side, factor in zip((height, width), self.factor, strict=True)
        )
        if self.fit == 'sides':
            rows, columns = sorted((rows, columns), reverse=height > width)
        if self.fit != 'stretch':
            factor = min(rows / height, columns / width)
            rows, columns = (max(int(side * factor + 0.5), 1) for side in (height, width))
        least = (max(rows, columns),) * 2 if self.pad_to == 'square' else self.pad_to or (0, 0)
        padded = _rounded_up((max(rows, least[0]), max(columns, least[1])), self.pad_multiple)
        fixed = self.size and (self.size[0], self.size[1])
        return (rows, columns), padded, fixed or _rounded_up(padded, self.multiple)

    def apply(self, picture: np.ndarray) -> Resized:
        height, width = picture.shape[:2]
        (rows, columns), padded, whole = self.sizes(height, width)
        if self.grey:
            picture = (picture @ _GREY + (1 << 14) >> 15).astype(np.uint8)[:, :, None]
        channels = picture.shape[2]
        pixels = np.zeros((*whole, channels), np.float32 if self.floats else np.uint8)
        if self.pad_value is not None:
            pixels[:] = np.tile(np.array(self.pad_value[:channels], pixels.dtype), (whole[1], 1))
        if self.floats:
            wide = interpolate(picture.swapaxes(0, 1), columns).swapaxes(0, 1)
            pixels[:rows, :columns] = interpolate(wide, rows)
        else:
            pixels[:rows, :columns] = resize(picture, (rows, columns))
        return Resized(pixels, padded, (columns / width, rows / height))


def _rounded_up(size: Pair, multiple: int) -> Pair:
    return size[0] + -size[0] % multiple, size[1] + -size[1] % multiple


def resize(picture: np.ndarray, size: Pair) -> np.ndarray:
    """`cv2.resize` in numpy, to the bit: other rounding would move the detections."""
    if picture.shape[:2] == size:
        return picture
    top, bottom, down = _neighbours(picture.shape[0], size[0])
    left, right, across = _neighbours(picture.shape[1], size[1])
    across[left == right] = 0
    used, places = np.unique([top, bottom], return_inverse=True)
    rows, depth = picture[used].reshape(len(used), -1), picture.shape[2]

    def columns(cells: np.ndarray, shares: np.ndarray) -> np.ndarray:
        channels = (depth * cells[:, None] + np.arange(depth)).ravel()
        return rows.take(channels, 1) * _weights(shares).repeat(depth)

    wide = columns(left, 1 - across) + columns(right, across) >> 4
    upper, lower = (wide[own] for own in places.reshape(2, -1))
    for part, shares in ((upper, 1 - down), (lower, down)):
        part *= _weights(shares)[:, None]
        part >>= 16
    return (upper + lower + 2 >> 2).astype(np.uint8).reshape(*size, depth)


def interpolate(array: np.ndarray, length: int) -> np.ndarray:
    """Resizes the first axis linearly, in float32, as OpenCV and torch do."""
    before, after, shares = _neighbours(len(array), length)
    shares = shares.reshape(-1, *[1] * (array.ndim - 1))
    return array[before] * (1 - shares) + array[after] * shares


def _neighbours(old: int, new: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each new pixel along a side, the old ones before and after it, and the second's share."""
    places = ((np.arange(new) + 0.5) * (old / new) - 0.5).astype(np.float32)
    before = np.floor(places)
    cells = before.astype(np.intp)
    return cells.clip(0, old - 1), (cells + 1).clip(0, old - 1), places - before


def _weights(shares: np.ndarray) -> np.ndarray:
    return np.rint(shares * _ONE).astype(np.int32)
