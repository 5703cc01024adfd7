"""Models that the release pickled open today, and give the results that it gave."""

import pytest

from mmdet_asap.rescoring import attach_rescorer, attach_thresholds
from tests.released.host_runs import detections
from tests.released.recorded import STORED, assert_same, check_pickle, load, read

RESULTS = read('hosts')


@pytest.mark.parametrize('name', RESULTS)
def test_a_pickle_and_its_copies_give_the_released_results(name):
    check_pickle(name, detections, RESULTS[name])


@pytest.mark.parametrize('name', ['d2_stock_rescored', 'tv_stock_rescored'])
def test_a_stored_rescorer_can_be_replaced(name):
    model = attach_rescorer(load(name), STORED / 'no_gain.pth')
    with pytest.raises(AssertionError, match='not close'):
        assert_same(detections(model), RESULTS[name])
    model = attach_rescorer(model, STORED / 'attention.pth', sort=False)
    assert_same(detections(model), RESULTS[name])


@pytest.mark.parametrize('name', ['d2_mask_fp32', 'tv_fcos', 'tv_stock_thresholds'])
def test_stored_thresholds_can_be_removed(name):
    images = detections(attach_thresholds(load(name), None))
    assert sum(map(len, images)) > sum(map(len, RESULTS[name]))
