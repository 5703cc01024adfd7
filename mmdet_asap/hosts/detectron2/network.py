"""The parts of Detectron2's models, and its blocks as fused units."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch.nn.functional as F
from detectron2.layers import Conv2d
from detectron2.modeling import GeneralizedRCNN, ProposalNetwork
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem, BottleneckBlock
from detectron2.modeling.meta_arch.dense_detector import DenseDetector
from torch import Tensor, nn

from ..inference import Line
from ..network.detectors import Anatomy, prepare_detectors
from ..network.fusion import (
    Fused,
    FusedMaxPool,
    FusedResidual,
    Unit,
    can_fold,
    is_watched,
    runs_as,
)
from ..network.parts import is_fusing

_RELU, _POOL = nn.ReLU(inplace=True), FusedMaxPool(3, 2, 1)


class _ConvUnit(Unit):
    """Detectron2's Conv2d, whose own `forward` would apply the norm a second time."""

    def __call__(self, x: Tensor, shortcut: Tensor | None = None, spare: bool = False) -> Tensor:
        return self.convolve(x, shortcut, spare)

    @property
    def folds(self) -> bool:
        return can_fold(self.norm)


class FusedConv2d(Fused, Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        units = self.units() if is_fusing() and x.dim() == 4 and x.numel() else ()
        return units[0](x) if units else super().forward(x)

    def units(self) -> Sequence[Unit]:
        activation = _RELU if self.activation in (F.relu, F.relu_) else self.activation
        if isinstance(self.padding, str) or not isinstance(activation, nn.Module | None):
            return []
        return [_ConvUnit(self, self.norm, activation)]


class _FusedBlock(FusedResidual):
    @property
    def downsample(self) -> Any:  # type: ignore[override]
        return self.shortcut

    def is_fused(self) -> bool:
        return super().is_fused() and bool(self.units())

    def forward(self, x: Tensor, spare: bool = False) -> Tensor:
        # Res5ROIHeads runs its blocks on no RoIs too.
        return super().forward(x, spare) if x.numel() else super(FusedResidual, self).forward(x)


class FusedBasicBlock(_FusedBlock, BasicBlock):
    def units(self) -> Sequence[Unit]:
        return _with_relu(self.conv1, self.conv2)


class FusedBottleneckBlock(_FusedBlock, BottleneckBlock):
    def units(self) -> Sequence[Unit]:
        return _with_relu(self.conv1, self.conv2, self.conv3)


class FusedStem(Fused, BasicStem):
    def forward(self, x: Tensor) -> Tensor:
        units = self.units() if is_fusing() else ()
        return _POOL(units[0](x)) if units else super().forward(x)

    def units(self) -> Sequence[Unit]:
        return _with_relu(self.conv1)


def _with_relu(*convs: Any) -> list[Unit]:
    """None at all, unless each convolution can be fused."""
    for conv in convs:
        if not runs_as(conv, Conv2d) or is_watched(conv) or conv.activation is not None:
            return []
    return [_ConvUnit(conv, conv.norm, _RELU) for conv in convs]


_ANATOMY = Anatomy(
    package='detectron2',
    detectors=(GeneralizedRCNN, ProposalNetwork, DenseDetector),
    heads=r'head|proposal_generator\.rpn_head|roi_heads\.(res5|(box|mask|keypoint)_head(\.\d+)?)',
    precise=r'bbox_pred|predictor|score_lowres',
    blocks={
        Conv2d: FusedConv2d,
        BasicBlock: FusedBasicBlock,
        BottleneckBlock: FusedBottleneckBlock,
        BasicStem: FusedStem,
    },
)


def prepare_network(model: nn.Module, precision: str) -> Iterator[Line]:
    return prepare_detectors(model, precision, _ANATOMY)
