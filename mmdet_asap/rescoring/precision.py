"""COCO box AP for many scorings of the same detections.

The result is pycocotools' (IoU 0.5 to 0.95, all areas, 100 detections an image and class).

Shapes: C classes.
"""

import numpy as np

from mmdet_asap.rescoring.coco import Annotations, Detections, owners
from mmdet_asap.rescoring.matching import match, ranks_in_groups
from mmdet_asap.rescoring.targets import IOU_THRESHOLDS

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
