"""Matches detections to objects: as COCO does, for box AP, and by best fit, for a rescorer.

Shapes: C classes, T IoU thresholds, D detections.
"""

from itertools import pairwise

import numpy as np

from mmdet_asap.coco.arrays import Annotations, Detections, image_of_rows
from mmdet_asap.coco.overlaps import LEAST_IOU, Overlaps, Pairs, run_starts
from mmdet_asap.errors import InputError

IOU_THRESHOLDS = np.linspace(LEAST_IOU, 0.95, 10)
_MOST_PAIRS = 20_000_000
_MAX_DETECTIONS = 100
_RECALLS = np.linspace(0, 1, 101)


def _groups(boxes: Detections | Annotations, truth: Annotations) -> np.ndarray:
    """Numbers each box by its image and class. Only boxes of one number can match."""
    return image_of_rows(boxes.starts) * len(truth.categories) + boxes.labels


def find_overlaps(
    detections: Detections, truth: Annotations, rows: np.ndarray | slice = slice(None)
) -> Overlaps:
    """The overlaps within each image and class. Detections go by their place in `rows`."""
    found = detections.boxes[rows], _groups(detections, truth)[rows]
    return Overlaps(*found, truth.boxes, _groups(truth, truth), truth.crowd)


class BoxAP:
    """pycocotools' box AP (IoU 0.5 to 0.95, all areas, 100 detections an image and class).

    Call it with any scores for the same detections. It needs numpy alone.
    """

    def __init__(self, detections: Detections, truth: Annotations) -> None:
        self.detections, self.truth = detections, truth
        self.objects = np.bincount(truth.labels[~truth.crowd], minlength=len(truth.categories))
        self.images = image_of_rows(detections.starts)

    def __call__(self, scores: np.ndarray) -> float:
        """AP from 0 to 100."""
        return float(np.nanmean(self.per_class(scores)))

    def per_class(self, scores: np.ndarray) -> np.ndarray:
        """(C,) AP from 0 to 100, and NaN for a class without objects."""
        labels, boxes = self.detections.labels, self.detections.boxes
        order = np.lexsort((self.detections.entries, self.images, -scores, labels))
        ranks = ranks_in_groups(self.detections, self.truth, order)
        right, ignored = match(self.detections, self.truth, ranks, IOU_THRESHOLDS, _MAX_DETECTIONS)
        # pycocotools finds a negative area outside its range "all".
        wrong = ~(right | ignored) & (boxes[:, 2] * boxes[:, 3] >= 0)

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
    keys = _groups(detections, truth)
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
    """Matches as COCO does: best first, each detection takes a free object of its image and class.

    Returns (T, D) flags: matched to an object, and to a crowd. Only ranks below `most` match.
    """
    detection, box, iou = _pairs(detections, truth, ranks, most)
    crowd = truth.crowd[box]
    # A detection prefers objects to crowds, then the higher IoU, then the later box.
    pairs = np.lexsort((-box, -iou, crowd, detection, ranks[detection]))
    right, ignored = np.zeros((2, len(ious), len(ranks)), dtype=bool)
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
        ignored[threshold, detection[chosen]] = crowd[chosen]
    return right, ignored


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


def match_targets(overlaps: Overlaps, num_detections: int) -> np.ndarray:
    """Returns a rescorer's training targets: a matched detection's IoU, and 0 for the others.

    For t = 0.95, 0.90 ... 0.50, each unmatched box takes the unmatched detection that overlaps it
    most, if by t or more. Crowd boxes take none.
    """
    targets = np.zeros(num_detections)
    within_reach = np.where(overlaps.crowd, 0.0, 1.0)  # the best IoU that a box may still get
    for threshold in IOU_THRESHOLDS[::-1]:
        objects = np.flatnonzero(within_reach >= threshold)
        within_reach[objects] = 0
        for detection, truth, iou in overlaps.of(objects):
            for first, last in pairwise([*run_starts(truth).tolist(), len(truth)]):
                rows = detection[first:last]
                free = iou[first:last] * (targets[rows] == 0)
                best = free.max()
                if best >= threshold:
                    targets[rows[free == best].min()] = best
                else:
                    within_reach[truth[first]] = best
    return targets


def in_crowds(overlaps: Overlaps, targets: np.ndarray) -> np.ndarray:
    """Flags the unmatched detections on crowd boxes, which AP ignores."""
    marked = np.zeros(len(targets), dtype=bool)
    for pairs in overlaps.of(np.flatnonzero(overlaps.crowd)):
        marked[pairs.detection] = True
    return marked & (targets == 0)
