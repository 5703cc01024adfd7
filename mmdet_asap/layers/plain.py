"""Any device and type, in plain torch.

Checking a GPU's weights for changes would wait for it, so nothing is kept: each call folds all the
norms of the part again, in a few ops on their joined tensors.
"""

import functools
import threading
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import Backend, Conv, ConvNormAct, Norm, finish


class Folding(Backend):
    def __init__(self, autocast: torch.dtype | None = None) -> None:
        self.autocast = autocast
        self.groups: dict[Any, list[ConvNormAct]] = defaultdict(list)  # weights that can be joined
        self.call = threading.local()

    def conv(self, layer: ConvNormAct) -> Conv:
        if layer.norm is not None:
            self.groups[layer.weight.shape[1:], layer.weight.dtype].append(layer)
        return functools.partial(_convolve, self.call, layer)

    def begin(self) -> None:
        layers = [layer for group in self.groups.values() for layer in group]
        if not layers:
            return
        scale, bias = _scale_and_bias(layers)
        dtype = self.autocast or layers[0].weight.dtype
        joined = [torch.cat([layer.weight for layer in group]) for group in self.groups.values()]
        torch._foreach_mul_(joined, scale.view(-1, 1, 1, 1).split(list(map(len, joined))))
        weights: list[Tensor] = []
        for whole, group in zip(joined, self.groups.values(), strict=True):
            # A channels-last weight makes the convolution's result so too.
            whole = whole.to(dtype).contiguous(memory_format=torch.channels_last)
            weights += whole.split([len(layer.weight) for layer in group])
        biases = bias.to(dtype).split([len(layer.weight) for layer in layers])
        self.call.folded = dict(
            zip(map(id, layers), zip(weights, biases, strict=True), strict=True)
        )

    def end(self) -> None:
        self.call.folded = None


def _convolve(
    call: Any, layer: ConvNormAct, x: Tensor, shortcut: Tensor | None = None, inplace: bool = False
) -> Tensor:
    weight, bias = (layer.weight, layer.bias) if layer.norm is None else call.folded[id(layer)]
    return finish(F.conv2d(x, weight, bias, *layer.geometry), shortcut, layer.activation.call)


def _scale_and_bias(layers: list[ConvNormAct]) -> tuple[Tensor, Tensor]:
    """Returns what the norms multiply by and add, for the channels of all layers in a row."""
    norms: list[Norm] = [layer.norm for layer in layers if layer.norm is not None]

    def joined(vectors: list[Any], absent: float = 0) -> Any:
        if all(vector is None for vector in vectors):
            return absent
        pairs = zip(vectors, norms, strict=True)
        whole = torch.cat([torch.full_like(n.mean, absent) if v is None else v for v, n in pairs])
        return whole.to(torch.promote_types(whole.dtype, torch.float32))

    variances = torch._foreach_add([norm.var for norm in norms], [norm.eps for norm in norms])
    scale = joined(list(variances)).rsqrt_().mul_(joined([norm.weight for norm in norms], 1))
    shift = joined([layer.bias for layer in layers]) - joined([norm.mean for norm in norms])
    return scale, shift.mul_(scale).add_(joined([norm.bias for norm in norms]))
