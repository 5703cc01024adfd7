"""Where a few priors lie on a head's maps, found without a grid of all priors.

Results are (..., N), because torch vectorises along the last dimension only.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from .coders import Coder
from .frames import Size
from .levels import Level


class Sites:
    """Some priors of one image. Each torch call here serves all levels at once.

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

    def priors(self) -> Tensor:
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
        return coder.decode(self.priors().T, self.read(maps, image).T, image_size, self.strides.T)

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
