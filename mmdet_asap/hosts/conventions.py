"""Conventions that Detectron2 and torchvision have in common, in the stages' terms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..ops.arguments import as_limit, as_numbers, as_whole, check_fraction, check_positive
from ..ops.by_class import read_threshold
from ..stages import DeltaCoder, Level, ProposalNMS, Rule, anchor_level, read_rule
from .cache import cached


def delta_coder(weights: Any, clamp: float, clip: bool = True) -> DeltaCoder:
    """Deltas are divided by `weights`. `clamp` bounds a box's growth, but not its shrinking."""
    stds = [1 / check_positive('weights', weight) for weight in as_numbers('weights', weights, 4)]
    return DeltaCoder(stds=tuple(stds), clip=clip, log_ratio_range=(-math.inf, clamp))


def greedy(name: str, iou_threshold: Any) -> Rule:
    return read_rule(dict(iou_threshold=read_threshold(name, iou_threshold, check_fraction)))


def count(name: str, value: Any) -> int | None:
    """The end of a slice of the best. None: all."""
    limit = as_limit(name, value)
    if limit < 0 and value is not None and value < 0:
        raise InputError(f'{name} is {as_whole(name, value)}: set it to 0 or more.')
    return None if limit < 0 else limit


def grid_levels(
    generator: Any,
    templates: Sequence[Tensor],
    strides: Sequence[Any],
    offset: float = 0,
    method: ProposalNMS | None = None,
) -> tuple[Level, ...]:
    """Each level of an anchor generator. They are kept with it."""
    if len(templates) != len(strides):
        raise InputError(
            f'Got anchors for {len(templates)} levels, and {len(strides)} maps: match the anchor '
            'generator to the backbone.'
        )

    def make() -> tuple[Level, ...]:
        pairs = zip(templates, strides, strict=True)
        return tuple(anchor_level(corners, stride, offset, method) for corners, stride in pairs)

    corners = [level.tolist() for level in templates]
    return cached(generator, (corners, list(strides), offset, method and vars(method)), make)


def finest_scale(size: float, level: int, finest_level: int) -> float:
    """For the FPN paper's rule, by which an RoI of this `size` takes this `level`."""
    return check_positive('the canonical size', size) * 2.0 ** (finest_level - level)


def numbered_rois(boxes: Sequence[Tensor]) -> Tensor:
    """(R, 5) rows of image index and corners, from each image's corners."""
    pad = torch.nn.functional.pad
    return torch.cat([pad(own.detach().float(), (1, 0), value=i) for i, own in enumerate(boxes)])
