"""Finds the priors of a few candidates, and decodes them as core/head.h does."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ops.detections import Coding
from .tensors import FLOAT, Value, by_image, divide, floats, length, longs, op, part


class Priors:
    """(B, N) chosen priors of one level. They are numbered by template and then by cell."""

    def __init__(self, like: Value, numbers: Value) -> None:
        self._width = length(like, 3)
        self._area = op.Mul(length(like, 2), self._width)
        self._template, self._cell = divide(numbers, self._area)

    def by_cell(self, templates: int) -> Value:
        """Their numbers as the op has them: by cell and then by template."""
        return op.Add(op.Mul(self._cell, longs(templates)), self._template)

    def read(self, maps: Value, depth: int) -> Value:
        """(B, N, depth) values of (B, A * depth, ...) maps."""
        planes = op.Mul(op.Unsqueeze(self._template, [2]), longs(depth))
        places = op.Mul(op.Add(planes, longs(range(depth))), self._area)
        places = op.Add(places, op.Unsqueeze(self._cell, [2]))
        values = op.GatherElements(by_image(maps), by_image(places), axis=1)
        return op.Reshape(values, [0, -1, depth])

    def boxes(self, templates: Any, stride: Sequence[float]) -> Value:
        """(B, N, 4), from the level's (A, 4) templates."""
        y, x = (op.Unsqueeze(side, [2]) for side in divide(self._cell, self._width))
        shifts = op.Mul(op.Cast(op.Concat(x, y, x, y, axis=2), to=FLOAT), floats([*stride] * 2))
        return op.Add(op.Gather(floats(np.reshape(templates, (-1, 4))), self._template), shifts)


def from_deltas(priors: Value, codes: Value, coder: Sequence[float]) -> Value:
    """`DeltaXYWHBBoxCoder.decode`. `coder` is 4 means, 4 stds, and the limits of the log size."""
    shift, growth = _halves(op.Add(op.Mul(codes, floats(coder[4:8])), floats(coder[:4])))
    low, high = _halves(priors)
    size = op.Sub(high, low)
    centre = op.Add(_centres(priors), op.Mul(size, shift))
    sides = op.Mul(size, op.Exp(op.Clip(growth, floats(coder[9]), floats(coder[8]))))
    return _around(centre, sides)


def decode(
    coding: int,
    priors: Value,
    codes: Value,
    stride: Sequence[float],
    steps: Value,
    coder: Sequence[float],
) -> Value:
    if coding == Coding.DELTA:
        return from_deltas(priors, codes, coder)
    if coding == Coding.CORNER:
        return op.Mul(codes, floats(stride[0]))
    centre = _centres(priors)
    if coding == Coding.CELL:
        (shift, growth), strides = _halves(codes), floats(stride)
        return _around(op.Add(op.Mul(shift, strides), centre), op.Mul(op.Exp(growth), strides))
    if coding == Coding.DISTRIBUTION:
        shares = op.Softmax(op.Reshape(codes, [0, 0, 4, -1]), axis=3)
        codes = op.Mul(op.ReduceSum(op.Mul(shares, steps), [3], keepdims=0), floats(stride[0]))
    before, after = _halves(codes)
    return op.Concat(op.Sub(centre, before), op.Add(centre, after), axis=2)


def clip_and_scale(boxes: Value, frames: Value) -> Value:
    """`frames` is (B, 5): each image's least coordinate, greatest x and y, and x and y factors."""
    low, high, scale = (
        op.Unsqueeze(op.Gather(frames, columns, axis=1), [1])
        for columns in ([0] * 4, [1, 2] * 2, [3, 4] * 2)
    )
    return op.Mul(op.Min(op.Max(boxes, low), high), scale)


def is_usable(boxes: Value, min_size: float) -> Value:
    """(B, N) whether a box is finite and large enough."""
    low, high = _halves(boxes)
    sides = op.Sub(high, low)
    least = floats(min_size if min_size >= 0 else -np.inf)
    x, y = _columns(op.And(op.Greater(sides, least), op.Less(sides, floats(np.inf))))
    return op.And(x, y)


def for_nms(boxes: Value, offset: int) -> Value:
    """Adds `offset`, and flattens inverted boxes: ONNX's NMS would swap their corners."""
    low, high = _halves(boxes)
    return op.Concat(low, op.Max(op.Add(high, floats(offset)), low), axis=2)


def _columns(pairs: Value) -> list[Value]:
    return [op.Gather(pairs, longs(column), axis=2) for column in (0, 1)]


def _halves(boxes: Value) -> tuple[Value, Value]:
    return part(boxes, 0, 2), part(boxes, 2, 4)


def _centres(boxes: Value) -> Value:
    return op.Mul(op.Add(*_halves(boxes)), floats(0.5))


def _around(centre: Value, sides: Value) -> Value:
    half = op.Mul(sides, floats(0.5))
    return op.Concat(op.Sub(centre, half), op.Add(centre, half), axis=2)
