"""Decodes boxes from priors, rounded as MMDetection rounds them, then rescales and filters them.

All tensors are (N, ...). They are fastest as transposes of (..., N), which torch vectorises.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ..ops.decoding import LOG_RATIO_RANGE

Size = Sequence[float]  # an image's (height, width)
Scale = Sequence[float]  # the (x, y) factors by which the original image was resized


class Coder(Protocol):
    def decode(self, priors: Tensor, codes: Tensor, image_size: Any, strides: Any) -> Tensor:
        """(N, 4) boxes from (N, 4) anchors or (N, 2) points, and their (N, D) codes.

        `image_size` may be None, for no clipping. `strides` is (N, 2), or None for RoIs.
        """


@dataclass(frozen=True)
class DeltaCoder:
    """Shifts in anchor sizes, and logs of ratios. The kernels decode these themselves."""

    means: Sequence[float] = (0.0, 0.0, 0.0, 0.0)
    stds: Sequence[float] = (1.0, 1.0, 1.0, 1.0)
    clip: bool = True
    log_ratio_range: tuple[float, float] = LOG_RATIO_RANGE

    def decode(self, priors: Tensor, codes: Tensor, image_size: Any, strides: Any) -> Tensor:
        stds, means = codes.new_tensor((self.stds, self.means))[:, :, None]
        shift, growth = (codes.T.contiguous() * stds + means).split_with_sizes((2, 2))
        low, high = priors.T.contiguous().split_with_sizes((2, 2))
        size = high - low
        centre = (low + high) * 0.5 + size * shift
        half = size * growth.clamp(*self.log_ratio_range).exp() * 0.5
        return _boxes(centre - half, centre + half, image_size if self.clip else None)


@dataclass(frozen=True)
class DistanceCoder:
    """The distances from a point to the four sides, in pixels (FCOS)."""

    clip: bool = True

    def decode(self, priors: Tensor, codes: Tensor, image_size: Any, strides: Any) -> Tensor:
        before, after = codes.T.split_with_sizes((2, 2))
        return _boxes(priors.T - before, priors.T + after, image_size if self.clip else None)


@dataclass(frozen=True, eq=False)
class DistributionCoder:
    """For each side, logits over distances from the anchor's centre (GFL)."""

    steps: Tensor  # (D / 4,) those distances, in strides
    coder: Coder = DistanceCoder()  # of the expected distances

    def decode(self, priors: Tensor, codes: Tensor, image_size: Any, strides: Any) -> Tensor:
        shares = codes.T.unflatten(0, (4, len(self.steps))).softmax(1)
        distances = (shares * self.steps.to(codes)[:, None]).sum(1) * strides[:, 0]
        centres = (priors.T[:2] + priors.T[2:]) / 2
        return self.coder.decode(centres.T, distances.T, image_size, strides)


@dataclass(frozen=True)
class CornerCoder:
    """Finished corners, in strides (TOOD)."""

    def decode(self, priors: Tensor, codes: Tensor, image_size: Any, strides: Any) -> Tensor:
        return codes * strides[:, :1]


@dataclass(frozen=True)
class CellCoder:
    """A centre's shift from a point, and the logs of the sides, in strides (YOLOX)."""

    def decode(self, priors: Tensor, codes: Tensor, image_size: Any, strides: Any) -> Tensor:
        shift, growth = codes.T.split_with_sizes((2, 2))
        centre, half = shift * strides.T + priors.T, growth.exp() * strides.T / 2
        return _boxes(centre - half, centre + half, None)


@dataclass(frozen=True)
class HostCoder:
    """Any other coder, as a function of priors, codes and the image's size."""

    function: Callable[[Tensor, Tensor, Any], Tensor]

    def decode(self, priors: Tensor, codes: Tensor, image_size: Any, strides: Any) -> Tensor:
        return self.function(priors, codes, image_size)


def _boxes(low: Tensor, high: Tensor, image_size: Size | None) -> Tensor:
    corners = torch.cat([low, high])
    if image_size is not None:
        corners[0::2].clamp_(0, image_size[1])
        corners[1::2].clamp_(0, image_size[0])
    return corners.T


def at_least(size: float) -> float:
    """The `min_size` that keeps a side of exactly `size`. A side must exceed a `min_size`."""
    pair = torch.tensor([size, -torch.inf], dtype=torch.float32, device='cpu')
    return torch.nextafter(*pair).item()


def listed(pairs: Any) -> Any:
    """The images' sizes or scales as numbers, if they came as a tensor."""
    return pairs.tolist() if isinstance(pairs, Tensor) else pairs


def rescaled(boxes: Tensor, scale: Scale | None) -> Tensor:
    """Divides boxes by the scale, which maps them back to the original image."""
    if scale is None:
        return boxes
    x, y = scale
    return boxes * boxes.new_tensor((1 / x, 1 / y) * 2)


def is_large(boxes: Tensor, min_size: float) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(1)
    return torch.minimum(x2 - x1, y2 - y1) > min_size


def scores_of_large(scores: Tensor, boxes: Tensor, min_size: float) -> Tensor:
    """The (N,) scores, with NaN, which is no candidate, for boxes that are too small."""
    return scores if min_size < 0 else torch.where(is_large(boxes, min_size), scores, torch.nan)
