"""Which of MMDetection's modules can be accelerated, how far, and why not further."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from mmdet.models import dense_heads, roi_heads
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.test_time_augs import DetTTAModel
from torch import nn

from ...errors import InputError
from ...ops.runtime import build
from ...stages import read_rule
from ..swap import stock_class, swap, swapped_class
from .box_head import BoxHeadMixin
from .dense_heads import DenseHeadMixin, GFLMixin, TOODMixin, YOLOXMixin
from .extra_options import check_extra_options, is_our_nms, needs_our_code, refuse_merge
from .methods import needs_our_stage
from .mixin import StageMixin, check_stock_methods
from .own_code import POST_PROCESSING, OwnCodeMixin
from .rpn import RPNMixin

_STAGE_MIXINS = RPNMixin, BoxHeadMixin, DenseHeadMixin, GFLMixin, TOODMixin, YOLOXMixin
_DECODE_THEIR_OWN_WAY = (
    dense_heads.CentripetalHead,
    dense_heads.CondInstBboxHead,
    dense_heads.CornerHead,
    dense_heads.FoveaHead,
    dense_heads.GARPNHead,
    dense_heads.GuidedAnchorHead,
    dense_heads.PAAHead,
    dense_heads.RepPointsHead,
    dense_heads.RTMDetInsHead,
    dense_heads.SABLRetinaHead,
    dense_heads.StageCascadeRPNHead,
    dense_heads.YOLOV3Head,
    roi_heads.SABLHead,
    roi_heads.TridentRoIHead,
    DetTTAModel,
)
# An entry also serves the subclasses that override none of POST_PROCESSING.
MIXIN_OF: dict[type, type] = {
    **{mixin.replaces: mixin for mixin in _STAGE_MIXINS},
    **dict.fromkeys(_DECODE_THEIR_OWN_WAY, OwnCodeMixin),
}
# For a head that will get its config with each call.
_ANY_CONFIG = dict(nms=dict(type='nms', iou_threshold=0.5))


class Outcome(NamedTuple):
    """What became of one head or RoI extractor."""

    path: str  # in the model
    head: str  # its stock class
    extent: Literal['whole', 'nms', 'layers', 'stock']  # how much of its work is now ours
    reason: str = ''  # why it is not more


def settings_of(head: Any, cfg: Any) -> Any:
    """The stage's settings for a head, stock or accelerated, under a test config.

    Raises InputError with the reason if the head has to run MMDetection's code.
    """
    cfg = _ANY_CONFIG if cfg is None else cfg
    if isinstance(head, StageMixin):
        return head.stage_settings(cfg)
    mixin = _mixin_of(head, cfg)
    if not issubclass(mixin, StageMixin):
        raise InputError('it decodes boxes its own way')
    return mixin.stage_settings(head, cfg)


def accelerate_heads(model: nn.Module) -> list[Outcome]:
    """Changes the heads' classes. An error leaves all of them as they were."""
    choices = [
        (head, *_choose_or_refuse(path, head, cfg))
        for path, head, cfg in with_test_cfg(model)
        # CascadeRPNHead only hands the work to its stages.
        if isinstance(head, tuple(MIXIN_OF)) and not isinstance(head, dense_heads.CascadeRPNHead)
    ]
    if any(mixin for _, mixin, _ in choices):
        build.load()  # a failure should come now, and not at the first validation
    for head, mixin, _ in choices:
        if mixin:
            swap(head, mixin)
    return [outcome for _, _, outcome in choices]


def with_test_cfg(
    module: nn.Module, path: str = '', cfg: Any = None
) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each module's path, and its test config or that of the nearest module around it."""
    cfg = getattr(module, 'tta_cfg', None) or getattr(module, 'test_cfg', cfg)
    yield path, module, cfg
    for name, child in module.named_children():
        yield from with_test_cfg(child, f'{path}.{name}' if path else name, cfg)


def _choose_or_refuse(path: str, head: Any, cfg: Any) -> tuple[type | None, Outcome]:
    mixin, outcome = _choose(path, head, cfg)
    is_left = outcome.extent == 'stock'
    # A user's own class may give these options a meaning of its own.
    if not needs_our_code(cfg) or (is_left and not type(head).__module__.startswith('mmdet.')):
        return mixin, outcome
    check_extra_options(head, cfg)
    if outcome.extent == 'nms':
        refuse_merge(cfg['nms'])
    if is_left:
        raise InputError(
            f"{outcome.head} runs MMDetection's code, as {outcome.reason}, and that has no "
            'thresholds by class, overlap or merge: remove them from its test_cfg.'
        )
    return mixin, outcome


def _choose(path: str, head: Any, cfg: Any) -> tuple[type | None, Outcome]:
    """The mixin that the head still needs, if any."""
    name = stock_class(head).__name__
    if isinstance(head, StageMixin | OwnCodeMixin):
        return None, Outcome(path, name, 'whole' if isinstance(head, StageMixin) else 'nms')
    try:
        mixin = _mixin_of(head, cfg)
    except InputError as error:
        return None, Outcome(path, name, 'stock', error.cause)
    reason = ''
    if mixin is not OwnCodeMixin:
        try:
            settings_of(head, cfg)
            return mixin, Outcome(path, name, 'whole')
        except InputError as error:
            if (
                mixin is RPNMixin
                and cfg
                and (needs_our_stage(cfg['nms']) or is_our_nms(cfg['nms']))
            ):
                raise
            reason = error.cause
    try:
        read_rule(cfg and cfg['nms'])
        swapped_class(stock_class(head), OwnCodeMixin)
    except InputError as error:
        return None, Outcome(path, name, 'stock', error.cause)
    return OwnCodeMixin, Outcome(path, name, 'nms', reason)


def _mixin_of(head: Any, cfg: Any) -> type:
    """Raises InputError if the head must stay as it is."""
    stock = next((base for base in type(head).__mro__ if base in MIXIN_OF), None)
    if stock is None:
        raise InputError(f'{type(head).__name__} is no head that mmdet_asap knows')
    check_stock_methods(head, stock, POST_PROCESSING)
    if cfg is not None and 'nms' not in cfg:
        raise InputError('its test_cfg has no nms')
    decodes = hasattr(head, 'prior_generator') and hasattr(head, 'bbox_coder')
    if stock is BaseDenseHead and not decodes:  # such as MaskFormerHead
        raise InputError('it decodes no boxes from priors')
    return MIXIN_OF[stock]
