"""The fused CPU ops that torch.compile calls, on channels-last maps."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from .pages import large_empty

ACTIVATIONS = {type(None): 'none', nn.ReLU: 'relu', nn.SiLU: 'swish', nn.Hardswish: 'hardswish'}

# Before oneDNN 3.4, a channels-last kernel is built from freed memory if torch's cache of
# descriptors outlasts oneDNN's cache of kernels. With one entry, each layer displaces the last.
_IS_SOUND = torch.__version__ >= '2.4' or os.environ.get('LRU_CACHE_CAPACITY') == '1'
UNSOUND = (
    'on a CPU, torch before 2.4 can crash or go wrong on channels-last maps. '
    'Upgrade it, or start Python with LRU_CACHE_CAPACITY=1'
)


def is_unsound(device: torch.device) -> bool:
    """Whether the device's layers must be left as in stock."""
    return not _IS_SOUND and device.type == 'cpu'


def takes(device: torch.device, dtype: torch.dtype) -> bool:
    mkldnn = torch.backends.mkldnn
    if not (device.type == 'cpu' and mkldnn.is_available() and mkldnn.enabled):
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32


def convolve(
    conv: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str = 'none',
    onto: Tensor | None = None,
) -> Tensor:
    """`conv` gives the geometry. The result is added `onto` a map in place, then activated."""
    geometry = {key: getattr(conv, key) for key in ('padding', 'stride', 'dilation')}
    # The order of the arguments differs between versions of torch.
    operands = {'X': x, 'W': weight, 'B': bias, 'groups': conv.groups, **geometry}
    if onto is None and activation in ('none', 'relu') and conv.groups == 1:
        axes = zip(x.shape[2:], conv.weight.shape[2:], *geometry.values(), strict=True)
        size = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, pad, step, gap in axes]
        # These ops have no `out`, so the way to choose their memory is to add onto zeros.
        onto = large_empty((len(x), *size, len(conv.weight)), x.dtype)
        onto = None if onto is None else onto.zero_().permute(0, 3, 1, 2)
    if onto is None:
        return torch.ops.mkldnn._convolution_pointwise.default(
            **operands, attr=activation, scalars=[], algorithm=''
        )
    return torch.ops.mkldnn._convolution_pointwise_.binary(
        other=onto,
        **operands,
        binary_attr='add',
        alpha=None,
        unary_attr=None if activation == 'none' else activation,
        unary_scalars=[],
        unary_algorithm=None,
    )


def pack(layer: Any, weight: Tensor, x: Tensor) -> Tensor:
    """The weight in the order that suits inputs like `x`. Any other input is right with it too."""
    if isinstance(layer, nn.Linear):
        return torch.ops.mkldnn._reorder_linear_weight(weight, x.shape[:-1].numel())
    geometry = layer.padding, layer.stride, layer.dilation, layer.groups
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, x.shape)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, 'none', [], '')
