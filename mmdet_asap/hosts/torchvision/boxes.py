"""torchvision's coder and anchors as the stages', and their results as its dicts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.anchor_utils import AnchorGenerator

from ...stages import DeltaCoder, Detections, Level, ProposalNMS, per_image
from ..conventions import delta_coder, grid_levels
from ..stage import check_skipped_module, check_stock_methods

HOST = 'torchvision'


def check_coder(coder: Any, stock: type) -> None:
    check_stock_methods(coder, stock, ('decode', 'decode_single'))


def coder_of(coder: Any) -> DeltaCoder:
    check_coder(coder, BoxCoder)
    return delta_coder(coder.weights, coder.bbox_xform_clip)


def check_generator(generator: Any, stock: type = AnchorGenerator) -> None:
    check_skipped_module(generator, stock, ('forward', 'grid_anchors', '_grid_default_boxes'))


def anchor_levels(
    generator: Any, images: Any, maps: Sequence[Tensor], method: ProposalNMS | None = None
) -> tuple[Level, ...]:
    """Strides are rounded down from the batch's size, so they change with it."""
    height, width = images.tensors.shape[-2:]
    strides = [(width // level.shape[3], height // level.shape[2]) for level in maps]
    return grid_levels(generator, generator.cell_anchors, strides, method=method)


def as_dicts(found: Detections, dtype: torch.dtype, first_label: int) -> list[dict[str, Tensor]]:
    fields = found.boxes.to(dtype), found.scores.to(dtype), found.labels + first_label
    names = 'boxes', 'scores', 'labels'
    return [dict(zip(names, rows, strict=True)) for rows in per_image(found.counts, *fields)]
