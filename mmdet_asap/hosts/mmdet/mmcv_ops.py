"""Gives mmcv's ops the tensors that they assume.

Their kernels read any tensor as contiguous, have no bf16, and compute coordinates in their
inputs' type. Contiguous fp32 tensors pass through untouched.
"""

from collections.abc import Callable
from typing import Any

import torch
from mmcv.ops import DeformConv2d, ModulatedDeformConv2d, MultiScaleDeformableAttention
from mmdet.models import BaseRoIExtractor, FocalLoss, TOODHead
from torch import Tensor, nn

from ...layers.tensors import autocast, autocast_type, contiguous, floats, map_floats, weight_of
from ..swap import Rank, mixin, stock_class

# These files of mmcv.ops hold ordinary torch layers.
_TORCH_ONLY = ('mmcv.ops.merge_cells', 'mmcv.ops.deprecated_wrappers', 'mmcv.ops.cc_attention')

# These handle fp16 autocast themselves, and training on GPUs relies on it for speed.
_TAKE_FP16 = DeformConv2d, ModulatedDeformConv2d, MultiScaleDeformableAttention


@mixin('mmdet.guard', Rank.GUARD)
class GuardedOp(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for weight in self.parameters():
            if weight.dim() == 4 and weight.stride(3) != 1:  # the model was made channels-last
                with torch.inference_mode(False):
                    weight.data = weight.data.clone(memory_format=torch.contiguous_format)
        own = weight_of(self)
        if isinstance(self, _TAKE_FP16) and own is not None:
            if autocast_type(own.device) == torch.float16:
                args, kwargs = map_floats(Tensor.contiguous, (args, kwargs))
                return _with_contiguous_gradient(super().forward(*args, **kwargs))
        return _call(super().forward, args, kwargs, own)


@mixin('mmdet.tood_guard', Rank.GUARD)
class GuardedTOODHead:
    """TOODHead calls `deform_conv2d` itself."""

    def deform_sampling(self, *args: Any, **kwargs: Any) -> Tensor:
        return _call(super().deform_sampling, args, kwargs)  # type: ignore[misc]


def holds_ops(name: str) -> bool:
    """Tells from its name whether a Python module holds mmcv's compiled ops."""
    return name.startswith('mmcv.ops.') and name not in _TORCH_ONLY


def guard_of(module: nn.Module) -> type | None:
    """Returns the mixin that the module needs, if any."""
    if isinstance(module, TOODHead):
        return GuardedTOODHead
    if isinstance(module, BaseRoIExtractor):  # it would round the RoIs to the maps' type
        return GuardedOp
    is_op = any(holds_ops(base.__module__) for base in stock_class(module).__mro__)
    return GuardedOp if is_op or isinstance(module, FocalLoss) else None


def _call(op: Callable, args: Any, kwargs: Any, weight: Tensor | None = None) -> Any:
    first = next(iter(floats((args, kwargs))), None)
    if first is None:
        return op(*args, **kwargs)
    is_half = weight is not None and weight.dtype == torch.float16
    least = torch.float16 if is_half else torch.float32
    args, kwargs = map_floats(
        lambda x: contiguous(x, torch.promote_types(x.dtype, least)), (args, kwargs)
    )
    with autocast(first.device, None):
        outputs = _with_contiguous_gradient(op(*args, **kwargs))
    if autocast_type(first.device):  # the layers that follow take either type
        return outputs
    return map_floats(lambda y: y.to(first.dtype), outputs)


def _with_contiguous_gradient(outputs: Any) -> Any:
    if isinstance(outputs, Tensor) and outputs.requires_grad:
        outputs.register_hook(_contiguous)
    return outputs


def _contiguous(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous()
