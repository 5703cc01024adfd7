"""Finds the detections that overlap each object, in memory that follows the number of boxes.

Boxes are (x, y, w, h). As in COCO, the "IoU" with a crowd is the share of the detection inside it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

LEAST_IOU = 0.5
_PAIRS_AT_ONCE = 1 << 16


class Pairs(NamedTuple):
    """By object."""

    detection: np.ndarray
    truth: np.ndarray
    iou: np.ndarray


class Overlaps:
    """The pairs of one group with IoU of 0.5 or more: all that can ever match.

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
        """These objects' pairs, a few objects at a time: a pile of boxes has too many to hold."""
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
    """The numbers of several ranges, end to end."""
    return np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts)


def run_starts(keys: np.ndarray) -> np.ndarray:
    """Where each run of equal keys begins. No key is negative."""
    return np.flatnonzero(np.diff(keys, prepend=-1))
