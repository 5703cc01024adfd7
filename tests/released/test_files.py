"""Files that the release wrote open today, and give the results that it gave."""

import copy
import pickle
import pkgutil

import mmcv.ops
import mmengine
import pytest
import torch

from mmdet_asap import accelerate
from mmdet_asap.rescoring import attach_rescorer
from tests.released.runs import STORED, assert_same, detections, load, rescored

RESULTS = mmengine.load(STORED / 'models.yaml')
SCORES = mmengine.load(STORED / 'rescorers.yaml')


@pytest.fixture(autouse=True)
def without_mmcvs_nms(monkeypatch):
    """A model that fell back to the stock code would give the same results, slowly."""
    monkeypatch.setitem(mmcv.ops.nms.__globals__, 'ext_module', None)


@pytest.mark.parametrize('name', RESULTS)
def test_a_pickle_and_its_copies_give_the_released_results(name):
    loaded = load(name)
    copies = [copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))]
    assert_same(detections(loaded), RESULTS[name])
    copies += [copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))]  # now with today's caches
    if isinstance(loaded, torch.nn.Module):
        copies.append(accelerate(load(name)))
    for other in copies:
        assert_same(detections(other), RESULTS[name])


def test_a_stored_cache_does_not_outlive_its_gamma():
    head = load('nms_class')
    head.test_cfg.nms.update(iou_threshold=0.3, gamma=0)  # as in 'rpn', which has these weights
    assert_same(detections(head), RESULTS['rpn'])
    assert RESULTS['rpn'] != RESULTS['nms_class']


@pytest.mark.parametrize(
    ('name', 'rescorer'),
    [('faster_rcnn', 'pairwise'), ('two_scale', 'bigru_attention'), ('tta', 'pairwise')],
)
def test_a_stored_rescorer_replaces_the_one_in_a_stored_model(name, rescorer):
    model = attach_rescorer(load(name), STORED / 'no_gain.pth')
    with pytest.raises(AssertionError, match='not close'):
        assert_same(detections(model), RESULTS[name])
    assert_same(detections(attach_rescorer(model, STORED / f'{rescorer}.pth')), RESULTS[name])


@pytest.mark.parametrize('name', SCORES)
def test_a_rescorer_gives_the_released_scores(name, tmp_path):
    assert rescored(name, tmp_path) == pytest.approx(SCORES[name], abs=1e-5)


def test_pickled_names_and_instances_are_todays():
    objects = load('objects')
    for path, value in objects['public'].items():
        assert value is pkgutil.resolve_name(path)
    for path, (instance, values) in objects['instances'].items():
        assert type(instance) is pkgutil.resolve_name(path)
        assert {name: getattr(instance, name) for name in values} == values
