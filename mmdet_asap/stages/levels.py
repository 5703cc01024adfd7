"""Where a head's priors, which are anchors or points, lie on each of its maps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..ops import NeighborTable
from ..ops.table import as_stride, as_templates
from .methods import ProposalNMS


@dataclass(frozen=True, eq=False)
class Level:
    """Made by `anchor_level` or `point_level`, once: it serves any image size."""

    templates: Tensor  # (A, 4) corners or (1, 2) point, as placed on the first cell
    stride: tuple[float, float]  # (x, y)
    table: NeighborTable | None = None
    prefilter: Callable[[Tensor], Tensor] | None = None
    corners: list[float] = field(init=False)  # 4A numbers, which an exported graph can hold

    def __post_init__(self) -> None:
        boxes = self.templates.repeat(1, 4 // self.templates.shape[1])  # a point is an empty box
        object.__setattr__(self, 'corners', boxes.flatten().tolist())


def anchor_level(
    templates: Tensor,
    stride: float | Sequence[float],
    offset: float = 0,
    method: ProposalNMS | None = None,
) -> Level:
    """
    Args:
        templates: (A, 4) corners.
        offset: how many strides the first cell lies from the origin.
        method: which proposals compete. The default is all.
    """
    corners, strides = as_templates(templates, stride)
    corners += offset * corners.new_tensor(strides * 2)
    method, given = method or ProposalNMS(), stride if isinstance(stride, tuple) else strides
    return Level(corners, strides, method.table(corners, given), method.prefilter(corners, given))


def point_level(stride: float | Sequence[float], offset: float = 0.5) -> Level:
    strides = as_stride(stride)
    return Level(offset * torch.tensor([strides], dtype=torch.float32, device='cpu'), strides)
