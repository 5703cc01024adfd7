"""DeltaXYWHBBoxCoder's settings as the kernels take them, and its decoding of N selected scores."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .padding import floats, longs
from .runtime.dispatch import declare
from .table import NeighborTable

MAX_LOG_RATIO = abs(math.log(16 / 1000))  # the coder's wh_ratio_clip
LOG_RATIO_RANGE = -MAX_LOG_RATIO, MAX_LOG_RATIO


def frame(img_shape: Sequence[float] | None, scale_factor: Sequence[float]) -> tuple[float, ...]:
    """core/box.h's Frame: boxes are clipped to `img_shape`, if any, then divided by the factor."""
    scale_x, scale_y = scale_factor
    if img_shape is None:
        return -math.inf, math.inf, math.inf, 1 / scale_x, 1 / scale_y
    return 0.0, img_shape[1], img_shape[0], 1 / scale_x, 1 / scale_y


def coder_numbers(
    means: Sequence[float], stds: Sequence[float], log_ratio_range: Sequence[float]
) -> tuple[float, ...]:
    """core/box.h's Coder."""
    least, greatest = log_ratio_range
    return *means, *stds, greatest, least


def decode_anchors(
    bbox_preds: Sequence[Tensor],
    tables: Sequence[NeighborTable],
    image: int,
    indices: Tensor,
    counts: Sequence[int],
    *,
    classes: int,
    image_frame: Sequence[float],
    means: Sequence[float],
    stds: Sequence[float],
    min_bbox_size: float,
    log_ratio_range: Sequence[float] = LOG_RATIO_RANGE,
) -> tuple[Tensor, Tensor]:
    """One image's (N, 4) boxes and (N,) labels. A box that is too small or not finite is all NaN.

    Args:
        bbox_preds: for each level, (B, 4A, H, W) deltas.
        indices: (N,) as `select` gives them, level after level.
        counts: how many of them each level has.
    """
    packed = [table.packed(indices) for table in tables]
    settings = classes, image_frame, coder_numbers(means, stds, log_ratio_range), min_bbox_size
    return _decode_anchors(indices, bbox_preds, packed, image, indices, counts, *settings)


def _fake(deltas: Any, tables: Any, image: int, indices: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return floats(indices, indices.numel(), 4), longs(indices, indices.numel())


_decode_anchors = declare('decode_anchors', _fake)
