"""COCO's matching: best first, each detection takes a free object of its image and class.

Shapes: T IoU thresholds, D detections.
"""

import numpy as np

from mmdet_asap.coco.overlaps import Pairs, run_starts
from mmdet_asap.errors import InputError
from mmdet_asap.rescoring.coco import Annotations, Detections
from mmdet_asap.rescoring.targets import find_overlaps, groups

_MOST_PAIRS = 20_000_000


def ranks_in_groups(detections: Detections, truth: Annotations, order: np.ndarray) -> np.ndarray:
    """Each detection's place, by `order`, among those of its image and class."""
    keys = groups(detections, truth)
    order = order[np.argsort(keys[order], kind='stable')]
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(keys[order], keys[order])
    return ranks


def match(
    detections: Detections,
    truth: Annotations,
    ranks: np.ndarray,
    ious: np.ndarray,
    most: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """(T, D) flags: matched to an object, and matched to a crowd. Only ranks below `most` match."""
    detection, box, iou = _pairs(detections, truth, ranks, most)
    crowd = truth.crowd[box]
    # A detection prefers objects to crowds, then the higher IoU, then the later box.
    pairs = np.lexsort((-box, -iou, crowd, detection, ranks[detection]))
    right, excused = np.zeros((2, len(ious), len(ranks)), dtype=bool)
    taken = np.zeros((len(ious), len(truth.labels)), dtype=bool)
    # Detections of one rank never compete for a box, so they all choose at once.
    for turn in np.split(pairs, run_starts(ranks[detection[pairs]]))[1:]:
        free = (iou[turn] >= ious[:, None]) & ~taken[:, box[turn]]
        places = np.where(free, np.arange(len(turn)), len(turn))
        first = np.minimum.reduceat(places, run_starts(detection[turn]), axis=1)
        matched = first < len(turn)
        threshold, chosen = np.nonzero(matched)[0], turn[first[matched]]
        taken[threshold, box[chosen]] = ~crowd[chosen]
        right[threshold, detection[chosen]] = ~crowd[chosen]
        excused[threshold, detection[chosen]] = crowd[chosen]
    return right, excused


def _pairs(found: Detections, truth: Annotations, ranks: np.ndarray, most: int | None) -> Pairs:
    counted = np.flatnonzero(ranks < (most or len(ranks)))
    parts, size = [], 0
    for part in find_overlaps(found, truth, counted).of(np.arange(len(truth.labels))):
        parts.append(part)
        size += len(part.iou)
        if most is None and size > _MOST_PAIRS:  # otherwise an object is in at most `most` pairs
            raise InputError(
                f'Detections overlap the objects of {truth.path} in over {_MOST_PAIRS:,} pairs, '
                'which is the limit. Give results from after NMS, or fewer images.'
            )
    detection, box, iou = map(np.concatenate, zip(*parts, strict=True))
    return Pairs(counted[detection], box, iou)
