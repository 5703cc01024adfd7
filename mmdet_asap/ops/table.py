"""The neighbour table of one level of anchors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .arguments import as_tensor, check_fraction, check_positive
from .runtime.dispatch import can_read, declare


class NeighborTable:
    """One level's anchors, and which of them are neighbours. It serves any image size.

    Attributes:
        base_anchors: (A, 4) templates, as placed on the cell at the origin.
        stride: the (x, y) distance between cells.
        gamma: the least IoU of two neighbours.
        steps: for each template, 2 if it keeps only even rows and columns, else 1.
        counts: (A,) neighbours of each template on an endless map, itself left out. They are
            floats, because gamma=0 makes them infinite.
    """

    def __init__(
        self, base_anchors: Tensor, stride: tuple[float, float], gamma: float, steps: list[int]
    ) -> None:
        self.base_anchors = base_anchors
        self.stride = stride
        self.gamma = gamma
        self.steps = steps
        packed, self.counts = _neighbor_table(
            templates=base_anchors, steps=steps, stride_x=stride[0], stride_y=stride[1], gamma=gamma
        )
        self._words: Tensor = packed  # the name that stored pickles have
        self._copies: dict[torch.device, Tensor] = {}

    def packed(self, like: Tensor) -> Tensor:
        """The table as the kernels read it, on the device of `like`."""
        if like.is_cpu:
            return self._words
        copy = self._copies.get(like.device)
        if copy is None:
            copy = self._words.to(like.device)
            # A copy made in a trace, a CUDA graph or torch.func is of no use to later calls.
            if can_read(copy) and not torch._C._are_functorch_transforms_active():
                self._copies[like.device] = copy
        return copy

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, '_copies': {}}


def as_templates(base_anchors: Any, stride: Any) -> tuple[Tensor, tuple[float, float]]:
    """A level's (A, 4) fp32 templates on the CPU, and its (x, y) stride."""
    templates = as_tensor('base_anchors', base_anchors).detach().to('cpu', torch.float32, copy=True)
    if templates.ndim != 2 or templates.shape[1] != 4:
        raise InputError(f'base_anchors has shape {list(templates.shape)}: pass (A, 4) corners.')
    return templates, as_stride(stride)


def as_stride(stride: Any) -> tuple[float, float]:
    strides = list(stride) if getattr(stride, 'ndim', isinstance(stride, Sequence)) else [stride]
    if len(strides) not in (1, 2):
        raise InputError(f'stride is {stride!r}: pass a number or an (x, y) pair.')
    return check_positive('stride', strides[0]), check_positive('stride', strides[-1])


def neighbor_table(
    base_anchors: Tensor | Sequence[Sequence[float]],
    stride: float | Sequence[float],
    gamma: float,
    strided_above: float | None = None,
) -> NeighborTable:
    """Finds, for each template, the anchors that overlap it with IoU >= gamma.

    Args:
        base_anchors: (A, 4) templates, as in mmdet's `AnchorGenerator.base_anchors[level]`.
        stride: a number, or an (x, y) pair.
        gamma: 0 makes every pair neighbours, which gives exact greedy NMS.
        strided_above: a template whose root area exceeds this many strides keeps only its even
            rows and columns. Unequal strides count as their geometric mean.
    """
    templates, strides = as_templates(base_anchors, stride)
    steps = [1] * len(templates)
    if strided_above is not None:
        cells = (templates[:, 2:] - templates[:, :2]).double().prod(1) / (strides[0] * strides[1])
        # The margin keeps all ratios of a scale together: their fp32 areas differ by rounding.
        bound = check_positive('strided_above', strided_above) * (1 + 1e-6)
        steps = (1 + (cells.sqrt() > bound)).tolist()
    return NeighborTable(templates, strides, check_fraction('gamma', gamma), steps)


def as_tables(tables: Any) -> Sequence[NeighborTable]:
    """Checks that there is a table for each level. A bare table is one level."""
    listed = tables if isinstance(tables, (list, tuple)) else [tables]
    for table in listed:
        if not isinstance(table, NeighborTable):
            raise InputError(f'tables holds a {type(table).__name__}: use neighbor_table().')
    return listed


def _fake(templates: Tensor, **_: Any) -> tuple[Tensor, ...]:
    size, width = templates.shape[0], torch.library.get_ctx().new_dynamic_size()
    table = templates.new_empty((size, width), dtype=torch.int32)
    return table, templates.new_empty(size, dtype=torch.float64)


_neighbor_table = declare('neighbor_table', _fake)
