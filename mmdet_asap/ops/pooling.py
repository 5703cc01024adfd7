"""RoIAlign over a feature pyramid.

Shapes: B images, C channels, H x W cells of a level, N RoIs, h x w bins of an RoI.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .arguments import as_levels, as_tensor, as_whole, check_positive
from .runtime.dispatch import declare


def roi_align(
    maps: Sequence[Tensor] | Tensor,
    rois: Tensor,
    strides: Sequence[float] | float,
    output_size: int | Sequence[int] = 7,
    sampling_ratio: int = 0,
    aligned: bool = True,
    finest_scale: float = 56,
    *,
    roi_scale_factor: float | None = None,
    channels_last: bool = False,
    dtype: torch.dtype = torch.float32,
    out: Tensor | None = None,
) -> Tensor:
    """Pools (N, C, h, w) features, as MMDetection's SingleRoIExtractor does with mmcv's RoIAlign.

    An RoI gives zeros if it is not finite, names no image, or would take over 2**24 samples along
    a bin. So does one that is inverted, if `aligned`, or has a negative area, on several levels.
    A NaN or infinity in a map reaches only the bins that give its cell some weight.

    Args:
        maps: (B, C, H, W) for each level, finest first, in any layout. They get no gradient.
        rois: (N, 5) rows of image index, x1, y1, x2, y2, in pixels.
        strides: The pixels that a cell spans, on each level.
        output_size: h and w, or one number for both.
        sampling_ratio: Samples along each side of a bin. 0 or less takes about one a cell.
        aligned: Whether a cell's value lies at its centre. If not, an RoI spans at least a cell.
        finest_scale: An RoI takes level floor(log2(sqrt(area) / finest_scale)), or the nearest.
        roi_scale_factor: Scales each RoI about its centre, once its level is chosen.
        channels_last: The result's layout.
        dtype: The result's type, float32 or bfloat16. Sums are in float32 for both.
        out: A CPU tensor of the result's shape, type and layout, to fill and return.
    """
    maps = as_levels('maps', maps)
    rois = as_tensor('rois', rois, maps[0], width=5)
    if torch.is_grad_enabled() and any(level.requires_grad for level in maps):
        raise InputError(
            'maps need a gradient, which roi_align does not give: call it under torch.no_grad(), '
            "or train with mmcv's RoIAlign."
        )
    if dtype not in (torch.float32, torch.bfloat16):
        raise InputError(f'dtype is {dtype!r}: set it to torch.float32 or torch.bfloat16.')
    sides = [as_whole('output_size', side) for side in _listed(output_size)]
    if len(sides) not in (1, 2):
        raise InputError(f'output_size has {len(sides)} numbers: pass one, or height and width.')
    if roi_scale_factor is not None:
        roi_scale_factor = _scale('roi_scale_factor', roi_scale_factor)
    arguments = dict(
        maps=maps,
        rois=rois,
        strides=[_scale('strides', stride) for stride in _listed(strides)],
        height=sides[0],
        width=sides[-1],
        sampling_ratio=as_whole('sampling_ratio', sampling_ratio),
        aligned=bool(as_whole('aligned', aligned)),
        finest_scale=_scale('finest_scale', finest_scale),
        roi_scale_factor=roi_scale_factor,
        channels_last=bool(as_whole('channels_last', channels_last)),
        bfloat16=dtype == torch.bfloat16,
    )
    if out is None:
        return _roi_align(**arguments)
    if not (isinstance(out, Tensor) and out.is_cpu):
        raise InputError('out is not a CPU tensor: leave it out.')
    _roi_align_into(out=out, **arguments)
    return out


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) or getattr(value, 'ndim', 0) > 0 else [value]


def _scale(name: str, value: Any) -> float:
    number = check_positive(name, value)
    if number == math.inf:
        raise InputError(f'{name} is inf: set it to a finite number.')
    return number


def _fake(maps: list[Tensor], rois: Tensor, height: int, width: int, **options: Any) -> Tensor:
    return torch.empty(
        (rois.shape[0], maps[0].shape[1], height, width),
        dtype=torch.bfloat16 if options['bfloat16'] else torch.float32,
        device=rois.device,
        memory_format=torch.channels_last if options['channels_last'] else torch.contiguous_format,
    )


_roi_align = declare('roi_align', _fake)
_roi_align_into = declare('roi_align_into', lambda **_: None)
