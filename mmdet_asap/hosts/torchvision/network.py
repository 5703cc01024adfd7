"""The parts of torchvision's detectors, and its blocks as fused units."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.ssd import SSD
from torchvision.models.resnet import BasicBlock, Bottleneck

from ..inference import Line
from ..network.detectors import Anatomy, prepare_detectors
from ..network.fusion import Fused, FusedResidual, Unit
from ..network.parts import is_fusing

_STEM = ['conv1', 'bn1', 'relu']


class FusedBasicBlock(FusedResidual, BasicBlock):
    def units(self) -> Sequence[Unit]:
        return [Unit(self.conv1, self.bn1, self.relu), Unit(self.conv2, self.bn2, self.relu)]


class FusedBottleneck(FusedResidual, Bottleneck):
    def units(self) -> Sequence[Unit]:
        pairs = (self.conv1, self.bn1), (self.conv2, self.bn2), (self.conv3, self.bn3)
        return [Unit(*pair, self.relu) for pair in pairs]


class FusedBody(Fused, IntermediateLayerGetter):
    """It holds the layers of a ResNet's stem one by one."""

    def forward(self: Any, x: Tensor) -> dict[str, Tensor]:
        units = self.units() if is_fusing() else ()
        if not units:
            return super().forward(x)
        x, maps = units[0](x), OrderedDict()
        for name in list(self)[len(_STEM) :]:
            x = self[name](x)
            if name in self.return_layers:
                maps[self.return_layers[name]] = x
        return maps

    def units(self: Any) -> Sequence[Unit]:
        if list(self)[: len(_STEM)] != _STEM or self.return_layers.keys() & _STEM:
            return []
        return [Unit(*(self[name] for name in _STEM))]


_ANATOMY = Anatomy(
    package='torchvision',
    detectors=(GeneralizedRCNN, RetinaNet, FCOS, SSD),
    heads=r'head|rpn\.head|roi_heads\.(box|mask|keypoint)_head',
    precise=r'regression_head\.(bbox_reg|module_list\.\d+)',
    blocks={
        BasicBlock: FusedBasicBlock,
        Bottleneck: FusedBottleneck,
        IntermediateLayerGetter: FusedBody,
    },
)


def prepare_network(model: nn.Module, precision: str) -> Iterator[Line]:
    return prepare_detectors(model, precision, _ANATOMY)
