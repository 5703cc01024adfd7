"""Picks each class's threshold from its curve."""

from typing import NamedTuple

import numpy as np

from mmdet_asap.thresholds.curves import Curve

_NOTHING_PASSES = 1.0


class Choice(NamedTuple):
    threshold: float  # scores must exceed it
    flag: str  # why it deserves doubt, if it does


def choose(curve: Curve, pooled: Curve, precision: float | None, least_objects: int) -> Choice:
    """For the best F1, or for the most recall at `precision`."""
    threshold = best_threshold(curve, pooled, precision)
    few = 'few objects' if curve.objects < least_objects else ''
    if threshold is not None:
        return Choice(threshold, few)
    if precision is not None and curve.objects and len(curve.scores):
        return Choice(_NOTHING_PASSES, ', '.join(filter(None, (few, 'precision not reached'))))
    shared = best_threshold(pooled, pooled, precision)
    flag = 'no object found' if curve.objects else 'no objects'
    return Choice(_NOTHING_PASSES if shared is None else shared, flag)


def best_threshold(curve: Curve, pooled: Curve, precision: float | None) -> float | None:
    """None if it would keep nothing right."""
    cut = curve.best_cut(precision)
    if not cut:
        return None
    high = curve.scores[cut - 1]
    # Nothing is known of scores below the file's lowest.
    low = curve.scores[cut] if cut < len(curve.scores) else pooled.scores[-1]
    return _between(low if low < high else high - np.float32(0.01), high)


def _between(low: np.float32, high: np.float32) -> float:
    """A short decimal that `high` exceeds and `low` does not."""
    middle = (float(low) + float(high)) / 2
    for digits in range(2, 10):
        if low <= np.float32(short := round(middle, digits)) < high:
            return short
    return float(low)
