"""Precision and recall at every score threshold, and the choice of each class's threshold.

Shapes: S distinct scores.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmdet_asap.coco.arrays import Annotations, Detections
from mmdet_asap.coco.matching import match, ranks_in_groups

_NOTHING_PASSES = 1.0


class Rates(NamedTuple):
    """Precision, recall and F1. Each is NaN where there is nothing to divide by."""

    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray


@dataclass(frozen=True)
class Curve:
    scores: np.ndarray  # (S,) falling, and in fp32, in which a detector compares them
    right: np.ndarray  # (S + 1,) the right detections among those of the first i scores
    kept: np.ndarray  # (S + 1,) all of those
    objects: int

    @classmethod
    def of(cls, scores: np.ndarray, right: np.ndarray, objects: int) -> 'Curve':
        levels, level = np.unique(-scores.astype(np.float32), return_inverse=True)
        sums = (np.bincount(level + 1, w, len(levels) + 1).cumsum() for w in (right, None))
        return cls(-levels, next(sums), next(sums), objects)

    def rates(self, thresholds: np.ndarray | float | None = None) -> Rates:
        """Returns the rates at each threshold. By default: (S + 1,), keeping the best i scores."""
        right, kept = self.right, self.kept
        if thresholds is not None:
            passing = np.searchsorted(-self.scores, -np.asarray(thresholds, np.float32))
            right, kept = right[passing], kept[passing]
        with np.errstate(invalid='ignore'):
            return Rates(right / kept, right / self.objects, 2 * right / (kept + self.objects))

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


class Choice(NamedTuple):
    threshold: float  # scores must exceed it
    flag: str  # why it is not the best cut of the class's own curve, if it is not


def choose(curve: Curve, pooled: Curve, precision: float | None, least_objects: int) -> Choice:
    """A class's threshold for the best F1, or for the most recall at `precision`."""
    if curve.objects < max(least_objects, 1):
        flag = 'few objects' if curve.objects else 'no objects'
    elif (threshold := best_threshold(curve, pooled, precision)) is not None:
        return Choice(threshold, '')
    elif precision is not None and len(curve.scores):
        return Choice(_NOTHING_PASSES, 'precision not reached')
    else:
        flag = 'no object found'
    common = best_threshold(pooled, pooled, precision)
    return Choice(_NOTHING_PASSES if common is None else common, flag)


def lacks_weak_detections(curve: Curve, precision: float | None) -> bool:
    """Whether weak detections were taken out before, so that the best threshold may lie lower."""
    all_wanted = curve.kept[curve.best_cut(precision)] >= 0.95 * curve.kept[-1]
    return bool(0 < curve.right[-1] < curve.objects and curve.scores[-1] > 0.2 and all_wanted)


def best_threshold(curve: Curve, pooled: Curve, precision: float | None) -> float | None:
    """A score between the last detection to keep and the next. None if none kept is right."""
    cut = curve.best_cut(precision)
    if not cut:
        return None
    high = curve.scores[cut - 1]
    # Nothing is known of scores below the file's lowest.
    low = curve.scores[cut] if cut < len(curve.scores) else pooled.scores[-1]
    return _between(low if low < high else high - np.float32(0.01), high)


def _between(low: np.float32, high: np.float32) -> float:
    """Returns a number of few digits from `low` up to, but not including, `high`."""
    middle = (float(low) + float(high)) / 2
    for digits in range(2, 10):
        if low <= np.float32(short := round(middle, digits)) < high:
            return short
    return float(low)
