import numpy as np
import pytest
from pycocotools import mask as mask_api

from mmdet_asap.coco import overlaps
from mmdet_asap.coco.overlaps import mislabelling


@pytest.mark.parametrize('at_once', [7, 1 << 16])
def test_pairs_are_those_of_pycocotools(monkeypatch, at_once):
    monkeypatch.setattr(overlaps, '_PAIRS_AT_ONCE', at_once)
    rng = np.random.default_rng(0)
    # On a coarse grid, many pairs overlap by exactly a half, and some boxes are empty.
    found, true = (rng.integers(-1, 7, (count, 4)) / 2 for count in (900, 300))
    true[:, 2:] = abs(true[:, 2:])
    groups, true_groups, crowd = (
        rng.integers(3, size=900),
        rng.integers(3, size=300),
        rng.random(300) < 0.2,
    )
    iou = mask_api.iou(found, true, crowd.astype(np.uint8)) * (groups[:, None] == true_groups)
    ours = np.zeros_like(iou)
    for pairs in overlaps.Overlaps(found, groups, true, true_groups, crowd).of(np.arange(300)):
        ours[pairs.detection, pairs.truth] = pairs.iou
    assert (iou == 0.5).sum() > 50
    assert np.array_equal(ours, iou * (iou >= 0.5))


def verdict(labels, true_labels):
    boxes, images = np.tile([0.0, 0, 9, 9], (len(labels), 1)), np.arange(len(labels))
    pairs = overlaps.Overlaps(boxes, images, boxes, images, images < 0)
    names = [f'class {key}' for key in range(20)]
    return mislabelling(pairs, np.ones(len(labels)), labels, true_labels, names)


def test_another_numbering_is_named():
    true = np.arange(60) % 6 + 1
    assert "'class 0' lie on 'class 1'" in verdict(true - 1, true)
    assert "'class 2' lie on 'class 1'" in verdict(true + 1, true)
    assert 'another order' in verdict(7 - true, true)
    assert verdict(true, true) is None


@pytest.mark.parametrize('classes', [2, 3, 20])
def test_a_detector_that_only_guesses_is_not(classes):
    rng = np.random.default_rng(classes)
    for count in (1, 5, 20, 100, 1000) * 10:
        assert verdict(*rng.integers(classes, size=(2, count))) is None
