"""Speeds up the post-processing of a built detector, in place."""

import copy
import logging
import os
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeVar

from mmdet.models.dense_heads import CascadeRPNHead, RPNHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.registry import MODELS
from mmengine import Config, ConfigDict
from mmengine.logging import print_log
from torch import nn

from ..errors import InputError
from ..ops.arguments import check_fraction
from ..ops.rule import read_rule
from ..ops.runtime import build
from .recipes import POST_PROCESSING, RECIPES, Accelerated, asks_for_our_nms, fast_class
from .rpn_head import FastProposals

Model = TypeVar('Model', bound=nn.Module)


class Outcome(NamedTuple):
    """What became of one head."""

    path: str  # in the model
    head: str  # its stock class
    extent: Literal['whole', 'nms', 'stock']  # how much of its post-processing is now ours
    reason: str = ''  # why it is not more


def accelerate(model: Model, gamma: float | None = None) -> Model:
    """Replaces the post-processing of every head that it knows, logs what it did, returns `model`.

    Args:
        model: a detector, or any module that holds detectors or heads.
        gamma: makes test-time proposals use ASAP-NMS. With None, results stay as they were.
    """
    if not isinstance(model, nn.Module):
        raise InputError(
            f'accelerate takes a built model, not a {type(model).__name__}: in a config, use '
            "type='mmdet_asap.accelerated'."
        )
    if gamma is not None:
        check_fraction('gamma', gamma)
    outcomes = accelerate_heads(model)
    for path, head, extent, reason in outcomes:
        name, because = f'{path} ({head})' if path else head, f': {reason}' if reason else ''
        verb = {'whole': 'accelerated', 'nms': 'accelerated the NMS of', 'stock': 'left'}[extent]
        _log(f'{verb} {name}{because}', warn=extent == 'stock')
    if not outcomes:
        _log(f'left {type(model).__name__}: it has no dense head and no RoI box head', warn=True)
    if gamma is not None:
        _use_asap(model, gamma)
    return model


@MODELS.register_module()
def accelerated(
    base_type: str | type | None = None,
    gamma: float | None = None,
    rescorer: str | os.PathLike[str] | None = None,
    **arguments: Any,
) -> nn.Module:
    """A model type for configs: builds `base_type` from the other keys, and accelerates it.

    Args:
        gamma: as for `accelerate`.
        rescorer: a file from `mmdet-asap rescore train`, which then rescores the detections.
    """
    if base_type is None:
        raise InputError(
            "type='mmdet_asap.accelerated' needs the type that it replaces: add, for example, "
            "base_type='FasterRCNN'."
        )
    model = accelerate(MODELS.build({**arguments, 'type': base_type}), gamma)
    if rescorer is not None:
        from ..rescoring import attach_rescorer

        attach_rescorer(model, rescorer)
    return model


def accelerate_heads(model: nn.Module) -> list[Outcome]:
    """Changes the heads' classes. An error leaves all of them as they were."""
    choices = [(head, *_choose(path, head, cfg)) for path, head, cfg in _heads('', model, None)]
    if any(outcome.extent != 'stock' for _, _, outcome in choices):
        build.load()  # a failure should come now, and not at the first validation
    for head, kind, _ in choices:
        head.__class__ = kind
    return [outcome for _, _, outcome in choices]


def _heads(path: str, module: nn.Module, cfg: Any) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each head with its test config, which for a box head is that of the RoI head around it."""
    cfg = getattr(module, 'tta_cfg', None) or getattr(module, 'test_cfg', cfg)
    # CascadeRPNHead only hands the work to its stages.
    if isinstance(module, tuple(RECIPES)) and not isinstance(module, CascadeRPNHead):
        yield path, module, cfg
    for name, child in module.named_children():
        yield from _heads(f'{path}.{name}' if path else name, child, cfg)


def _choose(path: str, head: Any, cfg: Any) -> tuple[type, Outcome]:
    kind: type = type(head)
    if isinstance(head, Accelerated):
        stock, mixin = head._made_from
        return kind, Outcome(path, stock.__name__, 'whole' if mixin else 'nms')
    if getattr(kind, 'predict_by_feat', None) is FastProposals.predict_by_feat:
        return kind, Outcome(path, kind.__name__, 'whole')

    stock = next(base for base in kind.__mro__ if base in RECIPES)
    mixin, reason = RECIPES[stock], _foreign_method(head, stock) or _absent_nms(head, stock, cfg)
    if reason:
        return kind, Outcome(path, kind.__name__, 'stock', reason)
    nms_cfg = cfg and cfg['nms']
    if mixin is not None:
        try:
            if not isinstance(head, RPNHead):
                read_rule(nms_cfg)
            mixin.check_head(head)
            return fast_class(kind, mixin), Outcome(path, kind.__name__, 'whole')
        except InputError as error:
            if isinstance(head, RPNHead) and asks_for_our_nms(cfg):
                raise
            reason = _cause(error)
    try:
        read_rule(nms_cfg)
    except InputError as error:
        return kind, Outcome(path, kind.__name__, 'stock', _cause(error))
    return fast_class(kind, None), Outcome(path, kind.__name__, 'nms', reason)


def _foreign_method(head: Any, stock: type) -> str:
    for name in POST_PROCESSING:
        if name in vars(head):
            return f'its {name} was replaced on the instance'
        if hasattr(stock, name) and getattr(type(head), name) is not getattr(stock, name):
            owner = next(base for base in type(head).__mro__ if name in vars(base))
            return f'{owner.__name__} overrides {name}'
    return ''


def _absent_nms(head: Any, stock: type, cfg: Any) -> str:
    if cfg is not None and 'nms' not in cfg:
        return 'its test_cfg has no nms'
    decodes = hasattr(head, 'prior_generator') and hasattr(head, 'bbox_coder')
    if stock is BaseDenseHead and not decodes:  # such as MaskFormerHead
        return 'it decodes no boxes from priors'
    return ''


def _cause(error: InputError) -> str:
    return str(error).rsplit(': ', 1)[0]  # without the cure, which is for other callers


def _use_asap(model: nn.Module, gamma: float) -> None:
    heads = [
        (path, head)
        for path, head in model.named_modules()
        if isinstance(head, FastProposals) and head.test_cfg is not None
    ]
    for path, head in heads:
        old = head.test_cfg
        threshold = old['nms'].get('iou_threshold', old['nms'].get('iou_thr', 0.7))
        nms_cfg = ConfigDict(type='ASAPNMS', iou_threshold=threshold, gamma=gamma)
        if 'strided_above' in old['nms']:
            nms_cfg.strided_above = old['nms']['strided_above']
        new = _edited(old, nms=nms_cfg)
        head._plan(new)
        # Other models built from the same Config share these dicts, so none is changed in place.
        for module in model.modules():
            cfg = getattr(module, 'test_cfg', None)
            if cfg is old:
                module.test_cfg = new
            elif isinstance(cfg, dict | Config) and cfg.get('rpn') is old:
                module.test_cfg = _edited(cfg, rpn=new)
        _log(f'{path or "the head"} uses ASAP-NMS with gamma={gamma} at test time')
    if not heads:
        _log(f'gamma={gamma} has no effect: no RPN head here can use ASAP-NMS', warn=True)


def _edited(cfg: Any, **changes: Any) -> Any:
    edited = copy.copy(cfg)
    for key, value in changes.items():
        edited[key] = value
    return edited


def _log(message: str, warn: bool = False) -> None:
    print_log(f'mmdet_asap: {message}', 'current', logging.WARNING if warn else logging.INFO)
