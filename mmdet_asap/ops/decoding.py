"""A coder's settings and the images' sizes, as the kernels take them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError

MAX_LOG_RATIO = abs(math.log(16 / 1000))  # DeltaXYWHBBoxCoder's wh_ratio_clip
LOG_RATIO_RANGE = -MAX_LOG_RATIO, MAX_LOG_RATIO

_UNCLIPPED = -math.inf, math.inf, math.inf


def coder_numbers(
    means: Sequence[float], stds: Sequence[float], log_ratio_range: Sequence[float]
) -> tuple[float, ...]:
    """core/box.h's Coder."""
    least, greatest = log_ratio_range
    return *means, *stds, greatest, least


def frames(img_shapes: Any, scale_factors: Any, images: int) -> list[float]:
    """core/box.h's Frames: boxes are clipped to a shape, if any, then divided by the factors.

    `images` counts only if there are no shapes.
    """
    try:
        images = images if img_shapes is None else len(img_shapes)
        counted = scale_factors is None or len(scale_factors) == images
        numbers: list[float] = []
        for i in range(images if counted else 0):
            shape = None if img_shapes is None else img_shapes[i]
            x, y = (1.0, 1.0) if scale_factors is None else scale_factors[i]
            clip = _UNCLIPPED if shape is None else (0.0, shape[1], shape[0])
            numbers += map(float, (*clip, 1 / x, 1 / y))
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        raise InputError(
            'img_shapes or scale_factors has an entry that is no pair of sizes: for each image, '
            'pass a (height, width) and an (x, y) above 0.'
        ) from None
    if not counted:
        raise InputError(f'Got {len(scale_factors)} scale_factors: pass {images}, one an image.')
    return numbers


def frame_rows(like: Tensor, image_sizes: Any, scales: Any, clip: bool) -> Tensor:
    """`frames` as a (B, 5) tensor, for sizes and scales that an exported graph must not fix."""
    if isinstance(image_sizes, Tensor):
        sizes = image_sizes.to(like.device, torch.float32)
    elif clip:
        sizes = like.new_tensor(image_sizes, dtype=torch.float32)
    else:  # its entries may be None
        sizes = like.new_zeros(len(image_sizes), 2, dtype=torch.float32)
    factors = torch.ones_like(sizes) if scales is None else torch.as_tensor(scales).to(sizes)
    if sizes.ndim != 2 or sizes.shape[1] != 2 or factors.shape != sizes.shape:
        raise InputError(
            f'Got sizes of shape {list(sizes.shape)} and scales of shape {list(factors.shape)}: '
            'pass (images, 2) of each.'
        )
    low = torch.full_like(sizes[:, :1], 0 if clip else -math.inf)
    high = sizes.flip(1) if clip else torch.full_like(sizes, math.inf)
    return torch.cat([low, high, factors.reciprocal()], 1)
