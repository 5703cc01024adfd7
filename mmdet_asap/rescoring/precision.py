"""COCO box AP for many scorings of the same detections.

The result is pycocotools' (IoU 0.5 to 0.95, all areas, 100 detections an image and class).

Shapes: T thresholds, D detections, C classes.
"""

import numpy as np

from mmdet_asap.coco.overlaps import run_starts
from mmdet_asap.rescoring.coco import Annotations, Detections, owners
from mmdet_asap.rescoring.targets import IOU_THRESHOLDS, find_overlaps, groups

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
        ranks = self._ranks(order)
        right, excused = self._match(ranks)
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

    def _ranks(self, order: np.ndarray) -> np.ndarray:
        """Each detection's place among those of its image and class."""
        keys = groups(self.detections, self.truth)
        order = order[np.argsort(keys[order], kind='stable')]
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order)) - np.searchsorted(keys[order], keys[order])
        return ranks

    def _match(self, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(T, D) flags: matched to an object, and matched to a crowd."""
        # With these alone, an object is in at most 100 pairs.
        counted = np.flatnonzero(ranks < _MAX_DETECTIONS)
        objects = np.arange(len(self.truth.labels))
        parts = find_overlaps(self.detections, self.truth, counted).of(objects)
        detection, truth, iou = map(np.concatenate, zip(*parts, strict=True))
        detection, crowd = counted[detection], self.truth.crowd[truth]
        # A detection prefers objects to crowds, then the higher IoU, then the later box.
        pairs = np.lexsort((-truth, -iou, crowd, detection, ranks[detection]))
        bounds = np.searchsorted(ranks[detection[pairs]], np.arange(_MAX_DETECTIONS + 1))
        right, excused = np.zeros((2, len(IOU_THRESHOLDS), len(ranks)), dtype=bool)
        taken = np.zeros((len(IOU_THRESHOLDS), len(objects)), dtype=bool)
        # Detections of one rank never compete for a box, so they all choose at once.
        for turn in np.split(pairs, bounds[1:])[:-1]:
            if not len(turn):
                continue
            free = (iou[turn] >= IOU_THRESHOLDS[:, None]) & ~taken[:, truth[turn]]
            places = np.where(free, np.arange(len(turn)), len(turn))
            first = np.minimum.reduceat(places, run_starts(detection[turn]), axis=1)
            matched = first < len(turn)
            threshold, chosen = np.nonzero(matched)[0], turn[first[matched]]
            taken[threshold, truth[chosen]] = ~crowd[chosen]
            right[threshold, detection[chosen]] = ~crowd[chosen]
            excused[threshold, detection[chosen]] = crowd[chosen]
        return right, excused


def _area(right: np.ndarray, wrong: np.ndarray, num_objects: int) -> float:
    """The mean of the interpolated precision at 101 recalls."""
    hits = np.arange(1, right.sum() + 1)
    precision = np.append(hits / (hits + wrong.cumsum()[right]), 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return envelope[np.searchsorted(hits / num_objects, _RECALLS)].mean()
