"""Compares each CUDA kernel with the CPU op, bit for bit, on a small input."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .declarations import OPS


def first_mismatch(device: torch.device) -> str | None:
    """The name of an op whose kernel gives another result on `device`."""
    with torch.device('cpu'):  # whatever the default is
        for name, arguments in cases():
            expected = getattr(torch.ops.mmdet_asap, name)(*arguments)
            found = getattr(torch.ops.mmdet_asap_cuda, name)(*moved(arguments, device))
            if not identical(found, expected):
                return name
    return None


def moved(value: Any, device: torch.device) -> Any:
    """Moves each tensor of an op's arguments or results."""
    if isinstance(value, (list, tuple)):
        return type(value)(moved(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value


def identical(results: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    def bits(tensor: Tensor) -> Tensor:
        return (tensor.view(torch.int32) if tensor.is_floating_point() else tensor).cpu()

    return all(torch.equal(bits(a), bits(b)) for a, b in zip(results, others, strict=True))


def cases() -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Each op that has a CUDA kernel, with its arguments."""
    for name, declaration in OPS.items():
        for arguments in declaration.check_cases() if declaration.check_cases else ():
            yield name, arguments


class Samples:
    """Seeded input for a case, which should be just large enough to take every path."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=torch.float32)

    def scores(self, *shape: int) -> Tensor:
        """With ties and NaNs."""
        values = (self.uniform(*shape) * 2000).round() / 2000
        return values.masked_fill(self.uniform(*shape) < 0.01, math.nan)

    def boxes(self, count: int) -> Tensor:
        corners = self.uniform(count, 2) * 200
        return torch.cat([corners, corners + 20 + self.uniform(count, 2) * 20], dim=1)
