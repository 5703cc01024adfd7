"""Finds the detections that overlap each object, and tells from them if labels are mixed up.

Memory follows the number of boxes, and not of pairs.
Boxes are (x, y, w, h). As in COCO, the "IoU" with a crowd is the share of the detection inside it.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

LEAST_IOU = 0.5
_PAIRS_AT_ONCE = 1 << 16
_SAMPLED_OBJECTS = 2000


class Pairs(NamedTuple):
    """Overlapping detections and objects, as row numbers, in order of object."""

    detection: np.ndarray
    truth: np.ndarray
    iou: np.ndarray


class Overlaps:
    """Finds the (detection, object) pairs of one group with IoU >= 0.5. Only those can match.

    Args:
        groups, true_groups: a whole number for each box, such as that of its image and class.
    """

    def __init__(
        self,
        boxes: np.ndarray,
        groups: np.ndarray,
        true_boxes: np.ndarray,
        true_groups: np.ndarray,
        crowd: np.ndarray,
    ) -> None:
        self.boxes, self.true_boxes, self.crowd = boxes, true_boxes, crowd
        # An object that covers half of a detection covers its centre. Complex numbers sort by
        # their real part first, so an object's candidates are one run.
        centres = groups + 1j * (boxes[:, 0] + boxes[:, 2] / 2)
        self._order = np.argsort(centres, kind='stable')
        x, _, w, _ = true_boxes.T
        edges = true_groups + 1j * np.stack([x - 1e-6 * w, x + (1 + 1e-6) * w])
        self._starts, ends = np.searchsorted(centres[self._order], edges)
        self._counts = ends - self._starts

    def of(self, objects: np.ndarray) -> Iterator[Pairs]:
        """Yields these objects' pairs in chunks, as a pile of boxes has too many to hold."""
        chunks = self._counts[objects].cumsum() // _PAIRS_AT_ONCE
        for part in np.split(objects, np.flatnonzero(np.diff(chunks)) + 1):
            counts = self._counts[part]
            detection = self._order[ranges(self._starts[part], counts)]
            truth = part.repeat(counts)
            x, y, w, h = self.boxes.take(detection, axis=0).T
            u, v, p, q = self.true_boxes[part].T.repeat(counts, axis=1)
            common = (np.minimum(x + w, u + p) - np.maximum(x, u)).clip(min=0)
            common *= (np.minimum(y + h, v + q) - np.maximum(y, v)).clip(min=0)
            union = np.where(self.crowd[truth], w * h, w * h + p * q - common)
            iou = np.divide(common, union, out=common, where=common > 0)
            near = iou >= LEAST_IOU
            yield Pairs(detection[near], truth[near], iou[near])


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Concatenates `arange(start, start + count)` for each start and count."""
    return np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts)


def run_starts(keys: np.ndarray) -> np.ndarray:
    """Where each run of equal keys begins. No key is negative."""
    return np.flatnonzero(np.diff(keys, prepend=-1))


def mislabelling(
    overlaps: Overlaps,
    scores: np.ndarray,
    labels: np.ndarray,
    true_labels: np.ndarray,
    names: Sequence[str],
    suspected: Sequence[int] = (),
) -> str | None:
    """Returns a message if detections find the objects under other labels, and otherwise None.

    Args:
        overlaps: grouped by image alone.
        names: of the labels.
        suspected: another meaning that each detected label may well have. It needs less evidence.
    """
    objects = np.flatnonzero(~overlaps.crowd)
    counts: Counter[tuple[int, int]] = Counter()
    for detection, truth, _ in overlaps.of(objects[:: len(objects) // _SAMPLED_OBJECTS + 1]):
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
    # How many would be right under the best other numbering.
    other = max(shifted[-1], shifted[1], sum(commonest.values()))
    is_clear = 2 * other > total and other - right > max(right, 3 * math.sqrt(other + right))
    if not is_clear and sum(counts[pair] for pair in enumerate(suspected)) < right + 3:
        return None
    said, meant = next(pair for pair, _ in counts.most_common() if pair[0] != pair[1])
    return (
        f'the labels are shifted or in another order: of {total:,} objects under a detection, '
        f'{right:,} have its class, and detections of {names[said]!r} lie on {names[meant]!r}'
    )


def mislabelled_images(
    detections: Sequence[np.ndarray],
    objects: Sequence[np.ndarray],
    names: Sequence[str],
    suspected: Sequence[int] = (),
) -> str | None:
    """`mislabelling` for each image's rows of x1, y1, x2, y2, score or crowd flag, and label."""
    tables = []
    for images in detections, objects:
        rows = np.concatenate(images).astype(float)
        rows[:, 2:4] -= rows[:, :2]
        tables.append((rows, np.arange(len(images)).repeat([len(each) for each in images])))
    (found, groups), (truth, true_groups) = tables
    overlaps = Overlaps(found[:, :4], groups, truth[:, :4], true_groups, truth[:, 4] > 0)
    labels = found[:, 5].astype(int), truth[:, 5].astype(int)
    return mislabelling(overlaps, found[:, 4], *labels, names, suspected)
