"""mmcv's and MMDetection's blocks, as fused units."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmdet.models import FPN, ResNet, RPNHead
from mmdet.models.backbones.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from ..network.fusion import Fused, FusedResidual, Unit, is_watched
from ..network.pages import large_empty
from ..network.parts import is_fusing


class FusedConvModule(Fused, ConvModule):
    def forward(self: Any, x: Tensor, activate: bool = True, norm: bool = True) -> Tensor:
        if not (is_fusing() and activate and norm and (units := self.units())):
            return super().forward(x, activate, norm)
        return units[0](self.padding_layer(x) if self.with_explicit_padding else x)

    def units(self) -> Sequence[Unit]:
        if self.order != ('conv', 'norm', 'act'):
            return []
        return [Unit(self.conv, self.norm, self.activate if self.with_activation else None)]


class FusedBasicBlock(FusedResidual, BasicBlock):
    def units(self) -> Sequence[Unit]:
        return [Unit(self.conv1, self.norm1, self.relu), Unit(self.conv2, self.norm2, self.relu)]


class FusedBottleneck(FusedResidual, Bottleneck):
    def is_fused(self) -> bool:
        return not self.with_plugins and super().is_fused()

    def units(self) -> Sequence[Unit]:
        pairs = (self.conv1, self.norm1), (self.conv2, self.norm2), (self.conv3, self.norm3)
        return [] if self.with_plugins else [Unit(*pair, self.relu) for pair in pairs]


class FusedResNet(Fused, ResNet):
    def forward(self: Any, x: Tensor) -> tuple[Tensor, ...]:
        if not is_fusing():
            return super().forward(x)
        x = self.maxpool(self.stem(x) if self.deep_stem else self.units()[0](x))
        maps = []
        for stage, name in enumerate(self.res_layers):
            x = getattr(self, name)(x)
            if stage in self.out_indices:
                maps.append(x)
        return tuple(maps)

    def units(self) -> Sequence[Unit]:
        return [] if self.deep_stem else [Unit(self.conv1, self.norm1, self.relu)]


class FusedFPN(FPN):
    """Adds each lateral onto the upsampled level above it, and so makes one map, not three."""

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if not (
            is_fusing()
            and self.upsample_cfg == {'mode': 'nearest'}
            and len(inputs) == len(self.in_channels)
            and all(map(_is_linear, self.lateral_convs))
        ):
            return super().forward(inputs)
        used = inputs[self.start_level : self.backbone_end_level]
        laterals: list[Tensor] = []
        for conv, x in zip(reversed(self.lateral_convs), reversed(used), strict=True):
            above = _upsampled(laterals[0], x.shape[2:]) if laterals else None
            laterals.insert(0, conv.units()[0](x, above, spare=True))
        maps = [self.fpn_convs[level](x) for level, x in enumerate(laterals)]
        sources = {'on_input': used[-1], 'on_lateral': laterals[-1], 'on_output': maps[-1]}
        for level in range(len(laterals), self.num_outs):
            if not self.add_extra_convs:
                maps.append(F.max_pool2d(maps[-1], 1, stride=2))
            elif level == len(laterals):
                maps.append(self.fpn_convs[level](sources[self.add_extra_convs]))
            else:
                x = F.relu(maps[-1]) if self.relu_before_extra_convs else maps[-1]
                maps.append(self.fpn_convs[level](x))
        return tuple(maps)


class FusedRPNHead(RPNHead):
    def forward_single(self, x: Tensor) -> Any:
        if not is_fusing():
            return super().forward_single(x)
        x = Unit(self.rpn_conv, activation=nn.ReLU())(x)
        return Unit(self.rpn_cls)(x), Unit(self.rpn_reg)(x)


BLOCKS: dict[type, type] = {
    ConvModule: FusedConvModule,
    BasicBlock: FusedBasicBlock,
    Bottleneck: FusedBottleneck,
    ResNet: FusedResNet,
    FPN: FusedFPN,
    RPNHead: FusedRPNHead,
}


def _is_linear(lateral: Any) -> bool:
    return (
        isinstance(lateral, FusedConvModule)
        and bool(lateral.units())
        and not (lateral.with_activation or any(map(is_watched, lateral.modules())))
    )


def _upsampled(coarse: Tensor, size: Sequence[int]) -> Tensor:
    batch, channels, height, width = coarse.shape
    fine = None
    if coarse.is_cpu and size == (2 * height, 2 * width):
        fine = large_empty((batch, height, 2, width, 2, channels), coarse.dtype)
    if fine is None:
        return F.interpolate(coarse, size=size)
    fine.copy_(coarse.permute(0, 2, 3, 1)[:, :, None, :, None])
    return fine.view(batch, *size, channels).permute(0, 3, 1, 2)
