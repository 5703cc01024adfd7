"""Tensors in, tensors out. These ops import neither mmdet nor mmengine."""

from . import detections, layers, maxpool  # noqa: F401 (declares them before the library loads)
from .attention import deformable_attention
from .greedy import batched_nms, multiclass_nms, nms, soft_nms
from .masks import paste_masks, paste_masks_rle
from .pooling import roi_align
from .proposals import Proposals, asap_nms, rpn_proposals
from .selection import Selection, select
from .table import NeighborTable, neighbor_table

__all__ = [
    'NeighborTable',
    'Proposals',
    'Selection',
    'asap_nms',
    'batched_nms',
    'deformable_attention',
    'multiclass_nms',
    'neighbor_table',
    'nms',
    'paste_masks',
    'paste_masks_rle',
    'roi_align',
    'rpn_proposals',
    'select',
    'soft_nms',
]

# Pickles then name this package, and not a file that may move.
for _name in __all__:
    globals()[_name].__module__ = __name__
