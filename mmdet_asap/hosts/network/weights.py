"""A layer's weight and bias as its fused call takes them. The layer's own are never changed."""

import functools
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from . import onednn
from .tensors import without_autocast

Operands = tuple[Tensor, Tensor | None]


class _Entry(NamedTuple):
    settings: tuple
    digest: Tensor
    operands: Operands


_kept: WeakKeyDictionary[nn.Module, _Entry] = WeakKeyDictionary()


def folded(layer: Any, norm: Any, dtype: torch.dtype) -> Operands:
    """With the batch norm that follows the layer, if one is given."""
    weight, bias = layer.weight, layer.bias
    if norm is not None:
        exact = torch.promote_types(weight.dtype, torch.float32)
        scale = (norm.running_var.to(exact) + norm.eps).rsqrt_()
        if norm.weight is not None:
            scale *= norm.weight
        weight = weight * scale.view(-1, 1, 1, 1)
        bias = scale * (-norm.running_mean if bias is None else bias - norm.running_mean)
        if norm.bias is not None:
            bias += norm.bias
    weight = weight.to(dtype)  # two passes are faster here than one that does both
    layout = torch.channels_last if weight.dim() == 4 else torch.contiguous_format
    return weight.contiguous(memory_format=layout), None if bias is None else bias.to(dtype)


def for_onednn(layer: Any, norm: Any, x: Tensor) -> Operands:
    """A bf16 form of fp32 weights is kept. An fp32 one would double their memory, to save 1%."""
    if (layer.weight.dtype, x.dtype) != (torch.float32, torch.bfloat16):
        return folded(layer, norm, x.dtype)
    settings = layer.weight.shape, getattr(norm, 'eps', None)
    digest, entry = _digest(layer, norm), _kept.get(layer)
    if entry is None or entry.settings != settings or not entry.digest.equal(digest):
        weight, bias = folded(layer, norm, x.dtype)
        entry = _kept[layer] = _Entry(settings, digest, (onednn.pack(layer, weight, x), bias))
    return entry.operands


def forget(part: nn.Module) -> None:
    """Frees what is kept for the part's layers."""
    for layer in part.modules() if _kept else ():
        _kept.pop(layer, None)


def _digest(layer: Any, norm: Any) -> Tensor:
    """Version counters would miss what is written through `.data`, as mmengine's EMA does."""
    rows = layer.weight.flatten(1)
    vectors = [layer.bias]
    if norm is not None:
        vectors += norm.running_mean, norm.running_var, norm.weight, norm.bias
    with without_autocast(rows.device):
        return torch.cat([rows.mv(_probe(rows.shape[1])), *(v for v in vectors if v is not None)])


@functools.cache
def _probe(length: int) -> Tensor:
    """All different and none small, so that a changed or moved weight changes its row's sum."""
    return 1 + torch.rand(length, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
