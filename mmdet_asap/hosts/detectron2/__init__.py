"""Detectron2 as a host."""

from collections.abc import Iterator
from typing import Any

from detectron2.modeling import GeneralizedRCNN, RetinaNet
from detectron2.modeling.meta_arch.dense_detector import DenseDetector
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import Res5ROIHeads, ROIHeads, StandardROIHeads
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from torch import nn

from ..inference import Line, replace_parts
from .anchor_heads import RetinaNetMixin, RPNMixin
from .masks import MasksMixin
from .network import prepare_network
from .roi_heads import CascadeMixin, PoolerMixin, Res5Mixin, StandardMixin

# A subclass comes before its base.
_MIXIN_OF: dict[type, Any] = {
    RPN: RPNMixin,
    ROIPooler: PoolerMixin,
    CascadeROIHeads: CascadeMixin,
    StandardROIHeads: StandardMixin,
    Res5ROIHeads: Res5Mixin,
    ROIHeads: None,
    RetinaNet: RetinaNetMixin,
    DenseDetector: None,
}


def accelerate(model: nn.Module, gamma: float | None, network: str | None) -> Iterator[Line]:
    """Changes the model as it is iterated."""
    yield from replace_parts(_parts(model), gamma)
    if network is not None:
        yield from prepare_network(model, network)


def _parts(model: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    for path, module in model.named_modules():
        if kind := next((kind for kind in _MIXIN_OF if isinstance(module, kind)), None):
            yield path, module, _MIXIN_OF[kind]
        elif isinstance(module, GeneralizedRCNN) and getattr(module.roi_heads, 'mask_on', False):
            yield path, module, MasksMixin
