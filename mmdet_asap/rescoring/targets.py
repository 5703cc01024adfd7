"""A rescorer's training targets: which detection is the best one for each ground-truth box."""

from itertools import pairwise

import numpy as np

from mmdet_asap.coco.overlaps import LEAST_IOU, Overlaps, run_starts
from mmdet_asap.rescoring.coco import Annotations, Detections, owners

IOU_THRESHOLDS = np.linspace(LEAST_IOU, 0.95, 10)


def groups(boxes: Detections | Annotations, truth: Annotations) -> np.ndarray:
    """For each box, a number that it shares with those of its image and class."""
    return owners(boxes.starts) * len(truth.categories) + boxes.labels


def find_overlaps(
    detections: Detections, truth: Annotations, rows: np.ndarray | slice = slice(None)
) -> Overlaps:
    """The overlaps within each image and class. Detections go by their place in `rows`."""
    found = detections.boxes[rows], groups(detections, truth)[rows]
    return Overlaps(*found, truth.boxes, groups(truth, truth), truth.crowd)


def match_targets(overlaps: Overlaps, num_detections: int) -> np.ndarray:
    """The paper's targets: the IoU of a matched detection, and 0 for the others.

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
    """Mark the unmatched detections on crowd boxes: AP holds them neither right nor wrong."""
    marked = np.zeros(len(targets), dtype=bool)
    for pairs in overlaps.of(np.flatnonzero(overlaps.crowd)):
        marked[pairs.detection] = True
    return marked & (targets == 0)
