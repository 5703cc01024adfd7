"""Options of a test config that only our code has, so that stock cannot stand in for it."""

from typing import Any

from ...errors import InputError
from ...ops.by_class import check_count, is_by_class, read_threshold
from ...stages import read_rule


def needs_our_code(cfg: Any) -> bool:
    """For a test config, or for its `nms`."""
    if not hasattr(cfg, 'keys'):
        return False
    thresholds = (cfg.get(key) for key in ('score_thr', 'iou_threshold', 'iou_thr'))
    has_own = 'overlap' in cfg or 'merge' in cfg or any(map(is_by_class, thresholds))
    return has_own or needs_our_code(cfg.get('nms'))


def drop_extra_options(section: dict[str, Any]) -> None:
    """Leaves in a test config, or in its `nms`, the nearest that stock can run."""
    for key in ('overlap', 'merge'):
        section.pop(key, None)
    for key, loosest in (('score_thr', min), ('iou_threshold', max), ('iou_thr', max)):
        if is_by_class(section.get(key)):
            section[key] = float(loosest(section[key]))


def check_extra_options(head: Any, cfg: Any) -> None:
    """A mistake should show when the model is built, and not at the first validation."""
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
