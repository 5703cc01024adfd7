"""`Detector` on the models of Detectron2 and torchvision."""

import pickle

import numpy as np
import pytest
import torch
from detectron2.engine import DefaultPredictor
from pycocotools.mask import encode

from mmdet_asap import Detector, accelerate
from mmdet_asap.errors import InputError
from tests.other_hosts import detectors

RGB = (detectors.pictures()[0] * 255).byte()
BGR = RGB.permute(1, 2, 0).flip(2).numpy()


def predictor(name):
    own = DefaultPredictor(detectors.config(name))
    own.model.load_state_dict(detectors.stock(name).state_dict())
    return own


@pytest.mark.parametrize('name', ['d2_mask_fpn', 'd2_retinanet', 'tv_mask', 'tv_ssd'])
def test_it_gives_the_hosts_detections(name):
    if name.startswith('d2'):
        source = accelerate(predictor(name))
        expected, count = detectors.as_fields(source(BGR)), detectors.CLASSES
    else:
        source = accelerate(detectors.stock(name))
        expected, count = detectors.predict(source, [RGB / 255])[0], detectors.CLASSES + 1
        source.train()  # as torchvision builds it
    detector = pickle.loads(pickle.dumps(Detector(source)))
    found = detector(BGR)
    assert detector.classes == [str(label) for label in range(count)] and len(found.scores)
    for key in ('boxes', 'scores', 'labels'):
        np.testing.assert_array_equal(getattr(found, key), expected[key])
    assert (found.masks is None) == ('masks' not in expected)
    if found.masks is not None:
        assert found.masks.any() and np.array_equal(found.masks, expected['masks'].squeeze(1) > 0.5)
        rles = encode(np.asfortranarray(found.masks.transpose(1, 2, 0), np.uint8))
        assert Detector(source, masks='rle')(BGR).masks == rles


def test_detectron2s_classes_are_its_test_sets():
    cfg = detectors.config('d2_faster_fpn', **{'MODEL.ROI_HEADS.NUM_CLASSES': 80})
    assert Detector(DefaultPredictor(cfg)).classes[:2] == ['person', 'bicycle']


def test_what_cannot_take_a_picture_is_refused():
    with pytest.raises(InputError, match='DefaultPredictor'):
        Detector(detectors.stock('d2_retinanet'))
    with pytest.raises(InputError, match='is no detector'):
        Detector(detectors.stock('tv_ssd').backbone)
    with pytest.raises(InputError, match='Got a Linear'):
        Detector(torch.nn.Linear(1, 1))
