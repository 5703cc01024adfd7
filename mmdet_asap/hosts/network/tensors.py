"""The types and layouts of the tensors that pass between modules."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map_only


def first_float(values: Any) -> Tensor | None:
    """The first floating-point tensor in nested tuples, lists and dicts."""
    return next((v for v in tree_flatten(values)[0] if _is_float(v)), None)


def map_floats(change: Callable[[Tensor], Tensor], values: Any) -> Any:
    return tree_map_only(Tensor, lambda v: change(v) if _is_float(v) else v, values)


def convert(x: Tensor, dtype: torch.dtype, layout: Any = torch.contiguous_format) -> Tensor:
    # `to` does both in one pass, but takes a slice for dense.
    return x.to(dtype, memory_format=layout).contiguous(memory_format=layout)


def autocast_type(device: torch.device) -> torch.dtype | None:
    """None where autocast is off."""
    if device.type not in ('cpu', 'cuda'):
        return None
    if hasattr(torch, 'get_autocast_dtype'):  # since torch 2.4
        is_on = torch.is_autocast_enabled(device.type)
        return torch.get_autocast_dtype(device.type) if is_on else None
    if device.type == 'cpu':
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    if autocast_type(device):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def weight_of(module: nn.Module) -> Tensor | None:
    """Tells the module's device and type, which users change at any time."""
    return next(module.parameters(), None)


class AnyLayoutViews(TorchFunctionMode):
    """Lets code that was written for contiguous maps call `view` on channels-last ones."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError:
            if func not in (Tensor.view, Tensor.view_as) or args[0].is_contiguous():
                raise
            args[0].set_(args[0].contiguous())  # so that a write to the view reaches the map
            return func(*args, **(kwargs or {}))


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
