"""Runs a convolution with the norm, sum and activation after it as one channels-last call.

Pairs are never guessed: only a `forward` that is known to pass one layer's output to the next
alone is replaced.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..swap import stock_class, swap
from . import onednn, weights
from .parts import is_fusing
from .tensors import autocast_type, convert

_LARGE_WEIGHT = 1 << 19  # values. MKL is as fast as oneDNN on smaller linear layers.


class Unit(NamedTuple):
    """Layers that run one after another. Any that cannot be fused is called as it is."""

    conv: Any
    norm: Any = None
    activation: Any = None

    def __call__(self, x: Tensor, shortcut: Tensor | None = None, spare: bool = False) -> Tensor:
        """`shortcut` is added before the activation. If it is `spare`, it may be overwritten."""
        if is_fusable_conv(self.conv) and x.dim() == 4 and x.numel():
            return self.convolve(x, shortcut, spare)
        return _finish(self.conv(x), self.norm, shortcut, self.activation)

    def convolve(self, x: Tensor, shortcut: Tensor | None = None, spare: bool = False) -> Tensor:
        """Reads the convolution's weights and geometry, whatever its own `forward` does."""
        conv, norm, activation = self
        folded, norm = (norm, None) if can_fold(norm) and not norm.training else (None, norm)
        dtype = autocast_type(x.device) or conv.weight.dtype
        x = convert(x, dtype, torch.channels_last)
        if not onednn.takes(x.device, dtype):
            geometry = conv.stride, conv.padding, conv.dilation, conv.groups
            y = F.conv2d(x, *weights.folded(conv, folded, dtype), *geometry)
            return _finish(y, norm, shortcut, activation)

        weight, bias = weights.for_onednn(conv, folded, x)
        name = None if is_watched(activation) else onednn.ACTIVATIONS.get(type(activation))
        if name and norm is None and shortcut is None:
            return onednn.convolve(conv, x, weight, bias, name)
        if spare and norm is None and shortcut is not None and name in ('none', 'relu'):
            onto = convert(shortcut, dtype, torch.channels_last)
            return onednn.convolve(conv, x, weight, bias, name, onto)
        return _finish(onednn.convolve(conv, x, weight, bias), norm, shortcut, activation)

    @property
    def folds(self) -> bool:
        """Whether the norm is folded in eval mode."""
        return is_fusable_conv(self.conv) and can_fold(self.norm)


class Fused(nn.Module):
    """The base of the mixins whose `forward` runs units."""

    def units(self) -> Sequence[Unit]:
        raise NotImplementedError


class FusedResidual(Fused):
    """A block that runs its units, and adds its input or `downsample`'s output in the last."""

    downsample: Any

    def forward(self, x: Tensor, spare: bool = False) -> Tensor:
        if not self.is_fused():
            return super().forward(x)
        *units, last = self.units()
        y = x
        for unit in units:
            y = unit(y)
        if self.downsample is None:
            return last(y, x, spare and y is not x)
        shortcut = self.downsample(x)
        return last(y, shortcut, spare=shortcut.data_ptr() != x.data_ptr())

    def is_fused(self) -> bool:
        # A hook may keep a map that would be overwritten.
        return is_fusing() and not any(map(is_watched, self.modules()))


class FusedSequential(Fused, nn.Sequential):
    def forward(self, x: Any) -> Any:
        if not is_fusing():
            return super().forward(x)
        spare = False  # whether nothing else holds x
        for step in self._steps():
            if isinstance(step, FusedResidual) and step.is_fused():
                x, spare = step(x, spare), True
            else:
                x, spare = step(x), False
        return x

    def units(self) -> Sequence[Unit]:
        return [step for step in self._steps() if isinstance(step, Unit)]

    def _steps(self) -> list[Any]:
        steps: list[Any] = []
        for layer in self:
            last = steps[-1] if steps else None
            is_open = isinstance(last, Unit) and last.activation is None
            if is_open and is_batch_norm(layer) and steps[-1].norm is None:
                steps[-1] = steps[-1]._replace(norm=layer)
            elif is_open and type(layer) in onednn.ACTIVATIONS:
                steps[-1] = steps[-1]._replace(activation=layer)
            else:
                steps.append(Unit(layer) if is_fusable_conv(layer) else layer)
        return steps


class FusedLinear(nn.Linear):
    """torch gives fp32 products to MKL, which is a quarter slower than oneDNN on AMD's CPUs."""

    def forward(self, input: Tensor) -> Tensor:
        if not (is_fusing() and self.weight.numel() >= _LARGE_WEIGHT and input.numel()):
            return super().forward(input)
        dtype = autocast_type(input.device) or self.weight.dtype
        if not onednn.takes(input.device, dtype):
            return super().forward(input)
        x = input.to(dtype)
        return onednn.linear(x, *weights.for_onednn(self, None, x))


class FusedMaxPool(nn.MaxPool2d):
    """Halves a stem's map without the int64 indices that torch always writes."""

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        if not (
            is_fusing()
            and input.is_cpu
            and window == (3, 2, 1, 1)
            and not (self.ceil_mode or self.return_indices)
            and input.shape[-1] % 2 == input.shape[-2] % 2 == 0
        ):
            return super().forward(input)
        for _ in range(2):  # rows, then columns
            even, odd = input[..., ::2, :], input[..., 1::2, :]
            peaks = torch.maximum(even, odd)
            torch.maximum(peaks[..., 1:, :], odd[..., :-1, :], out=peaks[..., 1:, :])
            input = peaks.mT
        return input


def fuse_blocks(part: nn.Module, blocks: dict[type, type]) -> None:
    """Gives each module the mixin of the class in `blocks` that it runs as, and fuses chains."""
    blocks = {
        nn.Sequential: FusedSequential,
        nn.Linear: FusedLinear,
        nn.MaxPool2d: FusedMaxPool,
        **blocks,
    }
    for module in part.modules():
        for kind, mixin in blocks.items():
            if runs_as(module, kind):
                swap(module, mixin)


def folding_line(model: nn.Module) -> tuple[str, bool]:
    """For the log."""
    units = [unit for m in model.modules() if isinstance(m, Fused) for unit in m.units()]
    folded = len({unit.norm for unit in units if unit.folds})
    norms = sum(map(is_batch_norm, model.modules()))
    return f'network: channels-last, with {folded} of {norms} batch norms folded', False


def runs_as(module: nn.Module, kind: type) -> bool:
    """Whether the module is a `kind` that overrides none of its `forward` methods."""
    stock = stock_class(module)
    return issubclass(stock, kind) and (
        stock is kind
        or all(getattr(stock, n) is getattr(kind, n) for n in dir(kind) if 'forward' in n)
    )


def is_fusable_conv(layer: Any) -> bool:
    return (
        type(layer).forward is nn.Conv2d.forward
        and type(layer)._conv_forward is nn.Conv2d._conv_forward
        and layer.padding_mode == 'zeros'
        and not isinstance(layer.padding, str)
        and not is_watched(layer)
    )


def is_batch_norm(layer: Any) -> bool:
    """One with stored statistics. Each host has a FrozenBatchNorm2d of its own."""
    return getattr(layer, 'running_var', None) is not None and (
        type(layer).forward in (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward)
        or type(layer).__name__ == 'FrozenBatchNorm2d'
    )


def is_watched(layer: nn.Module | None) -> bool:
    """Whether someone expects the layer to be called."""
    return layer is not None and bool(
        layer._forward_hooks or layer._forward_pre_hooks or 'forward' in vars(layer)
    )


def can_fold(norm: Any) -> bool:
    return is_batch_norm(norm) and not is_watched(norm)


def _finish(
    y: Tensor, norm: Any = None, shortcut: Tensor | None = None, activation: Any = None
) -> Tensor:
    if norm is not None:
        y = norm(y)
    if shortcut is not None:
        y += shortcut
    return y if activation is None else activation(y)
