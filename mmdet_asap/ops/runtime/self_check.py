"""Compares each CUDA kernel with the CPU op, bit for bit, on a small input."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import build

# For each op with a CUDA kernel, a function that yields its arguments for the check, by name.
CASES: dict[str, Callable[[], Iterable[dict[str, Any]]]] = {}


def cuda_ops() -> list[str]:
    return list(CASES)


def agrees(name: str, device: torch.device) -> bool:
    """Whether the op's kernel gives the CPU's results on `device`."""
    op, kernel = getattr(torch.ops.mmdet_asap, name), getattr(torch.ops.mmdet_asap_cuda, name)
    with torch.device('cpu'):  # whatever the default is
        return all(identical(kernel(*moved(case, device)), op(*case)) for case in cases_of(name))


def moved(value: Any, device: torch.device) -> Any:
    """Moves each tensor of an op's arguments or results."""
    if isinstance(value, (list, tuple)):
        return type(value)(moved(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value


def identical(results: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    def bits(tensor: Tensor) -> Tensor:
        return (tensor.view(torch.int32) if tensor.is_floating_point() else tensor).cpu()

    return all(torch.equal(bits(a), bits(b)) for a, b in zip(results, others, strict=True))


def cases_of(name: str) -> list[tuple[Any, ...]]:
    """The op's positional arguments in each case."""
    keys = build.argument_names(name)
    return [tuple(case[key] for key in keys) for case in CASES[name]()]


class Samples:
    """Makes seeded input for a kernel's check. Use just enough of it to reach every branch."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=torch.float32)

    def scores(self, *shape: int) -> Tensor:
        """Random scores, with ties and NaNs."""
        values = (self.uniform(*shape) * 2000).round() / 2000
        return values.masked_fill(self.uniform(*shape) < 0.01, math.nan)

    def boxes(self, count: int) -> Tensor:
        corners = self.uniform(count, 2) * 200
        return torch.cat([corners, corners + 20 + self.uniform(count, 2) * 20], dim=1)
