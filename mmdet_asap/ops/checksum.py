"""A hash of a list of CPU tensors, which tells whether a model's weights have changed."""

from collections.abc import Sequence

from torch import Tensor

from ..errors import InputError
from .padding import longs
from .runtime.dispatch import declare


def checksum(tensors: Sequence[Tensor]) -> int:
    """Returns a 64-bit hash of the tensors' bits, dtypes, shapes, layouts and order.

    It reads the memory, so it sees writes that `Tensor._version` misses, as through `.data`. One
    changed bit always changes it, and any other change all but certainly. It is not cryptographic.
    A tensor with gaps or repeats in memory, such as an expanded one, is hashed as its clone.
    """
    if not tensors:
        return 0
    result = _checksum(tensors=tensors)
    if not result.is_cpu:  # cheaper than asking each tensor
        _check_devices(tensors)
    return int(result)


def _check_devices(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_cpu:
            raise InputError(f'checksum got a tensor on {tensor.device}: pass CPU tensors.')


def _fake(tensors: Sequence[Tensor]) -> Tensor:
    _check_devices(tensors)
    return longs(tensors[0])


_checksum = declare('checksum', _fake)
