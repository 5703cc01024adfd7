"""Checks that a model can be exported. Each check raises InputError, and names the part."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmdet import models
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.dense_heads.base_mask_head import BaseMaskHead
from torch import nn

from ..errors import InputError, Unsupported
from ..hosts.mmdet.attention import AttentionMixin
from ..hosts.mmdet.mmcv_ops import GuardedOp, GuardedTOODHead
from ..hosts.mmdet.table import settings_of
from ..hosts.mmdet.two_scale import TwoScaleMixin
from ..hosts.stage import StageMixin, has_stock_methods
from ..hosts.swap import stock_class
from ..stages import DeltaCoder, DenseSettings
from ..stages.dense import coding_of

_HINT = (
    'Export covers Faster, Mask and Cascade R-CNN, dense heads such as RetinaNet and YOLOX, DETR, '
    'Deformable DETR, DINO, RTMDet-Ins, SOLOv2 and Mask2Former.'
)
# The first class that a detector belongs to, and the methods in whose place the graph works.
_DETECTORS: list[tuple[Any, ...]] = [
    (models.TwoStageDetector, 'predict'),
    (models.DINO, 'predict', 'pre_transformer', 'forward_decoder'),
    (models.DeformableDETR, 'predict', 'pre_transformer'),
    (models.DETR, 'predict', 'pre_transformer'),
    (models.SOLOv2, 'predict'),
    (models.Mask2Former, 'predict'),
]
_QUERY_HEADS = models.DeformableDETRHead, models.ConditionalDETRHead, models.DETRHead
_ROI_METHODS = 'predict', 'predict_bbox', 'predict_mask', '_bbox_forward', '_mask_forward'


@contextmanager
def _refusing(part: Any) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        name = stock_class(part).__name__
        raise InputError(f'{name} cannot be exported, as {error} {_HINT}') from None


def _check_methods(part: Any, stock: type, *names: str) -> None:
    for name in names:
        if not has_stock_methods(part, stock, [name]):
            raise Unsupported(f"its {name}() is not {stock.__name__}'s, and cannot be traced.")


def check_detector(model: Any) -> None:
    """Checks an accelerated detector. `stage_settings` and `check_roi_head` check its heads."""
    with _refusing(model):
        has_two_stages = isinstance(model, models.TwoStageDetector)
        kinds = (row for row in _DETECTORS if isinstance(model, row[0]))
        _check_methods(model, *next(kinds, (models.SingleStageDetector, 'predict')))
        if isinstance(model, TwoScaleMixin):
            raise Unsupported('it runs two_scale. Give the config that this one inherits.')
        if has_two_stages and not model.with_rpn:
            raise Unsupported('it has no RPN.')
        if has_two_stages and not isinstance(model.rpn_head, models.RPNHead):
            raise Unsupported(f'its proposals come from a {stock_class(model.rpn_head).__name__}.')
        if isinstance(getattr(model, 'bbox_head', None), models.RPNHead):
            raise Unsupported('it gives proposals alone.')
        for path, module in model.named_modules():
            if isinstance(module, GuardedOp | GuardedTOODHead) and not _is_exempt(path, module):
                raise Unsupported(f"its {path} ({stock_class(module).__name__}) uses mmcv's ops.")
    with _refusing(model.data_preprocessor):
        _check_methods(model.data_preprocessor, models.DetDataPreprocessor, 'forward')


def _is_exempt(path: str, module: Any) -> bool:
    """Whether an mmcv op does no harm: losses never run, and ours replace these others."""
    is_inside = any(name.startswith(('loss', 'roi_layers')) for name in path.split('.'))
    return is_inside or isinstance(module, models.BaseRoIExtractor | AttentionMixin)


def check_roi_head(head: nn.Module) -> None:
    with _refusing(head):
        is_cascade = isinstance(head, models.CascadeRoIHead)
        stock = models.CascadeRoIHead if is_cascade else models.StandardRoIHead
        _check_methods(head, stock, *_ROI_METHODS, '_refine_roi')
    for part in head.modules():
        if isinstance(part, models.BaseRoIExtractor):
            stage_settings(part, None)


def check_mask_decoder(model: Any) -> None:
    with _refusing(model):
        for part in (model, model.panoptic_head):
            if not isinstance(part, StageMixin):
                raise Unsupported("it runs MMDetection's own code. `mmdet-asap explain` says why.")
            part.check_module(part)


def stage_settings(part: Any, cfg: Any) -> Any:
    """Returns a part's stage settings. Raises InputError unless our op does all its work."""
    with _refusing(part):
        if isinstance(part, BaseDenseHead):
            _check_methods(part, BaseDenseHead, 'predict')
        if isinstance(part, BaseMaskHead):
            _check_methods(part, BaseMaskHead, 'predict')
        if isinstance(part, models.MaskFormerFusionHead) and not cfg.get('instance_on'):
            raise Unsupported('it gives no instances. Set instance_on=True in its test_cfg.')
        if isinstance(part, models.DETRHead):
            kind = next(own for own in _QUERY_HEADS if isinstance(part, own))
            _check_methods(part, kind, 'predict', 'predict_by_feat')
        if isinstance(part, models.BBoxHead):
            _check_methods(part, models.BBoxHead, 'regress_by_class')
        settings = settings_of(part, cfg)
        if not isinstance(part, StageMixin):
            raise Unsupported("it runs MMDetection's own code.")
        if (nms := getattr(settings, 'nms', None)) and nms.is_for_tiles:
            raise Unsupported('its nms has the options overlap or merge.')
        coder = getattr(settings, 'coder', DeltaCoder())
        is_dense = isinstance(settings, DenseSettings)
        if coding_of(settings) is None if is_dense else type(coder) is not DeltaCoder:
            raise Unsupported(f'no op decodes its {type(vars(part)["bbox_coder"]).__name__}.')
        return settings
