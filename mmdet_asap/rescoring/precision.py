"""COCO's matching and box AP, for many scorings of the same detections.

The result is pycocotools' (IoU 0.5 to 0.95, all areas, 100 detections an image and class).

Shapes: C classes, T IoU thresholds, D detections.
"""

import numpy as np

from mmdet_asap.coco.overlaps import Pairs, run_starts
from mmdet_asap.errors import InputError
from mmdet_asap.rescoring.coco import Annotations, Detections, owners
from mmdet_asap.rescoring.targets import IOU_THRESHOLDS, find_overlaps, groups

_MOST_PAIRS = 20_000_000
_MAX_DETECTIONS = 100
_RECALLS = np.linspace(0, 1, 101)


class BoxAP:
    def __init__(self, detections: Detections, truth: Annotations) -> None:
        self.detections, self.truth = detections, truth
        self.objects = np.bincount(truth.labels[~truth.crowd], minlength=len(truth.categories))
        self.images = owners(detections.starts)

    def __call__(self, scores: np.ndarray) -> float:
        """AP from 0 to 100."""
        return float(np.nanmean(self.per_class(scores)))

    def per_class(self, scores: np.ndarray) -> np.ndarray:
        """(C,) AP from 0 to 100, and NaN for a class without objects."""
        labels, boxes = self.detections.labels, self.detections.boxes
        order = np.lexsort((self.detections.entries, self.images, -scores, labels))
        ranks = ranks_in_groups(self.detections, self.truth, order)
        right, excused = match(self.detections, self.truth, ranks, IOU_THRESHOLDS, _MAX_DETECTIONS)
        # pycocotools finds a negative area outside its range "all".
        wrong = ~(right | excused) & (boxes[:, 2] * boxes[:, 3] >= 0)

        order = order[ranks[order] < _MAX_DETECTIONS]
        bounds = np.searchsorted(labels[order], np.arange(len(self.objects) + 1))
        result = np.full(len(self.objects), np.nan)
        for label in np.flatnonzero(self.objects):
            rows = order[bounds[label] : bounds[label + 1]]
            curves = zip(right[:, rows], wrong[:, rows], strict=True)
            result[label] = 100 * np.mean([_area(*c, self.objects[label]) for c in curves])
        return result


def _area(right: np.ndarray, wrong: np.ndarray, num_objects: int) -> float:
    """The mean of the interpolated precision at 101 recalls."""
    hits = np.arange(1, right.sum() + 1)
    precision = np.append(hits / (hits + wrong.cumsum()[right]), 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return envelope[np.searchsorted(hits / num_objects, _RECALLS)].mean()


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
    """Best first, each detection takes a free object of its image and class.

    Returns (T, D) flags: matched to an object, and to a crowd. Only ranks below `most` match.
    """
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
