"""Features for each RoI, from the level that suits its size."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..ops.pooling import roi_align


@dataclass(frozen=True)
class PoolingSettings:
    strides: tuple[float, ...]  # of each level, finest first
    output_size: tuple[int, int] = (7, 7)
    sampling_ratio: int = 0  # samples along a bin's side. 0: about one a cell
    aligned: bool = True  # a cell's value lies at its centre
    finest_scale: float = 56  # RoIs of less than twice this root area take the finest level


def can_pool(maps: Sequence[Tensor]) -> bool:
    """Whether `pool` suits these maps. It runs on the CPU, sums in fp32 and gives no gradient."""
    needs_gradient = torch.is_grad_enabled() and any(level.requires_grad for level in maps)
    return maps[0].is_cpu and maps[0].dtype != torch.float64 and not needs_gradient


def pool(
    maps: Sequence[Tensor],
    rois: Tensor,
    settings: PoolingSettings,
    scale_factor: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Contiguous (R, C, *output_size) features in the maps' type.

    Args:
        maps: (B, C, H, W) for the finest levels, in any layout.
        rois: (R, 5) rows of image index and corners.
        scale_factor: scales each RoI about its centre, once its level is chosen.
        out: where to write the result, for maps in fp32 or bf16.
    """
    dtype = maps[0].dtype
    return roi_align(
        maps,
        rois,
        settings.strides[: len(maps)],
        settings.output_size,
        settings.sampling_ratio,
        settings.aligned,
        settings.finest_scale,
        roi_scale_factor=scale_factor,
        dtype=dtype if dtype == torch.bfloat16 else torch.float32,
        out=out,
    ).to(dtype)
