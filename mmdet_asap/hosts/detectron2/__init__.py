"""Detectron2 as a host."""

from collections.abc import Iterator
from typing import Any

from detectron2.modeling import GeneralizedRCNN, ProposalNetwork
from detectron2.modeling.meta_arch.dense_detector import DenseDetector
from detectron2.modeling.roi_heads import ROIHeads
from torch import nn

from ..conventions import network_parts, set_gamma
from ..table import Part, stage_part, table_parts
from .anchor_heads import RetinaNetMixin, RPNMixin
from .final_scores import final_scores, final_scores_parts
from .layers import Detectron2Detector, Detectron2Layers
from .masks import MasksMixin
from .roi_heads import CascadeMixin, PoolerMixin, Res5Mixin, StandardMixin

__all__ = ['final_scores', 'final_scores_parts', 'parts', 'set_gamma']

_MIXINS = RPNMixin, PoolerMixin, CascadeMixin, StandardMixin, Res5Mixin, RetinaNetMixin
_NO_STAGE = 'we have no stage for this class. For speed there, call mmdet_asap.ops in its code.'
_TABLE: dict[type, Any] = {
    **{mixin.replaces: mixin for mixin in _MIXINS},
    **dict.fromkeys((ROIHeads, DenseDetector), _NO_STAGE),
}
_DETECTORS = GeneralizedRCNN, ProposalNetwork, DenseDetector


def parts(model: nn.Module, network: str | None) -> Iterator[Part]:
    for path, module in model.named_modules():
        if isinstance(module, GeneralizedRCNN) and getattr(module.roi_heads, 'mask_on', False):
            yield stage_part(path, module, MasksMixin)
    yield from table_parts(model, _TABLE)
    yield from final_scores_parts(model)
    yield from network_parts(model, _DETECTORS, (Detectron2Detector, Detectron2Layers), network)
