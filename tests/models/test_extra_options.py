"""Thresholds by class, and the options for tiles, in a head's test config."""

import mmcv.ops
import pytest
import torch
from mmengine.structures import InstanceData

from mmdet_asap import ops
from mmdet_asap.errors import InputError
from mmdet_asap.hosts.mmdet.table import accelerate_stages
from tests.models import test_bbox_head, test_dense_heads
from tests.models.stock_heads import (
    METAS,
    assert_same,
    dense_head,
    extent_of,
    nms_config,
    pyramid,
    twin,
)

IOUS, FLOORS = [0.5, 0.1, 0.8, 0.3, 0.6], [0.7, 0.3, 0.9, 0.5, 0.6]


def config(floor, iou, **nms):
    nms = dict(type='nms', iou_threshold=iou, **nms)
    return nms_config(score_thr=floor, nms=nms, nms_pre=10**5, max_per_img=10**5)


def check(run, stock, ours, floors=FLOORS):
    """Against a call of the stock head for each class."""
    calls = [run(stock, config(*pair)) for pair in zip(floors, IOUS, strict=True)]
    expected = []
    for image in zip(*calls, strict=True):
        found = InstanceData.cat([own[own.labels == label] for label, own in enumerate(image)])
        expected.append(found[found.scores.argsort(descending=True)])
    assert_same(run(ours, config(floors, IOUS)), expected, at_least=5)


@pytest.mark.parametrize('kind', test_dense_heads.HEADS)
def test_a_dense_head(kind):
    case = test_dense_heads.Case(kind)
    floors = [0.93, 0.9, 0.99, 0.92, 0.95] if kind == 'RetinaHead' else FLOORS
    check(lambda head, cfg: case.run(head, cfg=cfg), case.stock, case.ours, floors)


def test_the_box_head():
    case = test_bbox_head.Case()
    check(case.run, case.stock, case.ours, [0.3, 0.05, 0.9, 0.1, 0.2])


def test_a_head_that_runs_its_own_code():
    stock = dense_head('FoveaHead', strides=(8, 16, 32, 64, 128))
    maps = pyramid(5), pyramid(4)

    def run(head, cfg):
        return head.predict_by_feat(*maps, batch_img_metas=METAS, cfg=cfg)

    check(run, stock, twin(stock, 'nms'))


@pytest.mark.parametrize('merge', [False, True])
def test_the_options_for_tiles(merge):
    case, cfg = test_dense_heads.Case('ATSSHead'), config(0.7, 0.5, overlap='smaller', merge=merge)
    cfg.max_per_img = 20
    all_boxes = case.run(case.stock, cfg=config(0.7, 1.0))
    for ours, found in zip(case.run(case.ours, cfg=cfg), all_boxes, strict=True):
        dets, kept = ops.batched_nms(found.bboxes, found.scores, found.labels, cfg.nms, max_num=20)
        torch.testing.assert_close(ours.bboxes, dets[:, :4], rtol=0, atol=1e-3)
        assert torch.equal(ours.labels, found.labels[kept])


@pytest.mark.parametrize(
    ('cfg', 'cause'),
    [
        (config([0.1] * 4, 0.5), 'score_thr has 4 values for 5 classes'),
        (config(0.1, [0.5] * 6), 'iou_threshold has 6 values for 5 classes'),
        (config(0.1, IOUS, class_agnostic=True), 'iou_threshold has 5 values'),
    ],
)
def test_a_mistake_shows_at_once_and_at_a_call(cfg, cause):
    with pytest.raises(InputError, match=cause):
        accelerate_stages(dense_head(test_cfg=cfg))
    case = test_dense_heads.Case()
    with pytest.raises(InputError, match=cause):
        case.run(case.ours, cfg=cfg)


def test_mmdetections_head_that_stays_stock_is_refused():
    head = dense_head(test_cfg=config(FLOORS, 0.5))
    head._bbox_post_process = lambda *_: None
    with pytest.raises(InputError, match='RetinaHead.* no thresholds by class'):
        accelerate_stages(head)


def test_a_users_head_may_read_the_options_its_own_way():
    head = dense_head(test_cfg=config([0.1, 0.2], 0.5, merge='weighted'))
    members = dict(_bbox_post_process=lambda *_: None, __module__='mine')
    head.__class__ = type('MyHead', (type(head),), members)
    assert [extent_of(outcome) for outcome in accelerate_stages(head)] == ['stock']


def test_merge_is_refused_where_a_heads_own_code_would_drop_the_grown_boxes():
    cfg = config(0.5, 0.5, merge=True)
    with pytest.raises(InputError, match='accelerated whole'):
        accelerate_stages(dense_head('FoveaHead', test_cfg=cfg))
    head = twin(dense_head('FoveaHead', strides=(8, 16, 32, 64, 128)), 'nms')
    with pytest.raises(InputError, match='accelerated whole'):
        head.predict_by_feat(pyramid(5), pyramid(4), batch_img_metas=METAS, cfg=cfg)


def test_an_rpn_takes_none_of_them():
    cfg = config(0, 0.7, overlap='smaller')
    with pytest.raises(InputError, match='Proposals take one iou_threshold'):
        accelerate_stages(dense_head('RPNHead', num_classes=1, test_cfg=cfg))


def test_the_type_may_be_mmcvs_function():
    cfg = config(0.1, [0.5] * 4)
    cfg.nms.type = mmcv.ops.nms
    with pytest.raises(InputError, match='4 values for 5 classes'):
        accelerate_stages(dense_head(test_cfg=cfg))
