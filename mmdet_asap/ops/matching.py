"""NMS for the boxes of an image's tiles: overlap as a share of the smaller box, and merging."""

from typing import Any

from torch import Tensor

from .padding import longs
from .rule import Rule
from .runtime.dispatch import declare
from .survivors import fake_survivors


def match_boxes(boxes: Tensor, scores: Tensor, labels: Tensor | None, rule: Rule) -> Any:
    """An NMS op's padded result, and then for each box the row that holds it, or -1."""
    limits = rule.offset, rule.score_threshold, rule.max_num
    options = rule.over_smaller, rule.merges, rule.iou_threshold, *limits, rule.class_ious
    return _match_boxes(boxes, boxes, scores, labels, *options)


def _fake_match(boxes: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return *fake_survivors(boxes, boxes.shape[0], rest[-2]), longs(boxes, boxes.shape[0])


_match_boxes = declare('match_boxes', _fake_match)
