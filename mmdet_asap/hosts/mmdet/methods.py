"""A proposal config's `nms` as one of the stages' methods. Importing this registers ours."""

import inspect
from collections.abc import Mapping
from typing import Any

from mmdet.registry import MODELS

from ...errors import InputError
from ...ops.rule import either_threshold
from ...stages import ASAPNMS, MaxPoolNMS, ProposalNMS, read_rule

_USUAL_IOU = 0.7  # for a method that had none

MODELS.register_module(module=ASAPNMS)
MODELS.register_module(module=MaxPoolNMS)


def needs_our_stage(nms_cfg: Any) -> bool:
    """Whether this `nms` is one that the stock code could not run either."""
    return hasattr(nms_cfg, 'keys') and ('gamma' in nms_cfg or _method_of(nms_cfg) is not None)


def greedy_config(nms_cfg: Any) -> dict[str, Any]:
    """Greedy NMS in place of `nms_cfg`, at the same IoU threshold."""
    threshold = either_threshold(nms_cfg.get('iou_threshold'), nms_cfg.get('iou_thr'))
    return dict(type='nms', iou_threshold=_USUAL_IOU if threshold is None else threshold)


def build_method(nms_cfg: Mapping[str, Any]) -> ProposalNMS:
    """Raises InputError for what is not supported."""
    options = dict(nms_cfg)
    kind = options.pop('type', 'nms')
    if getattr(kind, '__name__', kind) == 'nms':
        return _greedy(nms_cfg)
    method = _method_of(nms_cfg)
    if method is None:
        raise InputError(
            f"NMS type {kind!r} is not supported for proposals: use 'ASAPNMS', 'MaxPoolNMS' or "
            "'nms', or the stock RPNHead."
        )
    options.pop('split_thr', None)  # it only chooses between mmcv's two code paths
    try:
        inspect.signature(method).bind(**options)
    except TypeError as error:
        raise InputError(
            f'{method.__name__} {error}: correct its config, with _delete_=True to drop inherited '
            'options.'
        ) from None
    return method(**options)


def _method_of(nms_cfg: Mapping[str, Any]) -> type[ProposalNMS] | None:
    kind = nms_cfg.get('type', 'nms')
    found = MODELS.get(kind) if isinstance(kind, str) else kind
    return found if isinstance(found, type) and issubclass(found, ProposalNMS) else None


def _greedy(nms_cfg: Mapping[str, Any]) -> ProposalNMS:
    if 'gamma' in nms_cfg:
        raise InputError(
            "NMS type 'nms' has no gamma, which is probably inherited: keep type='ASAPNMS' and set "
            'gamma=0, or add _delete_=True.'
        )
    rule = read_rule(nms_cfg)
    if rule.class_ious or rule.is_for_tiles:
        raise InputError(
            'Proposals take one iou_threshold, and neither overlap nor merge: correct their nms.'
        )
    for option in ('class_agnostic', 'offset', 'score_threshold', 'max_num'):
        if (nms_cfg.get(option) or 0) > 0:
            raise InputError(
                f'nms.{option} is not supported for proposals: remove it, or use the stock RPNHead.'
            )
    return ProposalNMS(rule.iou_threshold)
