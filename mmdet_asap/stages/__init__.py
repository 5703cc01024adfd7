"""What a detector does between and after its layers, as functions of tensors and frozen settings.

A stage knows no framework: its settings hold all that frameworks differ in. It takes a whole
batch, and returns padded tensors with counts, which `per_image` cuts.

Shapes:
    B  images            L  levels               H, W  cells of a level
    A  templates a cell  C  classes              R     RoIs
    N  candidates        K  rows of a result     D     numbers that code a box
"""

from ..ops.detections import Detections
from ..ops.nms_config import NMSConfig, read_rule
from .boxes import BoxSettings, final_boxes
from .coders import (
    CellCoder,
    Coder,
    CornerCoder,
    DeltaCoder,
    DistanceCoder,
    DistributionCoder,
    HostCoder,
    at_least,
)
from .dense import DenseSettings, dense_detections
from .dynamic_masks import DynamicSettings, dynamic_maps, with_kernels
from .levels import Level, anchor_level, point_level
from .masks import MaskSettings, SoftMaskSettings, final_masks, soft_masks
from .methods import ASAPNMS, MaxPoolNMS, ProposalNMS
from .pooling import PoolingSettings, can_pool, pool
from .proposals import ProposalSettings, proposal_work, propose
from .queries import QuerySettings, query_detections
from .query_masks import QueryMaskSettings, panoptic_map, query_instances
from .results import per_image
from .solo import SOLOSettings, solo_detections
from .whole_masks import WholeMaskSettings, whole_masks

__all__ = [
    'ASAPNMS',
    'BoxSettings',
    'CellCoder',
    'Coder',
    'CornerCoder',
    'DeltaCoder',
    'DenseSettings',
    'Detections',
    'DistanceCoder',
    'DistributionCoder',
    'DynamicSettings',
    'HostCoder',
    'Level',
    'MaskSettings',
    'MaxPoolNMS',
    'NMSConfig',
    'PoolingSettings',
    'ProposalNMS',
    'ProposalSettings',
    'QueryMaskSettings',
    'QuerySettings',
    'SOLOSettings',
    'SoftMaskSettings',
    'WholeMaskSettings',
    'anchor_level',
    'at_least',
    'can_pool',
    'dense_detections',
    'dynamic_maps',
    'final_boxes',
    'final_masks',
    'panoptic_map',
    'per_image',
    'point_level',
    'pool',
    'proposal_work',
    'propose',
    'query_detections',
    'query_instances',
    'read_rule',
    'soft_masks',
    'solo_detections',
    'whole_masks',
    'with_kernels',
]

# Pickles then name this package, and not a file that may move.
for _name in __all__:
    globals()[_name].__module__ = __name__
