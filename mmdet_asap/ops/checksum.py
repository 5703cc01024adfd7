"""A hash of a list of CPU tensors, which tells whether a model's weights have changed."""

from collections.abc import Sequence

from torch import Tensor

from .padding import longs
from .runtime.dispatch import declare


def checksum(tensors: Sequence[Tensor]) -> int:
    """Returns a 64-bit hash of the tensors' bits, dtypes, shapes, layouts and order.

    It reads the memory, so it sees writes that `Tensor._version` misses, as through `.data`. One
    changed bit always changes it, and any other change all but certainly. It is not cryptographic.
    A tensor with gaps or repeats in memory, such as an expanded one, is hashed as its clone.
    """
    return int(_checksum(tensors=tensors)) if tensors else 0


_checksum = declare('checksum', lambda tensors: longs(tensors[0]))
