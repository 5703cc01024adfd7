"""What the runtime knows of the ops. Each op's file adds its own entry, by `dispatch.declare`."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class Declaration(NamedTuple):
    # Gives the results' shapes and types from the op's arguments, for tracing and torch.compile.
    fake: Callable[..., Any]
    # Only an op with a CUDA kernel has these: arguments on which that must equal the CPU's.
    check_cases: Callable[[], Iterable[tuple[Any, ...]]] | None


OPS: dict[str, Declaration] = {}


def cuda_ops() -> list[str]:
    return [name for name, declaration in OPS.items() if declaration.check_cases]
