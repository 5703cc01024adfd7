"""int8 on a CPU with VNNI or AMX, through oneDNN. It needs no calibration.

A weight has a scale for each output channel. Each picture's map, or each row that a linear layer
gets, is quantised by its own range as it comes, so no result depends on the rest of the batch.
Maps are fp32 between layers, and the layers that would gain nothing run as under `fp32`.
"""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.layers import quantize
from .backend import Conv, ConvNormAct, finish
from .bf16 import cpu_flags
from .fp32 import OneDNN, PackedConv, folded
from .tensors import NotFinite, large_zeros

_FLAGS = {'avx512_vnni', 'avx_vnni', 'amx_int8'}
# Quantising costs two passes over a map, so each value must feed this many products.
_LEAST_PRODUCTS = 128
_LEAST_CHANNELS = 64


@functools.cache
def has_int8(device: torch.device | str) -> bool:
    """Tells whether the device has instructions that sum bytes' products without saturating."""
    is_possible = torch.device(device).type == 'cpu' and torch.__version__ >= '2.8'
    if not (is_possible and torch.backends.mkldnn.is_available() and _FLAGS & cpu_flags()):
        return False
    # oneDNN may have been held to older instructions, with ONEDNN_MAX_CPU_ISA.
    ones = torch.ones(64, 64, dtype=torch.float32, device='cpu')
    with torch.no_grad():
        return abs(float(Int8Linear(ones, None)(ones).min()) - 64) < 0.1


class OneDNNInt8(OneDNN):
    @staticmethod
    def runs_on(device: torch.device) -> bool:
        return has_int8(device)

    def conv(self, layer: ConvNormAct) -> Conv:
        (outputs, inputs, *kernel), (stride, _, _, groups) = layer.weight.shape, layer.geometry
        products = outputs * math.prod(kernel) / math.prod(stride)
        gains = groups == 1 and inputs >= _LEAST_CHANNELS and products >= _LEAST_PRODUCTS
        return Int8Conv(layer) if gains else super().conv(layer)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
        return Int8Linear(weight, bias) if min(weight.shape) >= _LEAST_PRODUCTS else None


def _quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns signed bytes, and the scale of each output channel."""
    scales = (weight.flatten(1).abs().amax(1) / 127).clamp(min=1e-20)
    values = weight / scales.view(-1, *[1] * (weight.dim() - 1))
    return values.round_().to(torch.int8), scales


class Int8Conv(PackedConv):
    def __init__(self, layer: ConvNormAct) -> None:
        super().__init__(layer, torch.float32)
        # oneDNN packs the weights in another way for maps that have negative values.
        self.packs: dict[bool, tuple] = {}

    def __call__(self, x: Tensor, shortcut: Tensor | None = None, inplace: bool = False) -> Tensor:
        if x.dim() != 4 or not x.numel():
            return super().__call__(x, shortcut, inplace)
        pixels = x.float().permute(0, 2, 3, 1)
        values, scales, zero_points = quantize(pixels.reshape(len(x), -1))
        if not math.isfinite(scales.sum()):
            raise NotFinite
        maps = values.view(pixels.shape).permute(0, 3, 1, 2).split(1)
        pictures = list(zip(maps, scales.tolist(), zero_points.tolist(), strict=True))
        name, scalars, activation = self.layer.activation
        if self.can_add and (shortcut is None or inplace):
            onto = large_zeros(self.shape(x), self.dtype) if shortcut is None else shortcut.float()
            if onto is not None:
                onto = onto.contiguous(memory_format=torch.channels_last)
                for picture, own in zip(pictures, onto.split(1), strict=True):
                    given = self._arguments(*picture)
                    rest = 1.0, 0, 'sum', None, name, [], ''
                    torch.ops.onednn.qconv2d_pointwise.binary(*given[:6], own, *given[6:], *rest)
                return onto
        is_fused = shortcut is None and name != 'leaky_relu'
        rest = (name, list(scalars), '') if is_fused else ('none', [], '')
        convolve = torch.ops.onednn.qconv_pointwise.default
        results = [convolve(*self._arguments(*picture), *rest) for picture in pictures]
        y = results[0] if len(results) == 1 else torch.cat(results)
        return y if is_fused else finish(y, shortcut, activation)

    def _arguments(self, x: Tensor, scale: float, zero_point: int) -> tuple:
        """Returns the ops' arguments, up to the type of their result."""
        if bool(zero_point) not in self.packs:
            weight, bias = folded(self.layer, self.dtype)
            weight, scales = _quantized(weight)
            geometry = self.layer.geometry
            packed = torch.ops.onednn.qconv_prepack(
                weight, scales, scale, zero_point, *geometry, x.shape
            )
            zeros = torch.zeros_like(scales, dtype=torch.int64)
            self.packs[bool(zero_point)] = packed, scales, zeros, bias, *geometry, 1.0, 0, self.dtype
        return x, scale, zero_point, *self.packs[bool(zero_point)]


class Int8Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias
        self.pack: tuple | None = None

    def __call__(self, input: Tensor) -> Tensor:
        if not input.numel():
            return F.linear(input, self.weight, self.bias)
        values, scales, zero_points = quantize(input.float().reshape(-1, input.shape[-1]))
        if self.pack is None:
            weight, own = _quantized(self.weight.detach())
            packed = torch.ops.onednn.qlinear_prepack(weight, values.shape)
            zeros = torch.zeros_like(own, dtype=torch.int64)
            self.pack = (packed, own, zeros), weight.sum(1) * own
        operands, sums = self.pack
        # The op takes one scale and zero point for all rows, so each row's own follow it.
        rest = None, 1.0, 0, torch.float32, 'none', [], ''
        y = torch.ops.onednn.qlinear_pointwise.default(values, 1.0, 0, *operands, *rest)
        y = y.addr_(zero_points.float(), sums, alpha=-1).mul_(scales[:, None])
        return (y if self.bias is None else y.add_(self.bias)).view(*input.shape[:-1], -1)
