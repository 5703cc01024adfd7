"""Declares and calls a compiled op, and gives it a way onto every device."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_tracing
from torch.nn import Parameter
from torch.onnx import is_in_onnx_export

from ...errors import InputError
from . import build, cuda
from .self_check import CASES, moved

_REAL = Tensor, Parameter  # subclasses may be fake

_ops: dict[str, Callable[..., Any]] = {}
_keys: dict[str, tuple[str, ...]] = {}
_fallbacks = torch.library.Library('mmdet_asap', 'IMPL', 'CompositeExplicitAutograd')
# Both are from torch 2.3.
_is_compiling = getattr(torch.compiler, 'is_compiling', lambda: False)
_in_dynamo = getattr(torch.compiler, 'is_dynamo_compiling', lambda: False)


def declare(
    name: str,
    fake: Callable[..., Any],
    check_cases: Callable[[], Iterable[dict[str, Any]]] | None = None,
) -> Callable[..., Any]:
    """Returns a function that calls `torch.ops.mmdet_asap.<name>`, given all arguments by keyword.

    Its keyword `last` may give the op's last arguments at once, as the NMS settings do.

    Args:
        fake: takes the same keywords, and returns empty results of the right shapes and types, for
            torch.compile and torch.export.
        check_cases: for an op with a CUDA kernel, yields arguments on which that must give the
            CPU's results before it is used.
    """
    build.FAKES[name] = fake
    if check_cases:
        CASES[name] = check_cases
    _fallbacks.impl(name, functools.partial(_without_kernel, name))

    def call(last: tuple[Any, ...] = (), **arguments: Any) -> Any:
        op, keys = _ops.get(name), _keys.get(name)
        if op is None or keys is None:
            keys = _keys[name] = _argument_names(name)
            op = _ops[name] = op or getattr(torch.ops.mmdet_asap, name).default
        # torch matches keywords far more slowly.
        values = [arguments[key] for key in keys[: len(keys) - len(last)]]
        first = values[0][0] if isinstance(values[0], (list, tuple)) else values[0]
        # An exporter either passes fake tensors or traces, and both are cheaper to ask about.
        if (type(first) not in _REAL or is_tracing()) and is_in_onnx_export():
            raise InputError(
                "torch.onnx.export knows no op of mmdet_asap's: write a whole detector with "
                "`mmdet-asap export`, or call mmcv's op here."
            )
        try:
            return op(*values, *last)
        except ValueError as error:
            raise InputError(str(error)) from None

    return call


def _argument_names(name: str) -> tuple[str, ...]:
    return build.argument_names(name)


# torch.compile runs it instead of tracing it. The decorator that sets this imports all of dynamo.
_argument_names._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is_symbolic(tensor: Tensor) -> bool:
    """Whether this call is being traced, or the tensor has no values for another reason."""
    return (
        _in_dynamo()
        or type(tensor) not in _REAL
        or tensor.is_meta
        or is_tracing()
        # The flag is set for all threads, but only the one that exports has dispatch modes.
        or (_is_compiling() and torch._C._len_torch_dispatch_stack() > 0)
    )


def can_read(tensor: Tensor) -> bool:
    """Whether Python may branch on its values. A trace or a graph would record one outcome."""
    return not (_is_symbolic(tensor) or tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def lacks_kernel(name: str, like: Tensor) -> bool:
    """Whether calling an op on the device of `like` would copy all of its input to the CPU.

    A trace gets False: it records the op itself, and would also record a kernel's check.
    """
    return not (like.is_cpu or _is_symbolic(like) or _runs_on(name, like.device))


def _runs_on(name: str, device: torch.device) -> bool:
    return device.type == 'cuda' and name in CASES and cuda.has_kernel(name, device)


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
