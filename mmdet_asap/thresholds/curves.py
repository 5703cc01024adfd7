"""Precision and recall at every score threshold.

Shapes: S distinct scores.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmdet_asap.rescoring.coco import Annotations, Detections
from mmdet_asap.rescoring.matching import match, ranks_in_groups


class Rates(NamedTuple):
    """NaN where there is nothing to divide by."""

    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray


@dataclass(frozen=True)
class Curve:
    scores: np.ndarray  # (S,) falling, and in fp32, in which a detector compares them
    right: np.ndarray  # (S + 1,) the right detections among those of the first i scores
    said: np.ndarray  # (S + 1,) all of those
    objects: int

    @classmethod
    def of(cls, scores: np.ndarray, right: np.ndarray, objects: int) -> 'Curve':
        levels, level = np.unique(-scores.astype(np.float32), return_inverse=True)
        sums = (np.bincount(level + 1, w, len(levels) + 1).cumsum() for w in (right, None))
        return cls(-levels, next(sums), next(sums), objects)

    def rates(self, thresholds: np.ndarray | float | None = None) -> Rates:
        """Of the detections above each threshold, or (S + 1,) for the first i scores."""
        right, said = self.right, self.said
        if thresholds is not None:
            passing = np.searchsorted(-self.scores, -np.asarray(thresholds, np.float32))
            right, said = right[passing], said[passing]
        with np.errstate(invalid='ignore'):
            return Rates(right / said, right / self.objects, 2 * right / (said + self.objects))

    def best_cut(self, precision: float | None) -> int:
        """How many scores to keep for the best F1, or for the most recall at this precision."""
        rates = self.rates()
        merit = rates.f1 if precision is None else self.right * (rates.precision >= precision)
        return int(np.nan_to_num(merit).argmax())  # of equals, the one that keeps least


def class_curves(
    found: Detections, truth: Annotations, labels: list[int], iou: float
) -> tuple[list[Curve], Curve]:
    """A curve for each of these labels, and one for all of them together."""
    ranks = ranks_in_groups(found, truth, np.arange(len(found.scores)))
    (right,), (on_crowd,) = match(found, truth, ranks, np.array([iou]))
    objects = np.bincount(truth.labels[~truth.crowd], minlength=len(truth.categories))
    counted = np.flatnonzero(~on_crowd)
    counted = counted[np.argsort(found.labels[counted], kind='stable')]
    rows = np.split(counted, np.searchsorted(found.labels[counted], np.arange(1, len(objects))))

    def curve(chosen: list[int]) -> Curve:
        own = np.concatenate([rows[label] for label in chosen])
        return Curve.of(found.scores[own], right[own], int(objects[chosen].sum()))

    return [curve([label]) for label in labels], curve(labels)
