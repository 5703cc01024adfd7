"""torchvision as a host."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from ..inference import Line, joined, replace_parts
from .dense import FCOSMixin, RetinaNetMixin, SSDMixin
from .network import prepare_network
from .rcnn import MasksMixin, PoolerMixin, RoIHeadsMixin, RPNMixin

_MIXINS = RPNMixin, PoolerMixin, RoIHeadsMixin, RetinaNetMixin, FCOSMixin, SSDMixin


def accelerate(model: nn.Module, gamma: float | None, network: str | None) -> Iterator[Line]:
    """Changes the model as it is iterated."""
    yield from replace_parts(_parts(model), gamma)
    if network is not None:
        yield from prepare_network(model, network)


def _parts(model: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    for path, module in model.named_modules():
        yield from ((path, module, each) for each in _MIXINS if isinstance(module, each.replaces))
        if isinstance(module, GeneralizedRCNN):
            if getattr(module.roi_heads, 'mask_head', None) is not None:
                yield joined(path, 'transform'), module.transform, MasksMixin
