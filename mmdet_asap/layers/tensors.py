"""The types, layouts and memory of the tensors that pass between layers."""

import contextlib
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only

_LARGE = 20 << 20  # bytes. malloc mostly reuses smaller blocks.
_IN_CACHE = 1 << 17  # values that a transposition moves at a time
_idle: ContextVar[deque[mmap.mmap] | None] = ContextVar('idle', default=None)

# Whether this call of a part has met NaN or infinity. oneDNN's fused ReLU would turn NaN into 0,
# and Winograd would spread it, so the convolutions that follow then run in plain torch.
met_nan = ContextVar('met_nan', default=False)


def are_finite(tensors: Iterable[Tensor]) -> bool:
    return all(math.isfinite(tensor.detach().sum()) for tensor in tensors)


def maps_in(values: Any) -> list[Tensor]:
    return [x for x in floats(values) if x.dim() == 4]


def floats(values: Any) -> list[Tensor]:
    """Returns the floating-point tensors in nested tuples, lists and dicts."""
    return [v for v in tree_flatten(values)[0] if isinstance(v, Tensor) and v.is_floating_point()]


def map_floats(change: Callable[[Tensor], Tensor], values: Any) -> Any:
    return tree_map_only(Tensor, lambda v: change(v) if v.is_floating_point() else v, values)


def without_bf16(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.bfloat16 else x


def contiguous(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `x` as stock layers would have made it."""
    is_large_map = x.dim() == 4 and x.is_cpu and x.shape[1:].numel() > _IN_CACHE
    if x.is_contiguous() or not is_large_map or x.requires_grad:
        return x.to(dtype).contiguous()
    # torch's own transposition leaves the cache, and takes three times as long.
    result = torch.empty(x.shape, dtype=dtype, device='cpu')
    rows = max(_IN_CACHE // (x.shape[1] * x.shape[3]), 1)
    for band, source in zip(result.split(rows, 2), x.split(rows, 2), strict=True):
        band.copy_(source)
    return result


@contextlib.contextmanager
def reusing_memory(kept: deque[mmap.mmap] | None = None) -> Iterator[None]:
    """Lets the large maps of one call take each other's memory. None is kept afterwards.

    Outside such a call, a module may give a store of its own, which then lasts for its next call.
    """
    if kept is None:
        kept = deque(maxlen=4)  # as many as an FPN holds at once
    elif (around := _idle.get()) is not None:
        kept = around
    token = _idle.set(kept)
    try:
        yield
    finally:
        _idle.reset(token)


def large_map(
    shape: Sequence[int], dtype: torch.dtype, zeroed: bool = False, channels_last: bool = True
) -> Any:
    """Returns a CPU tensor on huge pages, or None for a size at which ordinary memory is as good.

    malloc takes each large block fresh from the kernel, and faults on its small pages can cost
    more than the convolution that fills it.
    """
    count = math.prod(shape)
    size = count * dtype.itemsize
    if size < _LARGE or not hasattr(mmap, 'MADV_HUGEPAGE'):
        return None
    idle, block = _idle.get(), None
    with contextlib.suppress(IndexError):  # another thread may take the last
        block = idle.pop() if idle else None
    if is_new := block is None or not size <= len(block) <= 8 * size:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a kernel without huge pages
            block.madvise(mmap.MADV_HUGEPAGE)
    assert block is not None
    view = memoryview(block)  # it lives as long as any tensor on it
    if idle is not None:
        weakref.finalize(view, _give_back, weakref.ref(idle), block).atexit = False
    flat, (batch, channels, *sides) = torch.frombuffer(view, dtype=dtype, count=count), shape
    if zeroed and not is_new:
        flat.zero_()
    return flat.view(batch, *sides, channels).movedim(-1, 1) if channels_last else flat.view(shape)


def _give_back(owner: weakref.ref, block: mmap.mmap) -> None:
    if (idle := owner()) is not None:
        idle.append(block)


def autocast_type(device: torch.device) -> torch.dtype | None:
    """Returns None where autocast is off."""
    if device.type not in ('cpu', 'cuda'):
        return None
    if hasattr(torch, 'get_autocast_dtype'):  # since torch 2.4
        is_on = torch.is_autocast_enabled(device.type)
        return torch.get_autocast_dtype(device.type) if is_on else None
    if device.type == 'cpu':
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def autocast(device: torch.device, dtype: torch.dtype | None) -> contextlib.AbstractContextManager:
    """Sets autocast to this type, or switches it off."""
    if autocast_type(device) == dtype:
        return contextlib.nullcontext()
    # The cache would hold a second copy of the weights.
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def weight_of(module: nn.Module) -> Tensor | None:
    """Returns a weight that tells the module's device and type, which users change at any time."""
    return next(module.parameters(), None)
