"""The CPU ops of `layers`: a checksum of weights, Winograd's convolution, and quantisation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .padding import longs
from .runtime.dispatch import declare

_STRIP = 16  # as in cpu/winograd.h
# Transforms one axis of a 3 x 3 kernel, for the points 0, 1, -1, 2, -2 and infinity.
_KERNEL_TRANSFORM = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
# For oneDNN's name of each activation: the kernel's number for it, and its default arguments.
_ACTIVATIONS = {
    'none': (0, -math.inf, math.inf),
    'relu': (0, 0.0, math.inf),
    'hardtanh': (0, -1.0, 1.0),
    'leaky_relu': (1, 0.01, 0.0),
    'swish': (2, 0.0, 0.0),
    'hardswish': (3, 0.0, 0.0),
}


class WinogradWeights(NamedTuple):
    weights: Tensor  # (strips, 36, C, 16), four times the size of the kernels
    bias: Tensor
    channels: int


def winograd_weights(weight: Tensor, bias: Tensor | None) -> WinogradWeights:
    """Transforms (K, C, 3, 3) kernels, and their (K,) bias, for `winograd`."""
    axis = weight.new_tensor(_KERNEL_TRANSFORM) / 24
    count, padding = len(weight), -len(weight) % _STRIP
    strips = F.pad(weight.flatten(2), (0, 0, 0, 0, 0, padding)).unflatten(0, (-1, _STRIP))
    packed = torch.kron(axis, axis) @ strips.permute(0, 3, 2, 1).flatten(2).contiguous()
    bias = weight.new_zeros(count) if bias is None else bias
    shape = -1, 36, weight.shape[1], _STRIP
    return WinogradWeights(packed.contiguous().view(shape), F.pad(bias, (0, padding)), count)


def winograd(
    x: Tensor,
    packed: WinogradWeights,
    activation: str = 'none',
    scalars: Sequence[float] = (),
    shortcut: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Convolves fp32 maps with 3 x 3 kernels, at stride 1 and padding 1, in a quarter of the work.

    It adds the bias and any `shortcut`, and then applies the activation, given by oneDNN's name
    and scalars. The result is channels-last. It goes into `out`, which may be `shortcut` itself.
    """
    layout = torch.channels_last
    if out is None:
        shape = len(x), packed.channels, *x.shape[2:]
        out = torch.empty(shape, dtype=torch.float32, device=x.device, memory_format=layout)
    number, *defaults = _ACTIVATIONS[activation]
    low, high = *scalars, *defaults[len(scalars) :]
    _winograd_into(
        out=out,
        x=x.contiguous(memory_format=layout),
        weights=packed.weights,
        bias=packed.bias,
        shortcut=None if shortcut is None else shortcut.contiguous(memory_format=layout),
        activation=number,
        low=low,
        high=high,
    )
    return out


def quantize(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (N, D) bytes for fp32 rows, with (N,) scales and zero points from each row's range.

    A value is about `(byte - zero_point) * scale`, and 0 is exact. A row with a value that is not
    finite gets the scale NaN.
    """
    return _quantize(x=rows.contiguous())


def checksum(tensors: Sequence[Tensor]) -> int:
    """Returns a 64-bit hash of the tensors' bits, dtypes, shapes, layouts and order.

    It reads the memory, so it sees writes that `Tensor._version` misses, as through `.data`. One
    changed bit always changes it, and any other change all but certainly. It is not cryptographic.
    A tensor with gaps or repeats in memory, such as an expanded one, is hashed as its clone.
    """
    return int(_checksum(tensors=tensors)) if tensors else 0


def _fake_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scales = x.new_empty(x.shape[0], dtype=torch.float32)
    zero_points = x.new_empty(x.shape[0], dtype=torch.int32)
    return x.new_empty(x.shape, dtype=torch.uint8), scales, zero_points


def _fake_winograd(**arguments: Any) -> None:
    return None


_checksum = declare('checksum', lambda tensors: longs(tensors[0]))
_quantize = declare('quantize', _fake_quantize)
_winograd_into = declare('winograd_into', _fake_winograd)
