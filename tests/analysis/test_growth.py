import pytest
import torch

from mmdet_asap.analysis.agreement import agreement
from mmdet_asap.analysis.nms import growth


@pytest.fixture
def cases(monkeypatch):
    monkeypatch.setattr(growth, '_LEVELS', [(6, 8), (3, 4)])
    monkeypatch.setattr(growth, '_MOST_FOR_STOCK', 400)
    return list(growth.growth_cases([10, 4000], torch.device('cpu')))


def test_each_case_has_work_to_do_and_gives_its_rivals_result(cases):
    for case in cases:
        results = [case.read(calls[0]()) for calls in case.rivals.values()]
        assert 0 < len(results[-1]) < case.facts.get('boxes', 100), case.name
        # mmcv moves each class's boxes aside, which rounds them and can swap two close scores.
        assert agreement(results[-1], results[0]) > 99, case.name


def test_only_stocks_hard_nms_on_many_boxes_is_left_out(cases):
    alone = [case.name for case in cases if list(case.rivals) == ['ours']]
    assert alone == [f'nms, {series}, 4,000 boxes' for series in growth._LAYOUTS]
