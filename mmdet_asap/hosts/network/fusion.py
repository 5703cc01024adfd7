"""Runs a convolution with the norm, sum and activation after it as one channels-last call.

The norm is folded into a temporary weight on every call, so nothing can be stale. Pairs are never
guessed: only a `forward` that is known to pass one layer's output to the next alone is replaced.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmdet_asap.hosts.network import onednn_takes
from mmdet_asap.hosts.network.parts import is_fusing
from mmdet_asap.hosts.network.tensors import autocast_type, convert
from mmdet_asap.hosts.swap import stock_class, swap

_ONEDNN_ACTIVATIONS = {nn.ReLU: 'relu', nn.SiLU: 'swish', nn.Hardswish: 'hardswish'}


class Unit(NamedTuple):
    """Layers that run one after another. Any that cannot be fused is called as it is."""

    conv: Any
    norm: Any = None
    activation: Any = None

    def __call__(self, x: Tensor, shortcut: Tensor | None = None, spare: bool = False) -> Tensor:
        """`shortcut` is added before the activation. If it is `spare`, it may be overwritten."""
        conv, norm, activation = self
        if not (is_plain_conv(conv) and x.dim() == 4 and x.numel()):
            return _finish(conv(x), norm, shortcut, activation)
        dtype = autocast_type(x.device) or conv.weight.dtype
        x = convert(x, dtype, torch.channels_last)
        if self.folds and not norm.training:
            weight, bias, norm = *_fold(conv, norm, dtype), None
        else:
            weight = convert(conv.weight, dtype, torch.channels_last)
            bias = None if conv.bias is None else conv.bias.to(dtype)
        if norm is not None or x.device.type != 'cpu' or not onednn_takes(dtype):
            y = F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
            return _finish(y, norm, shortcut, activation)

        fused = None if is_watched(activation) else _ONEDNN_ACTIVATIONS.get(type(activation))
        geometry = {key: getattr(conv, key) for key in ('padding', 'stride', 'dilation', 'groups')}
        operands = {'X': x, 'W': weight, 'B': bias, **geometry}
        if shortcut is not None and spare and fused == 'relu':
            # Writing over the shortcut saves two passes, and the page faults of a new map.
            return torch.ops.mkldnn._convolution_pointwise_.binary(
                other=convert(shortcut, dtype, torch.channels_last),
                **operands,
                binary_attr='add',
                alpha=None,
                unary_attr=fused,
                unary_scalars=[],
                unary_algorithm=None,
            )
        if shortcut is not None:
            fused = None
        y = torch.ops.mkldnn._convolution_pointwise.default(
            **operands, attr=fused or 'none', scalars=[], algorithm=''
        )
        return _finish(y, None, shortcut, None if fused else activation)

    @property
    def folds(self) -> bool:
        """Whether the norm is folded in eval mode."""
        return is_plain_conv(self.conv) and is_batch_norm(self.norm) and not is_watched(self.norm)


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
            return last(y, x, spare)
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
            elif is_open and type(layer) in _ONEDNN_ACTIVATIONS:
                steps[-1] = steps[-1]._replace(activation=layer)
            else:
                steps.append(Unit(layer) if is_plain_conv(layer) else layer)
        return steps


def fuse_blocks(part: nn.Module, blocks: dict[type, type]) -> None:
    """Gives each module the mixin of the class in `blocks` that it runs as, and fuses chains."""
    for module in part.modules():
        for kind, mixin in {nn.Sequential: FusedSequential, **blocks}.items():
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


def is_plain_conv(layer: Any) -> bool:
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


def _fold(conv: Any, norm: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    exact = torch.promote_types(dtype, torch.float32)
    scale = (norm.running_var.to(exact) + norm.eps).rsqrt_()
    if norm.weight is not None:
        scale *= norm.weight
    bias = scale * (-norm.running_mean if conv.bias is None else conv.bias - norm.running_mean)
    if norm.bias is not None:
        bias += norm.bias
    weight = torch.empty_like(conv.weight, dtype=dtype, memory_format=torch.channels_last)
    return torch.mul(conv.weight, scale.view(-1, 1, 1, 1), out=weight), bias.to(dtype)


def _finish(y: Tensor, norm: Any, shortcut: Tensor | None, activation: Any) -> Tensor:
    if norm is not None:
        y = norm(y)
    if shortcut is not None:
        y += shortcut
    return y if activation is None else activation(y)
