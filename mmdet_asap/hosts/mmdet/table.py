"""Which of MMDetection's modules we replace, how far, and why not further."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from mmdet.models import BaseRoIExtractor, SingleRoIExtractor, dense_heads, roi_heads
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.test_time_augs import DetTTAModel
from torch import nn

from ...errors import InputError, Unsupported
from ...stages import read_rule
from ..stage import check_stock_methods, has_stock_methods
from ..swap import stock_class, swapped_class
from ..table import Choice, Part, Row, entry_of, joined, replace, stage_part, swapping, without_row
from .attention import AttentionMixin
from .dense_heads import DenseHeadMixin, GFLMixin, TOODMixin, YOLOXMixin
from .dynamic_heads import CondInstBoxMixin, CondInstMaskMixin, RTMDetInsMixin
from .extra_options import check_extra_options, is_our_nms, needs_our_code, refuse_merge
from .mask_decoders import Mask2FormerDecoderMixin, MaskFormerDecoderMixin
from .maskformer import FusionMixin, MaskFormerMixin
from .mmcv_ops import guard_of
from .own_code import POST_PROCESSING, OwnCodeMixin
from .query_heads import QueryHeadMixin
from .roi_heads import BoxHeadMixin, ExtractorMixin, MaskHeadMixin, RoIAlignMixin
from .rpn import RPNMixin, needs_our_stage
from .settings import MMDetMixin
from .solo_heads import DecoupledSOLOMixin, SOLOMixin, SOLOv2Mixin

_STAGE_MIXINS: tuple[Any, ...]
_STAGE_MIXINS = RPNMixin, BoxHeadMixin, DenseHeadMixin, GFLMixin, TOODMixin, YOLOXMixin
_STAGE_MIXINS += RTMDetInsMixin, CondInstBoxMixin
# These parts have no NMS on boxes, which could be ours where the whole stage cannot.
_MASK_MIXINS = MaskHeadMixin, CondInstMaskMixin, SOLOMixin, DecoupledSOLOMixin, SOLOv2Mixin
MASK_PARTS = {mixin.replaces: mixin for mixin in (*_MASK_MIXINS, FusionMixin, MaskFormerMixin)}
_DECODE_THEIR_OWN_WAY = (
    dense_heads.CentripetalHead,
    dense_heads.CornerHead,
    dense_heads.FoveaHead,
    dense_heads.GARPNHead,
    dense_heads.GuidedAnchorHead,
    dense_heads.PAAHead,
    dense_heads.RepPointsHead,
    dense_heads.SABLRetinaHead,
    dense_heads.StageCascadeRPNHead,
    dense_heads.YOLOV3Head,
    roi_heads.SABLHead,
    roi_heads.TridentRoIHead,
    DetTTAModel,
)
_NO_NMS = 'this kind of head uses no NMS, so there is none to speed up. Its layers take network=.'
_OTHER_NMS = 'it suppresses by another algorithm than NMS on boxes. Its layers take network=.'
# Each head's mixin, or why it has none. An entry also serves the subclasses that override none of
# POST_PROCESSING.
HEADS: dict[type, Any] = {
    **{mixin.replaces: mixin for mixin in _STAGE_MIXINS},
    **dict.fromkeys(_DECODE_THEIR_OWN_WAY, OwnCodeMixin),
    **dict.fromkeys((dense_heads.CenterNetHead, dense_heads.GroundingDINOHead), _NO_NMS),
    dense_heads.EmbeddingRPNHead: _NO_NMS,
    **dict.fromkeys(
        (dense_heads.YOLACTHead, roi_heads.bbox_heads.MultiInstanceBBoxHead), _OTHER_NMS
    ),
    roi_heads.DIIHead: _NO_NMS,
    dense_heads.CascadeRPNHead: None,  # it only hands the work to its stages
}
_DECODERS = {own.replaces: own for own in (MaskFormerDecoderMixin, Mask2FormerDecoderMixin)}
# For a head that will get its config with each call.
_ANY_CONFIG = dict(nms=dict(type='nms', iou_threshold=0.5))


def stage_parts(model: nn.Module) -> Iterator[Part]:
    for path, module, cfg in with_test_cfg(model):
        if guard := guard_of(module):
            yield without_row(module, guard)
        if entry := entry_of(module, MASK_PARTS):
            yield stage_part(path, module, entry, cfg)
        elif isinstance(module, AttentionMixin.replaces):
            yield stage_part(path, module, AttentionMixin)
        elif decoder := entry_of(module, _DECODERS):
            yield stage_part(path, module, decoder)
        elif isinstance(module, BaseRoIExtractor):
            yield _extractor_part(path, module)
        elif entry := entry_of(module, HEADS):
            yield _head_part(path, module, entry, cfg)
        elif isinstance(module, QueryHeadMixin.replaces):
            yield stage_part(path, module, QueryHeadMixin, cfg)


def accelerate_stages(model: nn.Module) -> list[Row]:
    """Does what `accelerate` does without options, and logs nothing."""
    return replace(stage_parts(model))


def with_test_cfg(
    module: nn.Module, path: str = '', cfg: Any = None
) -> Iterator[tuple[str, nn.Module, Any]]:
    """Yields each module's path, and its test config or that of the nearest module around it."""
    cfg = getattr(module, 'tta_cfg', None) or getattr(module, 'test_cfg', cfg)
    yield path, module, cfg
    for name, child in module.named_children():
        yield from with_test_cfg(child, joined(path, name), cfg)


def settings_of(head: Any, cfg: Any) -> Any:
    """Returns the stage's settings for a head, stock or accelerated, under a test config.

    Raises Unsupported if the head has to run MMDetection's code.
    """
    cfg = _ANY_CONFIG if cfg is None else cfg
    if isinstance(head, MMDetMixin):
        return head.check_module(head, cfg)
    if entry := entry_of(head, MASK_PARTS):
        return entry.check_module(head, cfg)
    entry = entry_of(head, HEADS)
    if entry is None or entry is OwnCodeMixin or isinstance(entry, str):
        raise Unsupported(f'no stage does all the work of a {stock_class(head).__name__}.')
    _check_head(head, cfg)
    return entry.check_module(head, cfg)


def _extractor_part(path: str, extractor: Any) -> Part:
    choices: list[Choice] = []
    if isinstance(extractor, SingleRoIExtractor):
        choices += stage_part(path, extractor, ExtractorMixin).choices
    layers = list(extractor.roi_layers)
    choices.append(swapping(layers, RoIAlignMixin, 'RoIAlign layers', RoIAlignMixin.check_module))
    return Part(path, extractor, ExtractorMixin.stage, choices)


def _head_part(path: str, head: Any, entry: Any, cfg: Any) -> Part:
    stage = entry.stage if entry in _STAGE_MIXINS else 'detections'
    verify = partial(_verify, head, cfg)
    if isinstance(entry, str):
        return Part(path, head, stage, [], entry, verify)
    choices: list[Choice] = []
    if entry is not OwnCodeMixin and not isinstance(head, OwnCodeMixin):
        choices.append(swapping([head], entry, stage, partial(settings_of, cfg=cfg)))
    if not isinstance(head, MMDetMixin) and not (entry is RPNMixin and _has_our_method(cfg)):
        choices.append(swapping([head], OwnCodeMixin, 'NMS', partial(_check_own_code, cfg=cfg)))
    return Part(path, head, stage, choices, verify=verify)


def _stock_head(head: Any) -> type:
    return next(base for base in type(head).__mro__ if base in HEADS)


def _check_head(head: Any, cfg: Any) -> None:
    stock = _stock_head(head)
    check_stock_methods(head, stock, POST_PROCESSING)
    decodes = hasattr(head, 'prior_generator') and hasattr(head, 'bbox_coder')
    if stock is BaseDenseHead and not decodes:
        raise Unsupported('it decodes no boxes from priors, so no stage of ours applies.')
    if cfg is not None and 'nms' not in cfg:
        raise Unsupported('its test_cfg asks for no NMS, so there is none to speed up.')


def _check_own_code(head: Any, cfg: Any) -> None:
    _check_head(head, cfg)
    try:
        read_rule(cfg and cfg['nms'])
    except InputError as error:
        raise Unsupported(str(error)) from None
    swapped_class(stock_class(head), OwnCodeMixin)


def _has_our_method(cfg: Any) -> bool:
    return bool(cfg) and (needs_our_stage(cfg.get('nms')) or is_our_nms(cfg.get('nms')))


def _verify(head: Any, cfg: Any, row: Row) -> None:
    """Refuses options that only our code has, where that code would not run."""
    # A user's own code may give these options a meaning of its own.
    is_mmdets = type(head).__module__.startswith('mmdet.')
    if not (row.ours or is_mmdets or has_stock_methods(head, _stock_head(head), POST_PROCESSING)):
        return
    if not row.ours and entry_of(head, HEADS) is RPNMixin and _has_our_method(cfg):
        raise InputError(row.reason)
    if not needs_our_code(cfg):
        return
    check_extra_options(head, cfg)
    if row.ours == 'NMS':
        refuse_merge(cfg['nms'])
    if not row.ours:
        raise InputError(
            f"{row.kind} runs MMDetection's code, and that has no thresholds by class, overlap or "
            f'merge: remove them from its test_cfg. It is left because {row.reason}'
        )
