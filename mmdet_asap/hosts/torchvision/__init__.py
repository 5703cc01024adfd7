"""torchvision as a host."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from ..conventions import network_parts, set_gamma
from ..table import Part, joined, stage_part, table_parts
from .dense import FCOSMixin, RetinaNetMixin, SSDMixin
from .final_scores import DETECTORS, final_scores, final_scores_parts
from .layers import TorchvisionDetector, TorchvisionLayers
from .rcnn import MasksMixin, PoolerMixin, RoIHeadsMixin, RPNMixin

__all__ = ['final_scores', 'final_scores_parts', 'parts', 'set_gamma']

_MIXINS = RPNMixin, PoolerMixin, RoIHeadsMixin, RetinaNetMixin, FCOSMixin, SSDMixin
_TABLE: dict[type, Any] = {mixin.replaces: mixin for mixin in _MIXINS}


def parts(model: nn.Module, network: str | None) -> Iterator[Part]:
    for path, module in model.named_modules():
        if isinstance(module, GeneralizedRCNN):
            if getattr(module.roi_heads, 'mask_head', None) is not None:
                yield stage_part(joined(path, 'transform'), module.transform, MasksMixin)
    yield from table_parts(model, _TABLE)
    yield from final_scores_parts(model)
    yield from network_parts(model, DETECTORS, (TorchvisionDetector, TorchvisionLayers), network)
