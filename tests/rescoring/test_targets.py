import numpy as np
import pytest

from mmdet_asap.coco.matching import find_overlaps, in_crowds, match_targets
from tests.rescoring.made_up import read_back, scenes


def iou(a, b):
    sides = np.minimum(a[:2] + a[2:], b[:2] + b[2:]) - np.maximum(a[:2], b[:2])
    common = sides.clip(min=0).prod()
    return common / (a[2:].prod() + b[2:].prod() - common)


def reference(found, truth):
    targets = np.zeros(len(found.scores))
    for image in range(len(truth.image_ids)):
        free = list(range(*found.starts[image : image + 2]))
        objects = [row for row in range(*truth.starts[image : image + 2]) if not truth.crowd[row]]
        for threshold in np.linspace(0.5, 0.95, 10)[::-1]:
            for row in list(objects):
                overlaps = {
                    other: iou(found.boxes[other], truth.boxes[row])
                    for other in free
                    if found.labels[other] == truth.labels[row]
                }
                if overlaps and max(overlaps.values()) >= threshold:
                    best = max(overlaps, key=overlaps.get)
                    targets[best] = overlaps[best]
                    free.remove(best)
                    objects.remove(row)
    return targets


def test_targets_follow_the_papers_loop(tmp_path):
    truth, detections = scenes(range(150), categories=[{'id': 1, 'name': 'a'}, {'id': 2}])
    for entry in truth['annotations'] + detections:
        entry['image_id'] %= 5  # Crowded, so that boxes compete for detections.
    found, truth = read_back(tmp_path, truth, detections)
    targets = match_targets(find_overlaps(found, truth), len(found.scores))
    assert np.count_nonzero(targets) > 100
    assert targets == pytest.approx(reference(found, truth))


def test_the_best_placed_duplicate_wins_and_a_crowd_excuses(tmp_path):
    truth, _ = scenes([1])
    truth['annotations'] = [
        dict(image_id=1, category_id=7, bbox=[0, 0, 10, 10]),
        dict(image_id=1, category_id=7, bbox=[50, 50, 90, 90], iscrowd=1),
    ]
    boxes = [(7, [0, 0, 10, 6]), (2, [0, 0, 10, 10]), (7, [0, 0, 10, 9]), (7, [60, 60, 5, 5])]
    detections = [
        dict(image_id=1, category_id=category, bbox=box, score=0.9 - 0.1 * place)
        for place, (category, box) in enumerate(boxes)
    ]
    overlaps = find_overlaps(*read_back(tmp_path, truth, detections))
    targets = match_targets(overlaps, 4)
    assert targets == pytest.approx([0, 0, 0.9, 0])
    assert in_crowds(overlaps, targets).tolist() == [False, False, False, True]
