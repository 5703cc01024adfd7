"""The DETR family, accelerated."""

import pytest
import torch

from mmdet_asap import accelerate, explain
from mmdet_asap.hosts.mmdet import query_heads
from tests.hosts.small_models import Calls
from tests.models.transformers import predict, small

FAMILY = ['detr', 'conditional', 'deformable', 'two_stage', 'dino', 'ddq']
MIXED = (96, 128), (120, 75)


def assert_same(found, stock, sizes):
    stock.bbox_head.test_cfg.max_per_img = 20  # as rounding decides a near tie at the limit
    for own, other in zip(found, predict(stock, *sizes), strict=True):
        torch.testing.assert_close(own.scores, other.scores[:10], atol=1e-4, rtol=0)
        twins = (own.labels[:, None] == other.labels) & (
            torch.cdist(own.bboxes, other.bboxes, p=torch.inf) < 0.05
        )
        assert own.labels.dtype == torch.int64 and twins.any(1).all()


@pytest.mark.parametrize('network', [None, 'fp32'])
@pytest.mark.parametrize('name', FAMILY)
def test_detections_are_stocks(name, network, monkeypatch):
    stock, ours, ran = small(name), accelerate(small(name), network=network), []
    stage = query_heads.query_detections
    monkeypatch.setattr(query_heads, 'query_detections', lambda *a: ran.append(1) or stage(*a))
    for sizes in (MIXED, MIXED[:1]):
        with Calls() as calls:
            found = predict(ours, *sizes)
        assert_same(found, stock, sizes)
        assert not calls.inputs('grid_sampler')
    assert len(ran) == 3


@pytest.mark.parametrize('name', ['detr', 'deformable'])
def test_a_picture_of_one_pixel_and_no_detection(name):
    stock, ours = small(name), accelerate(small(name), network='fp32')
    assert_same(predict(ours, (1, 1), (40, 50)), stock, [(1, 1), (40, 50)])
    ours.bbox_head.test_cfg.max_per_img = 0
    assert predict(ours, (40, 50))[0].bboxes.shape == (0, 4)


def test_a_head_with_its_own_last_step_is_left():
    model = small('detr')
    model.bbox_head._predict_by_feat_single = lambda *_: None
    (row,) = (row for row in explain(model) if row.stage == 'detections')
    assert not row.ours and '_predict_by_feat_single' in row.reason
