"""What happens to (N, 4) boxes between their decoding and NMS."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Size = Sequence[float]  # an image's (height, width)
Scale = Sequence[float]  # the (x, y) factors by which the original image was resized


def at_least(size: float) -> float:
    """The `min_size` that keeps a side of exactly `size`. A side must exceed a `min_size`."""
    return torch.nextafter(*torch.tensor([size, -torch.inf], dtype=torch.float32)).item()


def listed(pairs: Any) -> Any:
    """The images' sizes or scales as numbers, if they came as a tensor."""
    return pairs.tolist() if isinstance(pairs, Tensor) else pairs


def rescaled(boxes: Tensor, scale: Scale | None) -> Tensor:
    """The boxes in the original image."""
    if scale is None:
        return boxes
    x, y = scale
    return boxes * boxes.new_tensor((1 / x, 1 / y) * 2)


def is_large(boxes: Tensor, min_size: float) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(1)
    return torch.minimum(x2 - x1, y2 - y1) > min_size


def scores_of_large(scores: Tensor, boxes: Tensor, min_size: float) -> Tensor:
    """NaN, which is no candidate, for the (N,) or (N, C) scores of boxes that are too small."""
    if min_size < 0:
        return scores
    large = is_large(boxes, min_size)
    return torch.where(large if scores.ndim == 1 else large[:, None], scores, torch.nan)
