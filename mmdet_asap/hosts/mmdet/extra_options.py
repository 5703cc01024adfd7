"""Options of a test config that only our code has, so that stock cannot stand in for it."""

from typing import Any

from ...errors import InputError
from ...ops.by_class import check_count, is_by_class, read_threshold
from ...stages import read_rule

_FOR_TILES = 'overlap', 'merge'
_IOU_KEYS = 'iou_threshold', 'iou_thr'


def needs_our_code(cfg: Any) -> bool:
    """Tells whether a test config has any. Stock takes a tensor of thresholds, but no list."""
    if not hasattr(cfg, 'keys') or 'nms' not in cfg:
        return False
    return isinstance(cfg.get('score_thr'), list | tuple) or is_our_nms(cfg['nms'])


def is_our_nms(nms_cfg: Any) -> bool:
    if not hasattr(nms_cfg, 'keys'):
        return False
    kind = nms_cfg.get('type', 'nms')  # which may be the function itself
    if getattr(kind, '__name__', kind) not in ('nms', 'soft_nms'):
        return False
    return any(key in nms_cfg for key in _FOR_TILES) or any(
        is_by_class(nms_cfg.get(key)) for key in _IOU_KEYS
    )


def drop_extra_options(cfg: dict[str, Any]) -> None:
    """Leaves in a test config the nearest that stock can run."""
    if is_by_class(cfg.get('score_thr')):
        cfg['score_thr'] = float(min(cfg['score_thr']))
    if is_our_nms(nms_cfg := cfg['nms']):
        for key in _FOR_TILES:
            nms_cfg.pop(key, None)
        for key in _IOU_KEYS:
            if is_by_class(nms_cfg.get(key)):
                nms_cfg[key] = float(max(nms_cfg[key]))


def refuse_merge(nms_cfg: Any) -> None:
    """Refuses `merge` for MMDetection's code, which reads the kept rows and not the new boxes."""
    if is_our_nms(nms_cfg) and nms_cfg.get('merge'):
        raise InputError(
            'merge=True needs a head that is accelerated whole: remove it, or merge the results '
            'with ops.batched_nms.'
        )


def check_extra_options(head: Any, cfg: Any) -> None:
    """Refuses a mistake when the model is built, and not at the first validation."""
    score_thr = read_threshold('score_thr', cfg.get('score_thr', 0))
    nms_cfg = cfg.get('nms')
    ious = read_rule(nms_cfg).class_ious
    if hasattr(head, 'num_classes'):
        check_count('score_thr', score_thr, head.num_classes)
        check_count('iou_threshold', ious, head.num_classes)
    if ious and nms_cfg.get('class_agnostic'):
        raise InputError(
            f'iou_threshold has {len(ious)} values, but class_agnostic makes all boxes compete: '
            'give one value.'
        )
    if isinstance(score_thr, tuple) and getattr(head, 'with_score_voting', False):
        raise InputError(
            'Score voting takes one score_thr: give one, or set score_voting=False in the head.'
        )
