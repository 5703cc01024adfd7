"""Checks an mmcv-style `nms_cfg`, and converts it to the numbers that the kernels take."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import InputError
from .arguments import as_limit, as_number, check_fraction, check_positive, check_threshold
from .by_class import least_and_each, read_threshold

HARD = 0  # core/box.h's Method
SOFT_METHODS = {'naive': 1, 'linear': 2, 'gaussian': 3}
# The methods for tiles, which only the op `match_boxes` has.
_DROP_BY_SMALLER, _MERGE_BY_IOU, _MERGE_BY_SMALLER = 4, 5, 6
_HARD_METHODS = {
    'iou': (HARD, _MERGE_BY_IOU),
    'smaller': (_DROP_BY_SMALLER, _MERGE_BY_SMALLER),
}

# split_thr only chooses between mmcv's two code paths.
_SHARED = {'type', 'class_agnostic', 'split_thr', 'max_num', 'offset', 'iou_threshold', 'iou_thr'}
_OPTIONS = {
    'nms': _SHARED | {'score_threshold', 'overlap', 'merge'},
    'soft_nms': _SHARED | {'sigma', 'min_score', 'method'},
}


class NMSConfig(NamedTuple):
    """Checked NMS settings. The fields are the last arguments of the compiled NMS ops."""

    method: int
    iou_threshold: float  # the least, if each class has its own
    sigma: float
    min_score: float
    offset: int
    score_threshold: float
    max_num: int
    class_ious: tuple[float, ...] = ()

    @property
    def is_soft(self) -> bool:
        return HARD < self.method < _DROP_BY_SMALLER

    @property
    def is_for_tiles(self) -> bool:
        return self.method >= _DROP_BY_SMALLER

    @property
    def over_smaller(self) -> bool:
        return self.method in (_DROP_BY_SMALLER, _MERGE_BY_SMALLER)

    @property
    def merges(self) -> bool:
        return self.method >= _MERGE_BY_IOU

    def limited_to(self, max_num: int) -> 'NMSConfig':
        """The same with the smaller of the two limits. 0 or less is no limit."""
        if max_num <= 0 or 0 < self.max_num <= max_num:
            return self
        return NMSConfig(*self[:-2], max_num, self.class_ious)


def hard_nms_config(
    iou_threshold: Any,
    offset: int,
    score_threshold: float,
    max_num: int,
    overlap: str = 'iou',
    merge: bool = False,
) -> NMSConfig:
    if not isinstance(overlap, str) or overlap not in _HARD_METHODS:
        raise InputError(f"overlap is {overlap!r}: use 'iou' or 'smaller'.")
    if merge not in (False, True):
        raise InputError(f'merge is {merge!r}: set it to True or False.')
    # As in mmcv, a threshold of 0 lets negative scores through.
    floor = -math.inf
    if type(score_threshold) is not int or score_threshold > 0:
        given = check_threshold('score_threshold', score_threshold)
        floor = given if given > 0 else floor
    method, limit = _HARD_METHODS[overlap][bool(merge)], as_limit('max_num', max_num)
    least, each = _ious(iou_threshold)
    return NMSConfig(method, least, 0.0, 0.0, _as_offset(offset), floor, limit, each)


def soft_nms_config(
    iou_threshold: Any, sigma: float, min_score: float, method: str, offset: int, max_num: int
) -> NMSConfig:
    if not isinstance(method, str) or method not in SOFT_METHODS:
        raise InputError(f"Soft-NMS has no method {method!r}: use 'linear', 'gaussian' or 'naive'.")
    least, each = _ious(iou_threshold)
    return NMSConfig(
        SOFT_METHODS[method],
        least,
        (check_positive if method == 'gaussian' else as_number)('sigma', sigma),
        check_threshold('min_score', min_score),
        _as_offset(offset),
        -math.inf,
        as_limit('max_num', max_num),
        each,
    )


def _ious(given: Any) -> tuple[float, tuple[float, ...]]:
    if type(given) is float and 0 <= given <= 1:  # the usual case, sooner
        return given, ()
    return least_and_each(read_threshold('iou_threshold', given, check_fraction))


def either_threshold(iou_threshold: Any, iou_thr: Any) -> Any:
    """Returns the one that is not None. `iou_thr` is mmcv's older name, and both is an error."""
    if iou_thr is None:
        return iou_threshold
    if iou_threshold is not None:
        raise InputError(
            f'Got both iou_threshold={iou_threshold!r} and its older name iou_thr={iou_thr!r}: '
            'keep iou_threshold alone.'
        )
    return iou_thr


def _as_offset(offset: Any) -> int:
    if type(offset) is int and 0 <= offset <= 1:
        return offset
    if as_number('offset', offset) not in (0, 1):
        raise InputError(f'offset is {offset!r}: set it to 0 or 1.')
    return int(offset)


def read_rule(nms_cfg: Mapping[str, Any] | None) -> NMSConfig:
    """Checks and converts a dict such as `dict(type='nms', iou_threshold=0.5)`.

    An unsupported type or option raises InputError. None suppresses nothing.
    """
    if nms_cfg is None:
        return hard_nms_config(1.0, 0, 0, -1)
    if not hasattr(nms_cfg, 'keys'):
        raise InputError(f"nms_cfg is {nms_cfg!r}: pass dict(type='nms', iou_threshold=...).")
    # ConfigDict's own look-ups are several times slower.
    cfg = dict(dict.items(nms_cfg)) if isinstance(nms_cfg, dict) else dict(nms_cfg)
    kind = cfg.get('type', 'nms')
    if callable(kind):
        kind = nms_cfg['type']  # a config that imports it holds a stand-in until this look-up
        if getattr(kind, '__module__', '').startswith(('mmcv.', 'mmdet_asap.')):
            kind = kind.__name__
    if not isinstance(kind, str) or kind not in _OPTIONS:
        raise InputError(f"NMS type {kind!r} is not supported here: use 'nms' or 'soft_nms'.")
    if not cfg.keys() <= _OPTIONS[kind]:
        unknown = ', '.join(sorted(cfg.keys() - _OPTIONS[kind]))
        raise InputError(
            f'NMS type {kind!r} has no option {unknown}: remove it, or add _delete_=True if it is '
            'inherited.'
        )
    threshold = either_threshold(cfg.get('iou_threshold'), cfg.get('iou_thr'))
    offset, max_num = cfg.get('offset', 0), cfg.get('max_num', -1)
    if kind == 'soft_nms':
        decay = cfg.get('sigma', 0.5), cfg.get('min_score', 1e-3), cfg.get('method', 'linear')
        return soft_nms_config(0.3 if threshold is None else threshold, *decay, offset, max_num)
    if threshold is None:
        raise InputError("NMS type 'nms' needs an iou_threshold: add one to its config.")
    matching = cfg.get('overlap', 'iou'), cfg.get('merge', False)
    return hard_nms_config(threshold, offset, cfg.get('score_threshold', 0), max_num, *matching)
