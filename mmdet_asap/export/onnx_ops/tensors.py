"""Short forms of the ONNX operators that the translations use most."""

from typing import Any

import numpy as np
from onnxscript import ir
from onnxscript import opset18 as op

OPSET = 18
ABSENT = -1e30  # the score of padding; finite, so that arithmetic on it makes no NaN
FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64

Value = Any  # a tensor of the graph


def floats(numbers: Any) -> Value:
    return op.Constant(value=ir.tensor(np.array(numbers, np.float32)))


def longs(numbers: Any) -> Value:
    return op.Constant(value=ir.tensor(np.array(numbers, np.int64)))


def length(tensor: Value, axis: int) -> Value:
    """(1,) the size along an axis."""
    return op.Shape(tensor, start=axis, end=axis + 1)


def part(tensor: Value, start: int, end: int, axis: int = -1) -> Value:
    return op.Slice(tensor, [start], [end], [axis])


def by_image(tensor: Value) -> Value:
    return op.Reshape(tensor, [0, -1])


def divide(numbers: Value, divisor: Value) -> tuple[Value, Value]:
    quotient = op.Div(numbers, divisor)
    return quotient, op.Sub(numbers, op.Mul(quotient, divisor))


def only(passing: Value, scores: Value) -> Value:
    """Replaces the scores that do not pass by `ABSENT`."""
    return op.Where(passing, scores, floats(ABSENT))


def is_present(scores: Value) -> Value:
    return op.Greater(scores, floats(ABSENT))


def count(present: Value) -> Value:
    """How many of each row of (B, N) bool are true."""
    return op.ReduceSum(op.Cast(present, to=INT64), [1], keepdims=0)


def at_most(size: Value, limit: int) -> Value:
    """Caps a size at `limit`. 0 or less is no limit."""
    return op.Min(size, longs([limit])) if limit > 0 else size


def best(scores: Value, limit: int) -> tuple[Value, Value]:
    """Top-k of (B, N) scores: values and indices. k is the most in any image, and at least 1."""
    most = op.ReduceMax(count(is_present(scores)), keepdims=1)
    return op.TopK(scores, op.Max(at_most(most, limit), longs([1])), axis=1)


def rows(table: Value, places: Value) -> Value:
    """(B, K, D) from a (B, N, D) table and (B, K) places."""
    return op.GatherND(table, op.Unsqueeze(places, [2]), batch_dims=1)
