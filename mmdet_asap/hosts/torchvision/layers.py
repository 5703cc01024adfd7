"""`network=` in torchvision: its fused blocks and its parts."""

import re
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import FrozenBatchNorm2d

from ...layers.blocks import FUSERS, Residual, chain
from ...layers.packing import LayerTable, Packer
from ..conventions import PackedDetector, takes_precision
from ..layers import PackedLayers
from ..swap import Rank, mixin

_HEADS = r'head|rpn\.head|roi_heads\.(box|mask|keypoint)_head'
_IN_FP32 = re.compile(r'head\.regression_head\.(bbox_reg|module_list\.\d+)(\..*)?')


def _residual(block: Any, packer: Packer, depth: int) -> Residual:
    pairs = ((getattr(block, f'conv{i + 1}'), getattr(block, f'bn{i + 1}')) for i in range(depth))
    return Residual([packer.conv(*pair, block.relu) for pair in pairs], block.downsample)


def _body(body: Any, packer: Packer) -> Callable[[Tensor], dict[str, Tensor]]:
    """Chains the layers up to each map that is returned. A ResNet's stem lies here in pieces."""
    chains, layers, last = [], [], list(body)[-1]
    for name, layer in body.items():
        layers.append(layer)
        if name in body.return_layers or name == last:
            chains.append((body.return_layers.get(name), chain(layers, packer)))
            layers = []

    def forward(x: Tensor) -> dict[str, Tensor]:
        maps = OrderedDict()
        for name, run in chains:
            x = run(x)
            if name is not None:
                maps[name] = x
        return maps

    return forward


@mixin('torchvision.layers', Rank.LAYERS)
class TorchvisionLayers(PackedLayers):
    _layer_table = LayerTable(
        partial(takes_precision, _HEADS, _IN_FP32),
        fusers={
            **FUSERS,
            BasicBlock: partial(_residual, depth=2),
            Bottleneck: partial(_residual, depth=3),
            IntermediateLayerGetter: _body,
        },
        frozen_norms=(FrozenBatchNorm2d,),
        # These only split the channels, or view a weight.
        safe_views={
            'FCOSClassificationHead',
            'FCOSRegressionHead',
            'RetinaNetClassificationHead',
            'RetinaNetRegressionHead',
            'SSDFeatureExtractorVGG',
            'SSDScoringHead',
        },
    )


@mixin('torchvision.detector', Rank.LAYERS)
class TorchvisionDetector(PackedDetector):
    _heads = _HEADS
    _packages = ('torchvision.',)
