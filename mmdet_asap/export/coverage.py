"""Which models can be exported. Each check raises InputError, and names what cannot."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmdet import models
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from torch import nn

from ..errors import InputError
from ..hosts.mixin import StageMixin, check_stock_methods
from ..hosts.mmdet import settings_of
from ..hosts.mmdet.mmcv_ops import GuardedOp, GuardedTOODHead
from ..hosts.mmdet.roi_parts import ROI_PARTS
from ..hosts.swap import stock_class
from ..stages import DeltaCoder, DenseSettings
from ..stages.dense import coding_of

_CURE = 'Export covers Faster, Mask and Cascade R-CNN, and dense heads such as RetinaNet and YOLOX.'
_ROI_METHODS = 'predict', 'predict_bbox', 'predict_mask', '_bbox_forward', '_mask_forward'


@contextmanager
def naming(part: Any) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        name = stock_class(part).__name__
        raise InputError(f'{name} cannot be exported, as {error.cause}. {_CURE}') from None


def check_detector(model: Any) -> None:
    """`model` is accelerated."""
    with naming(model):
        kinds = models.SingleStageDetector, models.TwoStageDetector
        kind = next((kind for kind in kinds if isinstance(model, kind)), None)
        if kind is None or stock_class(model).predict is not kind.predict:  # type: ignore[attr-defined]
            raise InputError('it predicts its own way')
        if kind is models.TwoStageDetector and not model.with_rpn:
            raise InputError('it has no RPN')
        if kind is models.TwoStageDetector and not isinstance(model.rpn_head, models.RPNHead):
            raise InputError(f'its proposals come from a {stock_class(model.rpn_head).__name__}')
        if isinstance(getattr(model, 'bbox_head', None), models.RPNHead):
            raise InputError('it gives proposals alone')
        for path, module in model.named_modules():
            is_op = isinstance(module, GuardedOp | GuardedTOODHead)
            if is_op and not isinstance(module, ROI_PARTS) and not _is_spared(path):
                raise InputError(f"its {path} ({stock_class(module).__name__}) uses mmcv's ops")
    with naming(model.data_preprocessor):
        if not isinstance(model.data_preprocessor, models.DetDataPreprocessor):
            raise InputError('it is no DetDataPreprocessor')
        check_stock_methods(model.data_preprocessor, models.DetDataPreprocessor, ['forward'])


def _is_spared(path: str) -> bool:
    """Losses never run, and RoI layers are their extractor's affair."""
    return any(name.startswith(('loss', 'roi_layers')) for name in path.split('.'))


def check_roi_head(head: nn.Module) -> None:
    with naming(head):
        cascade = isinstance(head, models.CascadeRoIHead)
        stock = models.CascadeRoIHead if cascade else models.StandardRoIHead
        check_stock_methods(head, stock, (*_ROI_METHODS, '_refine_roi'))
    for part in head.modules():
        if isinstance(part, models.BaseRoIExtractor):
            stage_settings(part, None)


def stage_settings(part: Any, cfg: Any) -> Any:
    """The settings of a part whose whole work is one of our ops."""
    with naming(part):
        if isinstance(part, BaseDenseHead):
            check_stock_methods(part, BaseDenseHead, ['predict'])
        if isinstance(part, ROI_PARTS) and not isinstance(part, StageMixin):
            raise InputError("it runs MMDetection's own code")
        if isinstance(part, models.BBoxHead):
            check_stock_methods(part, models.BBoxHead, ['regress_by_class'])
        settings = settings_of(part, cfg)
        if not isinstance(part, StageMixin):
            raise InputError('it decodes boxes its own way')
        if (rule := getattr(settings, 'nms', None)) and rule.is_for_tiles:
            raise InputError('its nms has the options overlap or merge')
        coder = getattr(settings, 'coder', DeltaCoder())
        dense = isinstance(settings, DenseSettings)
        if coding_of(settings) is None if dense else type(coder) is not DeltaCoder:
            raise InputError(f'no op decodes its {type(vars(part)["bbox_coder"]).__name__}')
        return settings
