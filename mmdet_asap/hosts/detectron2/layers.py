"""`network=` in Detectron2: its fused blocks and its parts."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem, BottleneckBlock
from torch import nn

from ...layers.backend import Conv
from ...layers.blocks import FUSERS, Residual, max_pool_3x3_s2
from ...layers.packing import LayerTable, Packer
from ..conventions import PackedDetector, raw_outputs, takes_precision
from ..layers import PackedLayers, detector_call
from ..swap import Rank, mixin

Forward = Callable[..., Any] | None

_HEADS = r'head|proposal_generator\.rpn_head|roi_heads\.(res5|(box|mask|keypoint)_head(\.\d+)?)'
_IN_FP32 = re.compile(r'.*\.(bbox_pred|predictor|score_lowres|conv2_offset)')


def _conv(conv: Any, packer: Packer, then_relu: bool = False) -> Conv | None:
    """Detectron2's Conv2d holds its own norm and activation."""
    if not packer.is_conv(conv, (Conv2d,)) or (then_relu and conv.activation is not None):
        return None
    is_relu = then_relu or conv.activation in (F.relu, F.relu_)
    return packer.conv_weights(conv, conv.norm, nn.ReLU(True) if is_relu else conv.activation)


def _residual(block: Any, packer: Packer, depth: int) -> Forward:
    convs: list[Any] = [_conv(getattr(block, f'conv{i + 1}'), packer, True) for i in range(depth)]
    return None if None in convs else Residual(convs, block.shortcut)


def _stem(stem: Any, packer: Packer) -> Forward:
    conv = _conv(stem.conv1, packer, then_relu=True)
    return None if conv is None else lambda x: max_pool_3x3_s2(conv(x))


@mixin('detectron2.layers', Rank.LAYERS)
class Detectron2Layers(PackedLayers):
    _layer_table = LayerTable(
        partial(takes_precision, _HEADS, _IN_FP32),
        fusers={
            **FUSERS,
            Conv2d: _conv,
            BasicBlock: partial(_residual, depth=2),
            BottleneckBlock: partial(_residual, depth=3),
            BasicStem: _stem,
        },
        frozen_norms=(FrozenBatchNorm2d,),
        needs_contiguous=lambda name: name == 'detectron2.layers.deform_conv',
        # Only training reaches these.
        safe_views={'mask_rcnn_loss', 'keypoint_rcnn_loss', 'heatmaps_to_keypoints'},
    )


@mixin('detectron2.detector', Rank.LAYERS)
class Detectron2Detector(PackedDetector):
    _heads = _HEADS
    _packages = 'detectron2.modeling.', 'detectron2.layers.'

    def inference(self, *args: Any, **kwargs: Any) -> Any:
        with detector_call(False, partial(raw_outputs, self)):
            return super().inference(*args, **kwargs)  # type: ignore[misc]
