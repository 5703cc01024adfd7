"""A part is a backbone, a neck or a head. Its `forward` switches the fused layers on inside it.

They are on only in eval mode without gradients. Otherwise, and when called from outside a part,
every layer runs its stock code.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from .. import network
from ..swap import swap
from . import onednn, pages, weights
from .tensors import (
    AnyLayoutViews,
    autocast_type,
    convert,
    first_float,
    map_floats,
    weight_of,
    without_autocast,
)

# 'fp32' or 'bf16' inside a part, and 'stock' where no part may switch anything on.
_running: ContextVar[str | None] = ContextVar('running', default=None)


class PartPlan(NamedTuple):
    """How a part runs. Pickled models hold these."""

    precision: str
    # 'raw': as computed. 'float': in the weights' type. 'stock': contiguous too.
    outputs: Literal['raw', 'float', 'stock'] = 'stock'
    # Whether bf16 covers the whole part but its `InFp32` layers, or only its `InBf16` ones.
    autocast: bool = True
    # Whether it has code that may call `view` on a map.
    views: bool = True


def prepare_part(module: Any, plan: PartPlan) -> None:
    """Call it after any other `swap` of the module's `forward`, which must run inside this one."""
    module._network_plan = plan
    swap(module, PreparedPart)


def is_fusing() -> bool:
    return not _is_recorded() and _running.get() in ('fp32', 'bf16') and not torch.is_grad_enabled()


def stock_layers() -> contextlib.AbstractContextManager:
    """For training code that runs a network in eval mode, such as a teacher."""
    return _run_as('stock')


def precision_lines(model: nn.Module, precision: str) -> list[tuple[str, bool]]:
    """A warning for the log, if `precision` is not what the model gets where it is now."""
    weight = weight_of(model)
    if weight is not None and onednn.is_unsound(weight.device):
        return [(f'network={precision!r} leaves the layers as in stock: {onednn.UNSOUND}', True)]
    if precision != 'bf16' or weight is None or _takes_bf16(weight):
        return []
    if weight.dtype != torch.float32:
        return [(f"network='bf16' needs fp32 weights: these stay in {weight.dtype}", True)]
    return [(f"network='bf16': this {weight.device.type} has no bf16, so it uses fp32", True)]


class PreparedPart(nn.Module):
    _network_plan: PartPlan

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        plan, weight = self._network_plan, weight_of(self)
        if weight is None:
            return super().forward(*args, **kwargs)
        if _is_recorded() or onednn.is_unsound(weight.device):
            return super().forward(*_for_stock_layers(args, plan, weight), **kwargs)
        if self.training or torch.is_grad_enabled() or _running.get() == 'stock':
            pages.release()  # training needs the memory
            weights.forget(self)
            return super().forward(*_for_stock_layers(args, plan, weight), **kwargs)
        in_bf16 = plan.precision == 'bf16' and _takes_bf16(weight)
        with contextlib.ExitStack() as stack:
            stack.enter_context(_run_as('bf16' if in_bf16 else 'fp32'))
            if in_bf16 and plan.autocast:
                stack.enter_context(_bf16(weight.device))
            if plan.views:
                stack.enter_context(AnyLayoutViews())
            outputs = super().forward(*args, **kwargs)
        return outputs if plan.outputs == 'raw' else _restore(outputs, weight, plan.outputs)


class InBf16(nn.Module):
    """A layer that computes in bf16 and returns fp32, in a part whose other code needs that."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = first_float((args, kwargs)) if is_fusing() and _running.get() == 'bf16' else None
        if x is None:
            return super().forward(*args, **kwargs)
        with _bf16(x.device):
            return map_floats(Tensor.float, super().forward(*args, **kwargs))


class InFp32(nn.Module):
    """A layer that stays in fp32 in a bf16 part, as box regression must."""

    def forward(self, x: Tensor) -> Tensor:
        if not (is_fusing() and _running.get() == 'bf16'):
            return super().forward(x)
        with without_autocast(x.device):
            return super().forward(x.float())


@contextlib.contextmanager
def _run_as(precision: str) -> Iterator[None]:
    token = _running.set(precision)
    try:
        yield
    finally:
        _running.reset(token)


def _takes_bf16(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and network.has_bf16(weight.device)


def _for_stock_layers(args: Any, plan: PartPlan, weight: Tensor) -> Any:
    """The part before this one may have run fused, and given bf16."""
    if plan.precision != 'bf16' or weight.dtype != torch.float32 or autocast_type(weight.device):
        return args
    return map_floats(lambda x: x.float() if x.dtype == torch.bfloat16 else x, args)


def _bf16(device: torch.device) -> torch.autocast:
    # The cache would hold a second copy of the weights.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def _restore(outputs: Any, weight: Tensor, form: str) -> Any:
    def restore(x: Tensor) -> Tensor:
        dtype = weight.dtype if x.dtype == torch.bfloat16 else x.dtype
        return convert(x, dtype) if form == 'stock' else x.to(dtype)

    return map_floats(restore, outputs)


def _is_recorded() -> bool:
    """Tracers and compilers get the stock layers, which they know how to fuse and export."""
    is_compiling = getattr(torch.compiler, 'is_compiling', None)  # since torch 2.3
    return bool(is_compiling and is_compiling()) or torch.jit.is_tracing()
