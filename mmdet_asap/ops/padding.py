"""A compiled op's results have a size that follows from its arguments, and a count of real rows."""

from typing import Any

import torch
from torch import Tensor

_SLACK = 16  # rows of padding that are not worth a copy


def padded_size(size: Any, limit: int) -> Any:
    """The rows of a result, for fake kernels. A limit of 0 or less is none."""
    return torch.sym_min(size, limit) if limit > 0 else size


def is_mostly_padding(rows: int, kept: int) -> bool:
    """Whether the real rows should be copied. A view holds all rows in memory, and pickles them."""
    return rows > 2 * kept + _SLACK


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def longs(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int64)
