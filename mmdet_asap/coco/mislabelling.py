"""Tells when detections find the objects, but under other labels: AP would only come out low."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from mmdet_asap.coco.entries import Id
from mmdet_asap.coco.overlaps import Overlaps, run_starts

_MOST_OBJECTS = 2000


def mislabelling(
    overlaps: Overlaps,
    scores: np.ndarray,
    labels: np.ndarray,
    true_labels: np.ndarray,
    categories: Mapping[Id, str],
) -> str | None:
    """The evidence, if another numbering of the labels fits far better.

    Args:
        overlaps: grouped by image alone.
        categories: id to name. A label is a place in it.
    """
    objects = np.flatnonzero(~overlaps.crowd)
    counts: Counter[tuple[int, int]] = Counter()
    for detection, truth, _ in overlaps.of(objects[:: len(objects) // _MOST_OBJECTS + 1]):
        best = np.lexsort((-scores[detection], truth))[run_starts(truth)]
        found, true = labels[detection[best]].tolist(), true_labels[truth[best]].tolist()
        counts.update(zip(found, true, strict=True))

    shifted: Counter[int] = Counter()
    commonest: dict[int, int] = {}
    for (label, true_label), count in counts.most_common():
        shifted[label - true_label] += count
        # Less one, since a label's only sighting fits some numbering by chance.
        commonest.setdefault(label, count - 1)
    right, total = shifted[0], counts.total()

    def fits(count: int) -> bool:
        return 2 * count > total and count - right > max(right, 3 * math.sqrt(count + right))

    ids = list(categories)
    shift = max((-1, 1), key=shifted.__getitem__)
    if fits(shifted[shift]):
        how = 'are shifted by one'
    elif fits(sum(commonest.values())):
        how = 'are numbered in another way'
    else:
        return None
    wrong = next(pair for pair, _ in counts.most_common() if pair[0] != pair[1])
    said, meant = (f'{ids[label]!r} ({categories[ids[label]]})' for label in wrong)
    return (
        f'the labels {how}: of {total:,} objects under a detection, {right:,} have its category, '
        f'and detections of category {said} lie on objects of {meant}'
    )
