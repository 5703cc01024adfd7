"""Fused forms of the blocks that every framework has: chains, residual blocks and pooling.

Pairs are never guessed. A norm is folded only where a known `forward` passes a convolution's
output to it alone.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .backend import Activation, Conv
from .fp32 import PackedLinear
from .packing import Fuser, Packer, StockCaller, Unfused
from .tensors import large_map


class Residual:
    """Runs convolutions, and adds the block's input, or `downsample`'s output, in the last."""

    def __init__(self, convs: Sequence[Conv], downsample: Any) -> None:
        *self.convs, self.last = convs
        self.downsample = downsample
        # Code that we do not know may keep a map, which must then not be overwritten.
        steps = [
            step for conv in convs if isinstance(conv, Unfused) for step in vars(conv).values()
        ]
        self.owns_maps = not any(map(has_stock_module, [*steps, downsample]))

    def __call__(self, x: Tensor, inplace: bool = False) -> Tensor:
        y = x
        for conv in self.convs:
            y = conv(y)
        if self.downsample is None:
            return self.last(y, x, inplace and self.owns_maps and y is not x)
        shortcut = self.downsample(x)
        return self.last(y, shortcut, self.owns_maps and _has_weights(self.downsample))


def has_stock_module(twin: Any) -> bool:
    if type(twin) is StockCaller:
        return True
    return isinstance(twin, nn.Module) and any(map(has_stock_module, twin._modules.values()))


def _has_weights(twin: Any) -> bool:
    """A shortcut without weights may return its input, or a view of it."""
    return bool(twin._parameters) or any(map(_has_weights, twin._modules.values()))


def chain(layers: Sequence[Any], packer: Packer) -> Callable[[Any], Any]:
    """Returns one call for twins that run one after another."""
    steps: list[Any] = []
    rest = list(layers)
    while rest:
        layer = rest.pop(0)
        if packer.is_conv(layer):
            norm = rest.pop(0) if rest and packer.is_norm(rest[0]) else None
            activation = rest.pop(0) if rest and packer.activation(rest[0]) else None
            steps.append(packer.conv(layer, norm, activation))
        elif rest and (fused := _activated_linear(layer, rest[0])):
            steps.append(fused)
            del rest[0]
        else:
            steps.append(layer if type(layer) is StockCaller else layer.forward)

    def forward(input: Any) -> Any:
        is_own = False  # whether nothing else holds the map
        for step in steps:
            if type(step) is Residual:
                input, is_own = step(input, is_own), step.owns_maps
            else:
                input, is_own = step(input), False
        return input

    return forward


def _activated_linear(layer: Any, following: Any) -> Callable[[Tensor], Tensor] | None:
    packed, name = (
        vars(layer).get('forward'),
        {nn.ReLU: 'relu', nn.GELU: 'gelu'}.get(type(following)),
    )
    if not (isinstance(packed, PackedLinear) and name):
        return None
    if getattr(following, 'approximate', 'none') != 'none':
        return None
    return partial(packed.activated, activation=Activation(name, call=following.forward))


def max_pool_3x3_s2(input: Tensor) -> Tensor:
    """MaxPool2d(3, 2, 1), without the int64 indices that torch always writes on a CPU."""
    if not (input.is_cpu and input.shape[-1] % 2 == input.shape[-2] % 2 == 0):
        return nn.functional.max_pool2d(input, 3, 2, 1)
    for _ in range(2):  # rows, then columns
        even, odd = input[..., ::2, :], input[..., 1::2, :]
        peaks = torch.maximum(even, odd)
        torch.maximum(peaks[..., 1:, :], odd[..., :-1, :], out=peaks[..., 1:, :])
        input = peaks.mT
    return input


def upsampled(coarse: Tensor, size: Sequence[int]) -> Tensor:
    """Resizes maps by their nearest cells."""
    batch, channels, height, width = coarse.shape
    is_double = coarse.is_cpu and size == (2 * height, 2 * width)
    fine = large_map((batch, channels, *size), coarse.dtype) if is_double else None
    if fine is None:
        return nn.functional.interpolate(coarse, size=size)
    fine.view(batch, channels, height, 2, width, 2).copy_(coarse[:, :, :, None, :, None])
    return fine


def _max_pool(pool: nn.MaxPool2d, packer: Packer) -> Callable[[Tensor], Tensor] | None:
    window = pool.kernel_size, pool.stride, pool.padding, pool.dilation
    return (
        max_pool_3x3_s2
        if window == (3, 2, 1, 1) and not (pool.ceil_mode or pool.return_indices)
        else None
    )


FUSERS: dict[type, Fuser] = {
    nn.Sequential: lambda layers, packer: chain(list(layers._modules.values()), packer),
    nn.MaxPool2d: _max_pool,
}
