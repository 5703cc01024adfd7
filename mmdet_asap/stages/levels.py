"""Where a head's priors, which are anchors or points, lie on each of its maps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from ..ops import NeighborTable
from ..ops.table import as_stride, as_templates
from .coders import Coder, Size
from .methods import ProposalNMS


@dataclass(frozen=True, eq=False)
class Level:
    """The priors of one map, for any image size. Made by `anchor_level` or `point_level`."""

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
    """Describes a level whose priors are anchors.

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
    """Describes a level with one point a cell, `offset` strides from the cell's corner."""
    strides = as_stride(stride)
    return Level(offset * torch.tensor([strides], dtype=torch.float32, device='cpu'), strides)


class Priors:
    """Some chosen priors of one image, located without building a grid of all priors.

    Each torch call serves all levels at once. Tensors are (..., N), because torch vectorises along
    the last dimension only.

    Args:
        maps: for each level, any of the head's (B, channels, H, W) maps.
        numbers: (N,) each prior's number on its level, level after level.
        counts: how many of them each level has.
    """

    def __init__(
        self, levels: Sequence[Level], maps: Sequence[Tensor], numbers: Tensor, counts: list[int]
    ) -> None:
        self._templates, self._counts = [level.templates for level in levels], counts
        self._per_cell = [templates.shape[0] for templates in self._templates]
        runs = [numbers.new_full([count], i, dtype=torch.int32) for i, count in enumerate(counts)]
        self._levels = torch.cat(runs)
        numbers = numbers.int()  # `select` refuses larger maps, and 32 bits divide faster
        self._area = self.spread([level.shape[2] * level.shape[3] for level in maps])
        self._cell, self._template = divide(numbers, self.spread(self._per_cell))
        y, x = divide(self._cell, self.spread([level.shape[3] for level in maps]))
        self._xy = torch.stack([x, y]).float()
        axes = zip(*(level.stride for level in levels), strict=True)
        self.strides = torch.stack([self.spread(axis, torch.float32) for axis in axes])  # (2, N)

    def coordinates(self) -> Tensor:
        """(4, N) anchors or (2, N) points, in fp32."""
        shifts = self._xy * self.strides
        templates = torch.cat(self._templates).to(shifts)
        rows = self.spread(list(accumulate(self._per_cell, initial=0))) + self._template
        corners = torch.stack([side.index_select(0, rows) for side in templates.unbind(1)])
        return (corners.unflatten(0, (len(corners) // 2, 2)) + shifts).flatten(0, 1)

    def decode(
        self, coder: Coder, maps: Sequence[Tensor], image: int, image_size: Size | None
    ) -> Tensor:
        """(N, 4) boxes, from each level's box maps."""
        codes = self.read(maps, image)
        return coder.decode(self.coordinates().T, codes.T, image_size, self.strides.T)

    def read(self, maps: Sequence[Tensor], image: int) -> Tensor:
        """(D, N) fp32 values, from each level's (B, A * D, H, W) maps."""
        depth = maps[0].shape[1] // self._per_cell[0]
        area = self._area.long()
        firsts = torch.addcmul(self._cell, self._template, area, value=depth)
        places = torch.addcmul(firsts, torch.arange(depth, device=area.device)[:, None], area)
        levels = zip(maps, places.split_with_sizes(self._counts, dim=1), strict=True)
        return torch.cat([level[image].take(part).float() for level, part in levels], dim=1)

    def spread(self, per_level: Sequence[float], dtype: torch.dtype = torch.int32) -> Tensor:
        """(N,) the value of each prior's level."""
        return self._levels.new_tensor(per_level, dtype=dtype).index_select(0, self._levels)


def divide(numbers: Tensor, divisor: Tensor | int) -> tuple[Tensor, Tensor]:
    """`divmod` for numbers that are not negative, at the price of one integer division."""
    quotient = torch.div(numbers, divisor, rounding_mode='trunc')
    return quotient, numbers - quotient * divisor
