"""Declares and calls a compiled op, and gives it a way onto every device."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_tracing
from torch.onnx import is_in_onnx_export

from ...errors import InputError
from . import build, cuda
from .declarations import OPS, Declaration
from .self_check import moved

_ops: dict[str, Callable[..., Any]] = {}
_fallbacks = torch.library.Library('mmdet_asap', 'IMPL', 'CompositeExplicitAutograd')
_is_compiling = getattr(torch.compiler, 'is_compiling', lambda: False)  # from torch 2.3


def declare(
    name: str,
    fake: Callable[..., Any],
    check_cases: Callable[[], Iterable[tuple[Any, ...]]] | None = None,
) -> Callable[..., Any]:
    """Returns `call(like, *arguments)`, which runs `torch.ops.mmdet_asap.<name>(*arguments)`.

    `like` is one of the op's tensors. `Declaration` describes `fake` and `check_cases`.
    """
    OPS[name] = Declaration(fake, check_cases)
    _fallbacks.impl(name, functools.partial(_without_kernel, name))

    def call(like: Tensor, *arguments: Any) -> Any:
        # An exporter either passes fake tensors or traces, and both are cheaper to ask about.
        if (type(like) is not Tensor or is_tracing()) and is_in_onnx_export():
            raise InputError(
                "torch.onnx.export knows no op of mmdet_asap's: write a whole detector with "
                "`mmdet-asap export`, or call mmcv's op here."
            )
        op = _ops.get(name) or _find(name)
        try:
            return op(*arguments)
        except ValueError as error:
            raise InputError(str(error).partition('\n')[0]) from None

    return call


def can_read(tensor: Tensor) -> bool:
    """Whether Python may branch on its values. A trace or a graph would record one outcome."""
    if _is_compiling() or type(tensor) is not Tensor or is_tracing():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def lacks_kernel(name: str, like: Tensor) -> bool:
    """Whether calling an op would copy all of its input to the CPU.

    A trace gets False: it records the op itself, and would also record a kernel's check.
    """
    if like.is_cpu or like.is_meta or _is_compiling() or type(like) is not Tensor or is_tracing():
        return False
    return not _runs_on(name, like.device)


def _runs_on(name: str, device: torch.device) -> bool:
    return device.type == 'cuda' and bool(OPS[name].check_cases) and cuda.has_kernel(name, device)


def _load() -> None:
    build.load()


# torch.compile runs it instead of tracing it. The decorator that sets this imports all of dynamo.
_load._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _find(name: str) -> Callable[..., Any]:
    _load()
    _ops[name] = getattr(torch.ops.mmdet_asap, name).default
    return _ops[name]


@torch._disable_dynamo
def _without_kernel(name: str, *arguments: Any) -> Any:
    """What torch's dispatcher calls for a device that has no kernel, or none yet.

    It lies below tracing, so it only ever sees real tensors.
    """
    lists = (value if isinstance(value, list) else [value] for value in arguments)
    device, *others = {item.device for items in lists for item in items if isinstance(item, Tensor)}
    if others:
        raise InputError(f'Got tensors on {device} and on {others[0]}: move them to one device.')
    if device.type == 'cpu':
        raise InputError('Got a sparse or quantized tensor: pass a dense one.')
    if _runs_on(name, device):
        return getattr(torch.ops.mmdet_asap_cuda, name)(*arguments)
    op = getattr(torch.ops.mmdet_asap, name)
    return moved(op(*moved(arguments, torch.device('cpu'))), device)
