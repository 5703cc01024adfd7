from itertools import islice

import pytest
import torch
from mmcv.ops import nms

from mmdet_asap.measure.agreement import agreement
from mmdet_asap.measure.nms import growth


@pytest.fixture
def cases(monkeypatch):
    monkeypatch.setattr(growth, '_LEVELS', [(6, 8), (3, 4)])
    monkeypatch.setattr(growth, '_MOST_FOR_STOCK', 400)
    return list(growth.growth_cases([10, 4000], torch.device('cpu')))


def test_each_case_has_work_to_do_and_gives_its_baselines_result(cases):
    compared = [case for case in cases if len(case.rivals) > 1]
    assert len(compared) == len(cases) - len(growth._LAYOUTS)  # Those are also run at 400 boxes.
    for case in compared:
        assert list(case.rivals) in (['stock', 'ours'], ['torch', 'ours'])
        baseline, ours = (case.read(calls[0]()) for calls in case.rivals.values())
        assert 0 < len(ours) < case.facts.get('boxes', 100), case.name
        # mmcv moves each class's boxes aside, which rounds them and can swap two close scores.
        assert agreement(ours, baseline) > 99, case.name


def test_the_cases_without_a_baseline_are_right_too(monkeypatch):
    monkeypatch.setattr(growth, '_MOST_FOR_STOCK', 400)
    alone = list(islice(growth.growth_cases([4000], torch.device('cpu')), 6))[1::2]
    for case, layout in zip(alone, growth._LAYOUTS.values(), strict=True):
        (calls,) = case.rivals.values()
        assert torch.equal(calls[0]()[1], nms(layout(4000), growth._scores(4000), 0.5)[1])


def test_only_stocks_hard_nms_on_many_boxes_is_left_out(cases):
    alone = [case.name for case in cases if list(case.rivals) == ['ours']]
    assert alone == [f'nms, {series}, 4,000 boxes' for series in growth._LAYOUTS]
