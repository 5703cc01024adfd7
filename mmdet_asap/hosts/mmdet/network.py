"""Finds the parts of MMDetection's models, and says how each may run."""

from collections.abc import Iterator
from typing import Any

from mmcv.cnn import ConvModule
from mmcv.cnn.bricks.transformer import FFN
from mmdet.models import (
    RPN,
    BaseDetector,
    BaseRoIExtractor,
    BaseRoIHead,
    BBoxHead,
    CascadeRoIHead,
    ConvFCBBoxHead,
    DetDataPreprocessor,
    FCNMaskHead,
    RetinaHead,
    SemiBaseDetector,
    SingleStageDetector,
    StandardRoIHead,
    TwoStageDetector,
)
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.dense_heads.base_mask_head import BaseMaskHead
from mmdet.models.roi_heads.shared_heads import ResLayer
from mmengine.model import BaseTTAModel, is_model_wrapper
from torch import nn

from ..network import check_network
from ..network.fusion import folding_line, fuse_blocks, runs_as
from ..network.parts import (
    InBf16,
    InFp32,
    PartPlan,
    precision_lines,
    prepare_part,
    stock_layers,
)
from ..network.tensors import weight_of
from ..swap import stock_class, swap
from .blocks import BLOCKS
from .images import InPlacePreprocessor
from .mmcv_ops import GuardedOp, guard_mmcv_ops

# Their `forward` takes any layout and type, and computes no coordinates.
_TAKE_ANY_MAP = (*BLOCKS, RetinaHead, BBoxHead, ConvFCBBoxHead, FCNMaskHead, ResLayer)
_HEADS = (BaseDenseHead, BaseMaskHead, BBoxHead, FCNMaskHead)
_IN_FP32 = ('fc_cls', 'fc_reg', 'retina_reg', 'conv_logits')


class StockTeacher(nn.Module):
    """A teacher runs in eval mode without gradients, but its results are training's targets."""

    def loss(self, *args: Any, **kwargs: Any) -> Any:
        with stock_layers():
            return super().loss(*args, **kwargs)  # type: ignore[misc]


def prepare_network(model: nn.Module, precision: str) -> list[tuple[str, bool]]:
    """Prepares every detector and head in `model`. Returns log lines, and whether each warns."""
    check_network(precision)
    guard_mmcv_ops(model)
    parts = list(_parts(model, precision))
    if not parts:
        return [(f'network: {type(model).__name__} holds no backbone or head to prepare', True)]
    for part, plan in parts:
        fuse_blocks(part, BLOCKS)
        _mark_layers(part, plan)
        prepare_part(part, plan)
    for module in model.modules():
        if isinstance(module, SemiBaseDetector):
            swap(module, StockTeacher)
        elif stock_class(module) is DetDataPreprocessor:
            swap(module, InPlacePreprocessor)
    return [folding_line(model), *precision_lines(model, precision)]


def _parts(module: Any, precision: str, alone: bool = True) -> Iterator[tuple[nn.Module, PartPlan]]:
    """A detector is not `alone` inside a model, such as a tracker, that may read its maps."""
    if isinstance(module, BaseDetector) and hasattr(module, 'backbone'):
        yield from _detector_parts(module, precision, alone)
    elif isinstance(module, (BaseRoIHead, *_HEADS)):
        yield from ((head, _head_plan(head, precision)) for head in _heads(module))
    else:
        alone = alone and (is_model_wrapper(module) or isinstance(module, BaseTTAModel))
        for child in module.children():
            yield from _parts(child, precision, alone)


def _detector_parts(
    detector: Any, precision: str, alone: bool
) -> Iterator[tuple[nn.Module, PartPlan]]:
    children = {n: m for n, m in detector.named_children() if 'teacher' not in n}
    trunk = [children.pop(name) for name in ('backbone', 'neck') if name in children]
    heads = [head for child in children.values() for head in _heads(child)]
    # Only code that is known to take them gets channels-last or bf16 maps.
    is_stock = _has_methods(detector, (TwoStageDetector, SingleStageDetector, RPN)) and all(
        weight_of(part) is not None for part in trunk
    )
    roi_head = children.get('roi_head')
    takes_raw = (
        alone
        and is_stock
        and all(map(_takes_any_map, heads))
        and (roi_head is None or _has_methods(roi_head, (StandardRoIHead, CascadeRoIHead)))
    )
    for part in trunk:
        is_raw = takes_raw if part is trunk[-1] else is_stock
        yield (
            part,
            PartPlan(precision, 'raw' if is_raw else 'stock', views=not _takes_any_map(part)),
        )
    for head in heads:
        plan = _head_plan(head, precision)
        yield head, plan._replace(outputs='float') if takes_raw else plan


def _heads(module: nn.Module) -> Iterator[nn.Module]:
    """The modules with layers whose `forward` a detector calls."""
    if isinstance(module, BaseRoIHead | nn.ModuleList | nn.ModuleDict):
        for child in module.children():
            yield from _heads(child)
    elif not (isinstance(module, BaseRoIExtractor) or _is_torch(module)):
        if weight_of(module) is not None:
            yield module


def _head_plan(head: nn.Module, precision: str) -> PartPlan:
    takes_any = _takes_any_map(head)
    return PartPlan(precision, autocast=takes_any, views=not takes_any)


def _mark_layers(part: nn.Module, plan: PartPlan) -> None:
    for path, layer in part.named_modules():
        if plan.autocast:
            if path in _IN_FP32:
                swap(layer, InFp32)
        elif (
            (isinstance(layer, ConvModule) and layer.with_activation)
            or isinstance(layer, FFN)
            or (isinstance(layer, nn.Linear) and path.rpartition('.')[0].endswith('fcs'))
        ):
            swap(layer, InBf16)


def _takes_any_map(module: nn.Module) -> bool:
    if isinstance(module, GuardedOp) or type(module).__module__.startswith('mmdet.models.losses.'):
        return True
    kinds = (nn.Sequential, nn.ModuleList, *_TAKE_ANY_MAP)
    is_known = _is_torch(module) or any(runs_as(module, kind) for kind in kinds)
    is_known = is_known and 'forward' not in vars(module)
    return is_known and all(map(_takes_any_map, module.children()))


def _is_torch(module: nn.Module) -> bool:
    return stock_class(module).__module__.startswith(('torch.nn.', 'mmcv.cnn.bricks.wrappers'))


def _has_methods(module: nn.Module, kinds: tuple[type, ...]) -> bool:
    """Whether the module hands maps from part to part just as one of `kinds` does."""
    stock = stock_class(module)
    names = [n for n in dir(stock) if 'forward' in n or 'predict' in n or n == 'extract_feat']
    return any(all(getattr(stock, n) is getattr(k, n, None) for n in names) for k in kinds)
