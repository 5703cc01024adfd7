"""The arguments with which a kernel decodes boxes: a coder's settings, and the images' sizes."""

import math
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .arguments import as_numbers, to_device
from .runtime.dispatch import can_read

MAX_LOG_RATIO = abs(math.log(16 / 1000))  # DeltaXYWHBBoxCoder's wh_ratio_clip
LOG_RATIO_RANGE = -MAX_LOG_RATIO, MAX_LOG_RATIO

_UNCLIPPED = -math.inf, math.inf, math.inf


def coder_numbers(means: Any, stds: Any, log_ratio_range: Any) -> tuple[float, ...]:
    """Checks a delta coder's settings, and lists them as core/box.h's Coder takes them."""
    least, greatest = as_numbers('log_ratio_range', log_ratio_range, 2)
    return *as_numbers('means', means, 4), *as_numbers('stds', stds, 4), greatest, least


def frames(like: Tensor, sizes: Any, scales: Any, clip: bool) -> tuple[list[float], Tensor | None]:
    """Returns an op's `frames` and `frame_rows`, of which one is used.

    A frame (see core/box.h) is five numbers that clip an image's boxes to its (height, width), and
    then divide them by its (x, y) scale. Frames are a flat list, unless that would wait for a
    device or fix the sizes in an exported graph. Then they are a (B, 5) tensor beside `like`.
    """
    try:
        if _must_stay_a_tensor(sizes) or _must_stay_a_tensor(scales):
            return [], _frame_rows(like, sizes, scales, clip)
        if scales is not None and len(scales) != len(sizes):
            raise ValueError
        numbers: list[float] = []
        for i, size in enumerate(sizes):
            x, y = (1.0, 1.0) if scales is None else scales[i]
            if not (x > 0 and y > 0):
                raise ValueError
            bounds = (0, size[1], size[0]) if clip and size is not None else _UNCLIPPED
            numbers += map(float, (*bounds, 1 / x, 1 / y))
        return numbers, None
    except (TypeError, ValueError, IndexError):
        raise InputError(
            'The image sizes (img_shapes) or scales (scale_factors) are not one pair an image: for '
            'each image, pass a (height, width) and an (x, y) above 0.'
        ) from None


def _must_stay_a_tensor(pairs: Any) -> bool:
    return isinstance(pairs, Tensor) and not (pairs.is_cpu and can_read(pairs))


def _frame_rows(like: Tensor, sizes: Any, scales: Any, clip: bool) -> Tensor:
    def as_rows(pairs: Any) -> Tensor:
        rows = pairs if isinstance(pairs, Tensor) else torch.tensor(pairs, device='cpu')
        return to_device(rows.float(), like)

    if clip:
        sizes = as_rows(sizes)
        sizes = sizes[:, :2] if sizes.shape[1] == 3 else sizes  # (height, width, channels)
    else:  # its entries may be None
        count = sizes.shape[0] if isinstance(sizes, Tensor) else len(sizes)
        sizes = like.new_full((count, 2), math.inf, dtype=torch.float32)
    factors = torch.ones_like(sizes) if scales is None else as_rows(scales)
    if sizes.shape[1:] != (2,) or factors.shape != sizes.shape:
        raise ValueError
    low = torch.full_like(sizes[:, :1], 0 if clip else -math.inf)
    return torch.cat([low, sizes.flip(1), factors.reciprocal()], 1)
