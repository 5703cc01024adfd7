"""The maps of RTMDet-Ins and CondInst: each detection has the weights of a small network.

P is the number of those weights, and h, w are the cells of the map that the networks run on.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from ..ops.detections import Detections
from .levels import Level
from .results import without_spare_rows
from .whole_masks import chunks

_IN_CACHE = 1 << 18  # floats of a hidden layer that a CPU works on at a time


def with_kernels(
    found: Detections, kernel_maps: Sequence[Tensor], levels: Sequence[Level], classes: int
) -> tuple[Detections, Tensor, Tensor]:
    """Looks up what lies at the point of each of a dense head's `indexed` detections.

    Returns the detections with their labels, (B, K, P) kernels from each level's (B, P, H, W) maps,
    and (B, K, 4) priors, each a point's x and y, and then its strides.
    """
    found = without_spare_rows(found)
    indices = found.labels.clamp(min=0)
    numbers, kernels, priors = indices // classes, None, None
    for maps, level in zip(kernel_maps, levels, strict=True):
        height, width = maps.shape[2:]
        cells = numbers.clamp(min=0, max=height * width - 1)
        own = (
            maps.flatten(2)
            .transpose(1, 2)
            .gather(1, cells[..., None].expand(-1, -1, maps.shape[1]))
        )
        (x, y), (across, down), rows = level.corners[:2], level.stride, cells // width
        xs, ys = (cells - rows * width).float() * across + x, rows.float() * down + y
        places = torch.stack([xs, ys, torch.full_like(xs, across), torch.full_like(xs, down)], 2)
        is_reached = numbers[..., None] >= 0
        kernels = own if kernels is None else torch.where(is_reached, own, kernels)
        priors = places if priors is None else torch.where(is_reached, places, priors)
        numbers = numbers - height * width
    assert kernels is not None and priors is not None
    labels = torch.where(found.labels < 0, found.labels, indices % classes)
    return found._replace(labels=labels), kernels.detach().float(), priors


@dataclass(frozen=True)
class DynamicSettings:
    """The settings of `dynamic_maps`.

    Attributes:
        level: where the cells of the features lie.
        widths: each layer's outputs. A kernel holds all layers' weights, and then their biases.
        reach: a cell's distance from a detection's point is measured in this many of its strides.
    """

    level: Level
    widths: tuple[int, ...]
    reach: float


def dynamic_maps(
    features: Tensor, kernels: Tensor, priors: Tensor, settings: DynamicSettings
) -> Tensor:
    """(B, K, h, w) logits, from (B, C, h, w) features and the results of `with_kernels`."""
    features, kernels = features.detach().float(), kernels.detach().float()
    batch, channels, height, width = features.shape
    widths, level = settings.widths, settings.level
    counts = [a * b for a, b in zip((channels + 2, *widths), widths, strict=False)]
    parts = kernels.tensor_split(list(accumulate([*counts, *widths[:-1]])), 2)
    weights = [own.unflatten(2, (n, -1)) for own, n in zip(parts, widths, strict=False)]
    biases = [own[..., None] for own in parts[len(widths) :]]

    # The first layer's inputs start with the point less the cell. With the point's share moved
    # into the bias, all detections read the same map.
    spatial = weights[0][..., :2] / (priors[..., 2, None, None] * settings.reach)
    biases[0] = biases[0] + (spatial * priors[..., None, :2]).sum(3, keepdim=True)
    weights[0] = torch.cat([-spatial, weights[0][..., 2:], biases[0]], 3)
    xs, ys = (
        torch.arange(side, device=features.device).float() * stride + first
        for side, stride, first in zip((width, height), level.stride, level.corners, strict=False)
    )
    ones = torch.ones_like(features[:, :1])
    inputs = torch.cat([ones * xs, ones * ys[:, None], features, ones], 1).flatten(2)

    maps, each = [], batch * max(widths) * height * width
    for part in chunks(kernels.shape[1], each, features, _IN_CACHE << 5 * (not features.is_cpu)):
        first = weights[0][:, part]
        x = (first.flatten(1, 2) @ inputs).unflatten(1, first.shape[1:3])
        for weight, bias in zip(weights[1:], biases[1:], strict=True):
            x = (weight[:, part] @ x.relu_()).add_(bias[:, part])
        maps.append(x[:, :, 0])
    return torch.cat(maps, 1).unflatten(2, (height, width))
