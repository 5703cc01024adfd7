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
from .fp32 import OneDNN, PackedConv, folded, is_usual
from .tensors import large_map, met_nan

_FLAGS = {'avx512_vnni', 'avx_vnni', 'amx_int8'}
# Quantising costs two passes over a map, so each value must feed this many products.
_LEAST_PRODUCTS = 128
# Narrower layers wait for memory, so they gain little. They also add most to the error.
_LEAST_CHANNELS = 128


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
        gains = min(weight.shape) >= _LEAST_PRODUCTS
        return Int8Linear(weight, bias) if gains else super().linear(weight, bias)


def _quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns signed bytes, and the scale of each output channel."""
    scales = (weight.flatten(1).abs().amax(1) / 127).clamp(min=1e-20)
    values = weight / scales.view(-1, *[1] * (weight.dim() - 1))
    return values.round_().to(torch.int8), scales


class Int8Conv(PackedConv):
    """Runs a 1 x 1 convolution as a matrix product, whose op alone can add onto a map in place."""

    def __init__(self, layer: ConvNormAct) -> None:
        super().__init__(layer, torch.float32)
        self.is_product = layer.weight.shape[2:] == (1, 1) and layer.geometry.padding == (0, 0)

    def __call__(self, x: Tensor, shortcut: Tensor | None = None, inplace: bool = False) -> Tensor:
        if not is_usual(x):
            return super().__call__(x, shortcut, inplace)
        down, across = self.layer.geometry.stride if self.is_product else (1, 1)
        pixels = x[:, :, ::down, ::across].float().permute(0, 2, 3, 1)
        values, scales, zero_points = quantize(pixels.reshape(len(x), -1))
        if not math.isfinite(scales.sum()):
            met_nan.set(True)
            return super().__call__(x, shortcut, inplace)
        maps = values.view(pixels.shape).split(1)
        pictures = list(zip(maps, scales.tolist(), zero_points.tolist(), strict=True))
        name, scalars, activation = self.layer.activation
        if self.is_product and self.can_add and (shortcut is None or inplace):
            onto = large_map(self.shape(x), self.dtype, True) if shortcut is None else shortcut
            if onto is not None:
                onto = onto.float().contiguous(memory_format=torch.channels_last)
                for picture, own in zip(pictures, onto.permute(0, 2, 3, 1), strict=True):
                    self._add_onto_rows(own.flatten(0, 1), *picture)
                return onto
        is_fused = shortcut is None and name != 'leaky_relu'
        fused = (name, list(scalars), '') if is_fused else ('none', [], '')
        results = [self._convolve(*picture, fused) for picture in pictures]
        y = results[0] if len(results) == 1 else torch.cat(results)
        return y if is_fused else finish(y, shortcut, activation)

    def _convolve(self, x: Tensor, scale: float, zero_point: int, activation: tuple) -> Tensor:
        """Takes one picture's (1, H, W, C) bytes."""
        packed, rest = self._packed(x, zero_point), (1.0, 0, self.dtype, *activation)
        if self.is_product:
            y = torch.ops.onednn.qlinear_pointwise.default(x, scale, zero_point, *packed, *rest)
            return y.permute(0, 3, 1, 2)
        operands = x.permute(0, 3, 1, 2), scale, zero_point, *packed, *self.layer.geometry
        return torch.ops.onednn.qconv_pointwise.default(*operands, *rest)

    def _add_onto_rows(self, rows: Tensor, x: Tensor, scale: float, zero_point: int) -> None:
        *weight, bias = self._packed(x, zero_point)
        operands = x.flatten(0, 2), scale, zero_point, *weight, rows, bias
        rest: tuple = 1.0, 0, self.dtype, 1.0, 0, 'sum', 1.0, self.layer.activation.name, [], ''
        torch.ops.onednn.qlinear_pointwise.binary(*operands, *rest)

    def _packed(self, x: Tensor, zero_point: int) -> tuple:
        """Returns the weight, its scales and zero points, and the bias."""
        # oneDNN packs a convolution's weights in another way for maps with negative values.
        in_blocks = self.is_product or self.suits_packing(x)
        key = in_blocks, bool(zero_point) and in_blocks and not self.is_product
        if key not in self.packs:
            weight, bias = folded(self.layer, self.dtype)
            weight, scales = _quantized(weight)
            if self.is_product:
                packed = torch.ops.onednn.qlinear_prepack(weight.flatten(1), x.flatten(0, 2).shape)
            elif not in_blocks:
                packed = weight.to_mkldnn()
            else:
                geometry = *self.layer.geometry, x.permute(0, 3, 1, 2).shape
                packed = torch.ops.onednn.qconv_prepack(weight, scales, 1.0, zero_point, *geometry)
            self.packs[key] = packed, scales, torch.zeros_like(scales, dtype=torch.int64), bias
        return self.packs[key]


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
        rest: tuple = None, 1.0, 0, torch.float32, 'none', [], ''
        y = torch.ops.onednn.qlinear_pointwise.default(values, 1.0, 0, *operands, *rest)
        y = y.addr_(zero_points.float(), sums, alpha=-1).mul_(scales[:, None])
        return (y if self.bias is None else y.add_(self.bias)).view(*input.shape[:-1], -1)
