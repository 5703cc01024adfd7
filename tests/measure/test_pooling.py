from dataclasses import replace

import pytest
import torch
from mmdet.models import SingleRoIExtractor

from mmdet_asap.measure import detectors
from mmdet_asap.measure.agreement import agreement
from mmdet_asap.measure.choices import choose
from mmdet_asap.measure.inputs import Inputs
from mmdet_asap.measure.nms import peers
from mmdet_asap.measure.nms.pooling import _peer, _sketch, pooling_cases
from mmdet_asap.measure.nms.pooling_peers import POOLING_PEERS
from mmdet_asap.measure.nms.recording import Recording, _listen
from mmdet_asap.stages import PoolingSettings, pool
from tests.measure.benchmarks import demo

CPU = torch.device('cpu')


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope='module')
def recording():
    inputs = Inputs([str(demo('greedy_faster_rcnn'))])
    stock, ours = detectors.load_pair(choose(inputs, ())[0], inputs)
    with torch.no_grad():
        return Recording(stock, [{}, _listen(stock, 1)], ours.model)


def one_level(maps, rois, stride, settings):
    return lambda: pool([maps], rois, replace(settings, strides=(stride,))).numpy()


def test_every_rival_gives_stocks_features_and_wrong_features_show(recording, monkeypatch):
    monkeypatch.setitem(POOLING_PEERS, 'OpenVINO', one_level)
    (case,) = pooling_cases([recording], ['lsnms', 'OpenVINO'], CPU)
    stock, *others = (call() for (call,) in case.rivals.values())
    expected = case.read(stock)
    assert [agreement(case.read(other), expected) for other in others] == [100] * 3
    assert not case.rivals['ours, channels-last maps'][0].args[0][0].is_contiguous()
    for wrong in (stock.roll(1, 0), stock.mT, stock + 1e-3 * stock.max()):
        assert agreement(case.read(wrong), expected) < 10


def test_a_peers_levels_are_merged_in_the_order_of_the_rois(monkeypatch):
    monkeypatch.setitem(POOLING_PEERS, 'OpenVINO', one_level)
    settings = PoolingSettings((4, 8, 16, 32))
    stock = SingleRoIExtractor(dict(type='RoIAlign', output_size=7), 3, settings.strides)
    maps = [torch.rand(1, 3, 512 // stride, 512 // stride) for stride in settings.strides]
    rois = torch.tensor([[0.0, 0, 0, side, side] for side in (500, 20, 120, 30, 460)])
    output = _peer('OpenVINO', stock, settings, maps, rois)()
    assert [len(part) for part in output.features] == [2, 1, 2]
    assert agreement(_sketch(output), _sketch(stock(maps, rois))) == 100


def test_there_are_no_cases_without_rois_our_extractor_or_the_cpu(recording):
    detector = recording.detector
    assert not list(pooling_cases([Recording(detector, [{}], recording.accelerated)], [], CPU))
    assert not list(pooling_cases([Recording(detector, recording.images, detector.model)], [], CPU))
    assert not list(pooling_cases([recording], [], torch.device('cuda')))


@pytest.mark.parametrize('name', POOLING_PEERS)
@pytest.mark.parametrize(('ratio', 'aligned'), [(0, True), (2, False)])
def test_a_peer_is_asked_for_the_same_result(name, ratio, aligned):
    if not peers.installed()[name]:
        pytest.skip(f'{name} is not installed')
    maps, settings = torch.rand(2, 5, 30, 40), PoolingSettings((4,), (3, 5), ratio, aligned)
    rois = torch.tensor([[0, 3.5, 7, 90, 61], [1, 100, 50, 159, 119], [1, 9, 9, 11, 11]])
    found = torch.as_tensor(POOLING_PEERS[name](maps, rois, 4, settings)())
    torch.testing.assert_close(found, pool([maps], rois, settings), rtol=0, atol=1e-5)
