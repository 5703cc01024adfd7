"""`network=` in MMDetection: its fused blocks, its parts, and which of them hand maps on."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmcv import cnn
from mmcv.cnn.bricks.transformer import FFN, MultiheadAttention
from mmdet import models
from mmdet.models.backbones.csp_darknet import Focus
from mmdet.models.backbones.resnet import BasicBlock, Bottleneck
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.dense_heads.base_mask_head import BaseMaskHead
from mmdet.models.detectors import DetectionTransformer
from mmdet.models.layers import FrozenBatchNorm2d
from mmdet.models.roi_heads.shared_heads import ResLayer
from mmengine.model import ImgDataPreprocessor
from torch import Tensor, nn

from ...layers.blocks import FUSERS, Residual, chain, has_stock_module, upsampled
from ...layers.packing import LayerTable, Packer, runs_as
from ...layers.tensors import weight_of
from ..layers import PackedLayers, RawOutputs, detector_call, layer_parts, runs_library_code
from ..stage import has_stock_methods
from ..swap import Rank, mixin, stock_class
from ..table import Part, joined, without_row
from . import transformers
from .attention import AttentionMixin
from .mask_decoders import MaskFormerDecoderMixin
from .mmcv_ops import holds_ops
from .roi_heads import ExtractorMixin
from .settings import MMDetMixin
from .solo_heads import SOLOMixin

Forward = Callable[..., Any] | None

# Their `forward` computes no coordinates, but in the layers that _IN_FP32 names.
_PLAIN_HEADS = (
    models.RPNHead,
    models.RetinaHead,
    models.BBoxHead,
    models.ConvFCBBoxHead,
    models.FCNMaskHead,
    ResLayer,
)
_IN_FP32 = 'fc_cls', 'fc_reg', 'reg_ffn', 'retina_reg', 'conv_logits'
_HEADS = BaseDenseHead, BaseMaskHead, models.BBoxHead, models.FCNMaskHead, models.BaseRoIHead
_DETECTORS = (
    *(models.SingleStageDetector, models.TwoStageDetector, models.RPN),
    *(DetectionTransformer, models.MaskFormer),
)
_PASS_MAPS = (
    *('predict', 'extract_feat'),
    *('predict_bbox', 'predict_mask', '_bbox_forward', '_mask_forward', '_refine_roi'),
)


def _takes_precision(path: str, module: nn.Module) -> bool | None:
    kind, (parent, _, name) = stock_class(module), path.rpartition('.')
    if name in _IN_FP32 or 'offset' in name:
        return False
    if re.match(r'(backbone|neck)(\.|$)', path):
        return True
    is_hidden = (
        any(runs_as(kind, head) for head in _PLAIN_HEADS)
        or (isinstance(module, cnn.ConvModule) and module.with_activation)
        or isinstance(module, FFN | MultiheadAttention | AttentionMixin)
        or (isinstance(module, nn.Linear) and parent.endswith('fcs'))
    )
    return is_hidden or None


def _layers_of(block: Any) -> tuple[Any, Any, Any] | None:
    """Returns a ConvModule's convolution, norm and activation, if they run in that order."""
    if block.order != ('conv', 'norm', 'act'):
        return None
    return block.conv, block.norm, block.activate if block.with_activation else None


def _conv_module(block: Any, packer: Packer) -> Forward:
    if not (layers := _layers_of(block)):
        return None
    whole, pad = packer.conv(*layers), block.padding_layer if block.with_explicit_padding else None

    def forward(x: Tensor, activate: bool = True, norm: bool = True) -> Tensor:
        x = x if pad is None else pad(x)
        if activate and norm:
            return whole(x)
        for layer, is_wanted in zip(layers, (True, norm, activate), strict=True):
            x = layer(x) if is_wanted and layer is not None else x
        return x

    return forward


def _residual(block: Any, packer: Packer, depth: int) -> Forward:
    if getattr(block, 'with_plugins', False):
        return None
    pairs = ((getattr(block, f'conv{i + 1}'), getattr(block, f'norm{i + 1}')) for i in range(depth))
    return Residual([packer.conv(*pair, block.relu) for pair in pairs], block.downsample)


def _resnet(net: Any, packer: Packer) -> Forward:
    first = [net.stem] if net.deep_stem else [net.conv1, net.norm1, net.relu]
    stem, wanted = chain([*first, net.maxpool], packer), net.out_indices
    stages = [getattr(net, name) for name in net.res_layers]

    def forward(x: Tensor) -> tuple[Tensor, ...]:
        x, maps = stem(x), []
        for index, stage in enumerate(stages):
            x = stage(x)
            if index in wanted:
                maps.append(x)
        return tuple(maps)

    return forward


def _fpn(fpn: Any, packer: Packer) -> Forward:
    """Adds each lateral onto the upsampled level above it, and so makes one map, not three."""
    if fpn.upsample_cfg != {'mode': 'nearest'} or has_stock_module(fpn.lateral_convs):
        return None
    for block in fpn.lateral_convs:
        is_plain = runs_as(type(block), cnn.ConvModule) and not block.with_explicit_padding
        if not (is_plain and _layers_of(block)) or block.with_activation:
            return None
    convs = [packer.conv(block.conv, block.norm) for block in fpn.lateral_convs]
    outputs, levels = list(fpn.fpn_convs), slice(fpn.start_level, fpn.backbone_end_level)
    count, extra, with_relu = fpn.num_outs, fpn.add_extra_convs, fpn.relu_before_extra_convs
    expected = len(fpn.in_channels)

    def forward(inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        assert len(inputs) == expected  # as in stock
        laterals: list[Tensor] = []
        for conv, x in zip(reversed(convs), reversed(inputs[levels]), strict=True):
            above = upsampled(laterals[0], x.shape[2:]) if laterals else None
            laterals.insert(0, conv(x, above, inplace=True))
        maps = [outputs[level](x) for level, x in enumerate(laterals)]
        sources = dict(on_input=inputs[levels][-1], on_lateral=laterals[-1], on_output=maps[-1])
        for level in range(len(laterals), count):
            if not extra:
                maps.append(F.max_pool2d(maps[-1], 1, stride=2))
            elif level == len(laterals):
                maps.append(outputs[level](sources[extra]))
            else:
                maps.append(outputs[level](F.relu(maps[-1]) if with_relu else maps[-1]))
        return tuple(maps)

    return forward


def _focus(focus: Any, packer: Packer) -> Forward:
    """Stacks the four phases of YOLOX's picture straight into a channels-last map."""
    conv = focus.conv

    def forward(x: Tensor) -> Tensor:
        phases = [x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)]
        if not x.is_cpu:
            return conv(torch.cat(phases, 1))
        planes = [plane for phase in phases for plane in phase.unbind(1)]
        stacked = x.new_empty(*planes[0].shape, len(planes)).movedim(-1, 1)
        for channel, plane in zip(stacked.unbind(1), planes, strict=True):
            channel.copy_(plane)
        return conv(stacked)

    return forward


def _rpn_head(head: Any, packer: Packer) -> Forward:
    first, last = chain([head.rpn_conv, nn.ReLU()], packer), (head.rpn_cls, head.rpn_reg)

    def forward(x: Sequence[Tensor]) -> tuple[list[Tensor], ...]:
        levels = ([layer(hidden) for layer in last] for hidden in map(first, x))
        return tuple(map(list, zip(*levels, strict=True)))

    return forward


LAYERS = LayerTable(
    _takes_precision,
    fusers={
        **FUSERS,
        **transformers.FUSERS,
        cnn.ConvModule: _conv_module,
        BasicBlock: partial(_residual, depth=2),
        Bottleneck: partial(_residual, depth=3),
        models.ResNet: _resnet,
        Focus: _focus,
        models.FPN: _fpn,
        models.RPNHead: _rpn_head,
    },
    convs=(cnn.Conv2d,),
    linears=(cnn.Linear,),
    frozen_norms=(FrozenBatchNorm2d,),
    activations={cnn.Swish: ('swish',)},
    needs_contiguous=holds_ops,
    # These view a weight or tokens, split the channels, or join the rows. The survey runs them.
    safe_views={
        *('Conv2d', 'ConvTranspose2d', 'Linear', 'MaxPool2d', 'efficient_conv_bn_eval_forward'),
        *('conv_ws_2d', 'ConvAWS2d', 'NormedConv2d', 'LayerScale', 'BBoxHead'),
        *('SwinTransformer', 'ShiftWindowMSA', 'WindowMSA', 'PatchMerging'),
        *('ContextBlock', '_NonLocalNd', 'RSoftmax', 'SplitAttentionConv2d'),
        *('ConditionalAttention', 'MSDeformAttnPixelDecoder', 'SinePositionalEncoding'),
    },
    safe_mixins=(AttentionMixin, MaskFormerDecoderMixin, SOLOMixin),
)


@mixin('mmdet.layers', Rank.LAYERS)
class MMDetLayers(PackedLayers):
    _layer_table = LAYERS


@mixin('mmdet.detector', Rank.LAYERS)
class PackedDetector:
    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with detector_call(False, partial(_raw_outputs, self)):
            return super().predict(*args, **kwargs)  # type: ignore[misc]

    def loss(self, *args: Any, **kwargs: Any) -> Any:
        with detector_call(True):
            return super().loss(*args, **kwargs)  # type: ignore[misc]


def network_parts(module: Any, network: str | None, path: str = '') -> Iterator[Part]:
    is_detector = isinstance(module, models.BaseDetector)
    if is_detector:
        yield without_row(module, PackedDetector, is_for_network=True)
    if is_detector and hasattr(module, 'backbone'):
        yield from layer_parts(path, _with_layers(module), MMDetLayers, network)
        if stock_class(module.data_preprocessor) is models.DetDataPreprocessor:
            yield without_row(module.data_preprocessor, InPlacePreprocessor, is_for_network=True)
    elif isinstance(module, _HEADS):
        heads = _with_layers(module) if isinstance(module, models.BaseRoIHead) else [('', module)]
        yield from layer_parts(path, heads, MMDetLayers, network)
    else:
        for name, child in module.named_children():
            yield from network_parts(child, network, joined(path, name))


def _with_layers(module: nn.Module, path: str = '') -> Iterator[tuple[str, nn.Module]]:
    """Yields the children whose `forward` a detector or an RoI head calls."""
    for name, child in module.named_children():
        is_list = isinstance(child, models.BaseRoIHead | nn.ModuleList | nn.ModuleDict)
        is_torch = stock_class(child).__module__.startswith('torch.nn.')
        if is_list and name not in ('backbone', 'neck'):
            yield from _with_layers(child, joined(path, name))
        elif name in ('backbone', 'neck') or not (is_torch or 'teacher' in name):
            yield joined(path, name), child


def _raw_outputs(detector: Any) -> RawOutputs:
    """Returns the parts whose maps only a packed part or one of our stages reads."""
    if not _predicts_as(detector, *_DETECTORS):
        return {}
    heads = dict(_with_layers(detector))
    trunk = [heads.pop(name) for name in ('backbone', 'neck') if name in heads]
    heads.pop('data_preprocessor', None)
    if not isinstance(trunk[-1], PackedLayers):
        return {}
    if not all(runs_library_code(part, 'forward') for part in trunk):
        return {}
    head = heads.get('panoptic_head')
    if isinstance(head, PackedLayers) and isinstance(head, MaskFormerDecoderMixin):
        is_only_reader = runs_library_code(head, 'forward', 'predict')
        return dict.fromkeys(trunk if is_only_reader else trunk[:-1], 'bf16')
    roi_head, weight = getattr(detector, 'roi_head', None), weight_of(trunk[-1])
    if roi_head is None or _predicts_as(roi_head, models.StandardRoIHead, models.CascadeRoIHead):
        if all(_takes_any_map(head, weight) for head in heads.values()):
            return {**dict.fromkeys(trunk, 'bf16'), **dict.fromkeys(heads.values(), 'fp32')}
    return dict.fromkeys(trunk[:-1], 'bf16')


def _predicts_as(module: Any, *kinds: type) -> bool:
    """Tells whether the module passes maps from part to part just as one of these classes does."""
    return runs_library_code(module, 'predict') and any(
        isinstance(module, kind) and has_stock_methods(module, kind, _PASS_MAPS) for kind in kinds
    )


def _takes_any_map(head: Any, weight: Any) -> bool:
    if not runs_library_code(head, 'forward', 'predict'):
        return False
    if isinstance(head, ExtractorMixin):  # mmcv's op would convert the pyramid at each stage
        return weight is not None and weight.is_cpu
    if isinstance(head, BaseDenseHead) and not has_stock_methods(head, BaseDenseHead, ['predict']):
        return False
    return isinstance(head, PackedLayers) and isinstance(head, MMDetMixin | ResLayer)


class _InPlace(ImgDataPreprocessor):
    def forward(self, data: Any, training: bool = False) -> Any:
        images = data['inputs']
        if training or not (
            self.device.type == 'cpu'
            and (
                not self._enable_normalize
                or (self.mean.dtype, len(self.mean)) == (torch.float32, 3)
            )
            and isinstance(images, list | tuple)
            and {(*image.shape[:-2], image.requires_grad) for image in images} == {(3, False)}
        ):
            return super().forward(data, training)
        data = self.cast_data(data)
        return {'data_samples': None, **data, 'inputs': self._batch(data['inputs'])}

    def _batch(self, images: list[Tensor]) -> Tensor:
        longest = (max(image.shape[axis] for image in images) for axis in (1, 2))
        size = [side + -side % self.pad_size_divisor for side in longest]
        batch = torch.empty(len(images), 3, *size, dtype=torch.float32)
        for planes, image in zip(batch, images, strict=True):
            height, width = image.shape[1:]
            planes[:, height:] = planes[:, :height, width:] = self.pad_value
            for channel, plane in enumerate(planes[:, :height, :width]):
                plane.copy_(image[2 - channel if self._channel_conversion else channel])
                if self._enable_normalize:
                    plane.sub_(self.mean[channel]).div_(self.std[channel])
        return batch


@mixin('mmdet.preprocessor')
class InPlacePreprocessor(models.DetDataPreprocessor, _InPlace):
    """Normalises and pads images inside the batch's tensor, where stock makes six on the way.

    This order of bases leads DetDataPreprocessor's `super().forward` to `_InPlace`.
    """
