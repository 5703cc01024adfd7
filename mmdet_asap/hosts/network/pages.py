"""Memory for large maps, on huge pages and used again.

malloc takes each large block fresh from the kernel, and its page faults can cost more than the
convolution that fills it. Its own settings, and torch's, would change the whole process.
"""

import contextlib
import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

_LARGE = 20 << 20  # bytes. malloc mostly reuses smaller blocks.
_idle: deque[mmap.mmap] = deque(maxlen=4)  # as many as an FPN holds at once


def large_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
    """A contiguous CPU tensor, or None where an ordinary one is as good."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    if size < _LARGE or not hasattr(mmap, 'MADV_HUGEPAGE'):
        return None
    # The view lives as long as any tensor on it.
    view = memoryview(block := _take(size))
    weakref.finalize(view, _idle.append, block).atexit = False
    return torch.frombuffer(view, dtype=dtype, count=count).view(shape)


def idle_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
    """As `large_empty`, but only where that takes no more memory."""
    with contextlib.suppress(IndexError):
        if len(_idle[-1]) >= math.prod(shape) * dtype.itemsize:
            return large_empty(shape, dtype)
    return None


def release() -> None:
    """Returns the idle memory to the system."""
    _idle.clear()


def _take(size: int) -> mmap.mmap:
    with contextlib.suppress(IndexError):
        if len(block := _idle.pop()) >= size:
            return block
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block
