"""fp32 on a CPU: our Winograd op, and the fused oneDNN ops that torch.compile calls."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import fuse_conv_bn_weights

from ..ops.layers import WinogradWeights, winograd, winograd_weights
from ..ops.runtime.toolchain import instruction_set
from .backend import Activation, Backend, Conv, ConvNormAct, finish
from .tensors import are_finite, large_map, met_nan

# torch's own fp32 product is as fast for a linear layer with fewer weights, or for fewer products.
_LEAST_WEIGHTS, _LEAST_PRODUCTS = 1 << 13, 1 << 22

# Before oneDNN 3.4, a channels-last kernel is built from freed memory if torch's cache of
# descriptors outlasts oneDNN's cache of kernels. With one entry, each layer displaces the last.
_IS_SOUND = torch.__version__ >= '2.4' or os.environ.get('LRU_CACHE_CAPACITY') == '1'
UNSOUND = (
    'torch before 2.4 can crash or go wrong on channels-last maps on a CPU. '
    'Upgrade it, or start Python with LRU_CACHE_CAPACITY=1'
)


def is_unsound(device: torch.device) -> bool:
    """Tells whether the device's layers must be left as in stock."""
    return not _IS_SOUND and device.type == 'cpu'


def has_onednn(weight: Tensor) -> bool:
    mkldnn = torch.backends.mkldnn
    is_fp32 = weight.is_cpu and weight.dtype == torch.float32
    return bool(is_fp32 and mkldnn.is_available() and mkldnn.enabled)


def folded(layer: ConvNormAct, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Returns the convolution's weight and bias, with its norm folded into them."""
    weight, bias = layer.weight, layer.bias
    if layer.norm is not None:
        weight, bias = fuse_conv_bn_weights(weight, bias, *layer.norm)
    return weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype)


def is_usual(x: Tensor) -> bool:
    """Tells whether a packed op suits this input: a batch of maps, with values and without NaN."""
    return x.dim() == 4 and x.numel() > 0 and not met_nan.get()


class OneDNN(Backend):
    dtype, hides_nan = torch.float32, True

    @staticmethod
    def runs_on(device: torch.device) -> bool:
        return True

    def conv(self, layer: ConvNormAct) -> Conv:
        outputs, inputs, *kernel = layer.weight.shape
        suits = kernel == [3, 3] and layer.geometry == ((1, 1), (1, 1), (1, 1), 1)
        # Without wide vectors it has not been measured against oneDNN.
        if suits and inputs >= 12 and outputs >= 16 and instruction_set() != 'portable':
            return WinogradConv(layer)
        return PackedConv(layer, self.dtype)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
        return PackedLinear(weight, bias, self.dtype) if weight.numel() >= _LEAST_WEIGHTS else None


class PackedConv:
    """A convolution, norm and activation as one op.

    The best order of the weights depends on the map's size, so the first call packs them. Threads
    that race to do so get equal results.
    """

    def __init__(self, layer: ConvNormAct, dtype: torch.dtype) -> None:
        self.layer, self.dtype = layer, dtype
        self.packs: dict[Any, tuple] = {}  # the op's weights, by `suits_packing`
        self.packed_for: torch.Size | None = None
        # For another size of map oneDNN may reorder the weights. That is quick from blocks of a
        # power of two or from no blocks, but a hundred times slower from blocks of 48 channels.
        # Under AVX2 it takes such blocks for some widths of map, whatever the number of channels.
        is_power = (len(layer.weight) // layer.geometry.groups).bit_count() == 1
        self.reorders_quickly = is_power and instruction_set() == 'avx512'
        self.activation = layer.activation.name, list(layer.activation.scalars), ''
        # The op that adds onto a map has no other activations.
        self.can_add = layer.activation.name in ('none', 'relu')

    def __call__(self, x: Tensor, shortcut: Tensor | None = None, inplace: bool = False) -> Tensor:
        if x.dtype is not self.dtype:
            x = x.to(self.dtype)
        if not is_usual(x):
            weight, bias = folded(self.layer, self.dtype)
            y = F.conv2d(x, weight, bias, *self.layer.geometry)
            return finish(y, shortcut, self.layer.activation.call)
        suits = self.suits_packing(x)
        operands = self.packs.get(suits) or self._pack(x, suits)
        convolve = torch.ops.mkldnn._convolution_pointwise.default
        if shortcut is None:
            # These ops have no `out`, so the way to choose their memory is to add onto zeros.
            zeros = large_map(self.shape(x), self.dtype, zeroed=True) if self.can_add else None
            if zeros is None:
                return convolve(x, *operands, *self.activation)
            return self._add_onto(zeros, x, operands)
        if inplace and self.can_add:
            onto = shortcut.to(self.dtype).contiguous(memory_format=torch.channels_last)
            return self._add_onto(onto, x, operands)
        y = convolve(x, *operands, 'none', [], '')
        return finish(y, shortcut, self.layer.activation.call)

    def suits_packing(self, x: Tensor) -> bool:
        """Tells whether this map should get the packed weights, and not plain ones."""
        if self.packed_for is None:
            self.packed_for = x.shape
        return self.reorders_quickly or x.shape == self.packed_for

    def _pack(self, x: Tensor, in_blocks: bool) -> tuple:
        """Returns the weight, the bias and the geometry."""
        weight, bias = folded(self.layer, self.dtype)
        stride, padding, dilation, groups = self.layer.geometry
        geometry = padding, stride, dilation, groups
        if in_blocks:
            weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, x.shape)
        else:
            weight = weight.contiguous(memory_format=torch.channels_last)
        self.packs[in_blocks] = weight, bias, *geometry
        return self.packs[in_blocks]

    def shape(self, x: Tensor) -> tuple[int, int, int, int]:
        """Returns the shape of the result."""
        (batch, _, height, width), (channels, _, rows, columns) = x.shape, self.layer.weight.shape
        stride, padding, dilation, _ = self.layer.geometry
        height = (height + 2 * padding[0] - dilation[0] * (rows - 1) - 1) // stride[0] + 1
        width = (width + 2 * padding[1] - dilation[1] * (columns - 1) - 1) // stride[1] + 1
        return batch, channels, height, width

    def _add_onto(self, onto: Tensor, x: Tensor, operands: tuple) -> Tensor:
        name = self.layer.activation.name
        # By keyword, as the order differs between versions of torch.
        return torch.ops.mkldnn._convolution_pointwise_.binary(
            other=onto,
            X=x.contiguous(memory_format=torch.channels_last),
            W=operands[0],
            B=operands[1],
            **self.layer.geometry._asdict(),
            binary_attr='add',
            alpha=None,
            unary_attr=None if name == 'none' else name,
            unary_scalars=[],
            unary_algorithm=None,
        )


class WinogradConv(PackedConv):
    """Uses Winograd's method on the maps where it is faster. Shapes decide, so results repeat."""

    def __init__(self, layer: ConvNormAct) -> None:
        super().__init__(layer, torch.float32)
        self.weights: WinogradWeights | None = None

    def __call__(self, x: Tensor, shortcut: Tensor | None = None, inplace: bool = False) -> Tensor:
        if not is_usual(x) or not _gains_from_winograd(*x.shape):
            return super().__call__(x, shortcut, inplace)
        if self.weights is None:
            self.weights = winograd_weights(*folded(self.layer, self.dtype))
        if shortcut is not None:
            shortcut = shortcut.float().contiguous(memory_format=torch.channels_last)
        out = shortcut if inplace and shortcut is not None else large_map(self.shape(x), self.dtype)
        return winograd(x.float(), self.weights, *self.layer.activation[:2], shortcut, out)


def _gains_from_winograd(batch: int, channels: int, height: int, width: int) -> bool:
    """Its tiles must be half full, and enough to pay for reading four times the weights."""
    tiles = -(-height // 4) * -(-width // 4)
    return height * width >= 8 * tiles and 32 * batch * tiles >= channels


class PackedLinear:
    """torch gives fp32 products to MKL, which is a quarter slower than oneDNN on AMD's CPUs."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight, self.dtype = weight, dtype
        self.bias = None if bias is None else bias.detach().to(dtype)
        self.packed: Tensor | None = None

    def __call__(self, input: Tensor) -> Tensor:
        return self.activated(input, Activation())

    def activated(self, input: Tensor, activation: Activation) -> Tensor:
        """Applies the layer, and then ReLU, the exact GELU or nothing."""
        x, (name, _, call) = input.to(self.dtype), activation
        rows = x.shape[:-1].numel()
        products = max(rows, 8) * self.weight.numel()  # fewer rows take as long as eight
        if not rows or (products < _LEAST_PRODUCTS and self.dtype == torch.float32):
            return finish(F.linear(x, self.weight.to(x), self.bias), None, call)
        if name == 'relu' and (met_nan.get() or not are_finite([x])):
            return finish(self(x), None, call)
        if self.packed is None:
            self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight.detach().to(x), rows)
        multiply = torch.ops.mkldnn._linear_pointwise.default
        return multiply(x, self.packed, self.bias, name, [], 'none' if name == 'gelu' else '')
