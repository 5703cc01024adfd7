import pytest
import torch

from mmdet_asap.measure import detectors
from mmdet_asap.measure.agreement import agreement
from mmdet_asap.measure.choices import choose
from mmdet_asap.measure.inputs import Inputs
from mmdet_asap.measure.nms import masks
from mmdet_asap.measure.nms.cases import FLOOR
from mmdet_asap.measure.nms.recording import Recording, _listen
from tests.measure.benchmarks import demo

CPU = torch.device('cpu')


@pytest.fixture(scope='module')
def recording():
    inputs = Inputs([str(demo('greedy_faster_rcnn'))])
    detector = detectors.load(choose(inputs, ())[0], inputs)
    with torch.no_grad():
        return Recording(detector, [_listen(detector, 0)])


def test_every_rival_gives_stocks_masks_and_wrong_masks_show(recording, monkeypatch):
    monkeypatch.setattr(masks, '_SIZES', [(60, 80)])
    pixels, encoded = masks.mask_cases([Recording(recording.detector, [{}]), recording], CPU)
    (zeros,) = pixels.rivals.pop(FLOOR)
    for case in (pixels, encoded):
        stock, *others = (call() for (call,) in case.rivals.values())
        expected = case.read(stock)
        assert len(stock) == 100 and len(expected) > 500
        assert min(agreement(case.read(other), expected) for other in others) > 99.9
        assert agreement(case.read([*stock[1:], stock[0]]), expected) < 50
    assert zeros().shape == (100, 60, 80)


def test_there_are_no_cases_without_detections_or_off_the_cpu(recording):
    assert not list(masks.mask_cases([Recording(recording.detector, [{}])], CPU))
    assert not list(masks.mask_cases([recording], torch.device('cuda')))
