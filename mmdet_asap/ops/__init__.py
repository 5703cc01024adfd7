"""Tensors in, tensors out. These ops import neither mmdet nor mmengine."""

from . import detections, layers, mask_bits, maxpool  # noqa: F401 (the library needs them declared)
from .attention import deformable_attention
from .greedy import batched_nms, multiclass_nms, nms, soft_nms
from .masks import (
    ResizedMasks,
    Resizing,
    paste_masks,
    paste_masks_rle,
    resize_masks,
    resize_masks_rle,
)
from .pooling import roi_align
from .proposals import Proposals, asap_nms, rpn_proposals
from .selection import Selection, select
from .table import NeighborTable, neighbor_table

__all__ = [
    'NeighborTable',
    'Proposals',
    'ResizedMasks',
    'Resizing',
    'Selection',
    'asap_nms',
    'batched_nms',
    'deformable_attention',
    'multiclass_nms',
    'neighbor_table',
    'nms',
    'paste_masks',
    'paste_masks_rle',
    'resize_masks',
    'resize_masks_rle',
    'roi_align',
    'rpn_proposals',
    'select',
    'soft_nms',
]

# Pickles then name this package, and not a file that may move.
for _name in __all__:
    globals()[_name].__module__ = __name__
