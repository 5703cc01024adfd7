"""An argument works where stock or common sense has a meaning for it. Otherwise it is named."""

import pickle
import re

import numpy as np
import pytest
import torch

from mmdet_asap import ops, stages
from mmdet_asap.errors import InputError
from mmdet_asap.ops import selection
from mmdet_asap.ops.runtime import build
from tests.ops import inputs

HARD = {'type': 'nms', 'iou_threshold': 0.5}
RNG = np.random.default_rng(0)
BOXES, SCORES, LABELS = inputs.boxes(RNG, 50), inputs.scores(RNG, 50), torch.arange(50) % 3
CLASS_BOXES, CLASS_SCORES = inputs.boxes(RNG, 250).view(50, 20), inputs.scores(RNG, (50, 6))
LOGITS, DELTAS = inputs.scores(RNG, (1, 3, 5, 6)), inputs.scores(RNG, (1, 12, 5, 6))


def table():
    return ops.neighbor_table(inputs.templates(8, [4]), 8, 0.3)


def call(name, changes):
    usual = {
        'nms': dict(boxes=BOXES, scores=SCORES, iou_threshold=0.5),
        'soft_nms': dict(boxes=BOXES, scores=SCORES),
        'batched_nms': dict(boxes=BOXES, scores=SCORES, idxs=LABELS, nms_cfg=HARD),
        'multiclass_nms': dict(
            multi_bboxes=CLASS_BOXES, multi_scores=CLASS_SCORES, score_thr=0.5, nms_cfg=HARD
        ),
        'select': dict(maps=[LOGITS], k=5),
        'rpn_proposals': dict(
            cls_scores=[LOGITS], bbox_preds=[DELTAS], tables=[table()], img_shapes=[(40, 48)]
        ),
        'asap_nms': dict(
            boxes=BOXES, scores=SCORES, anchor_ids=LABELS, tables=[table()], map_sizes=[(5, 6)]
        ),
    }
    return getattr(ops, name)(**{**usual[name], **changes})


@pytest.mark.parametrize(
    ('name', 'unusual', 'plain'),
    [
        ('nms', dict(max_num=None), {}),
        ('nms', dict(max_num=float('inf')), {}),
        ('nms', dict(max_num=10**30), {}),
        ('nms', dict(max_num=np.int32(3)), dict(max_num=3)),
        ('nms', dict(max_num=3.0), dict(max_num=3)),
        ('nms', dict(iou_threshold=torch.tensor(0.5)), {}),
        ('nms', dict(iou_threshold=np.float32(0.5)), {}),
        ('nms', dict(scores=SCORES[:, None]), {}),
        ('nms', dict(scores=SCORES.numpy().astype('>f8')), {}),
        ('nms', dict(boxes=BOXES.tolist(), scores=SCORES.tolist()), {}),
        ('soft_nms', dict(offset=1.0), dict(offset=1)),
        ('soft_nms', dict(iou_thr=0.6), dict(iou_threshold=0.6)),
        ('batched_nms', dict(idxs=LABELS.numpy()), {}),
        ('batched_nms', dict(idxs=LABELS.numpy().astype('uint16')[:, None]), {}),
        ('batched_nms', dict(idxs=LABELS.tolist(), max_num=None), {}),
        ('batched_nms', dict(nms_cfg={**HARD, 'max_num': None}), {}),
        ('multiclass_nms', dict(multi_bboxes=CLASS_BOXES.view(50, 5, 4)), {}),
        ('multiclass_nms', dict(multi_bboxes=BOXES[:, None]), dict(multi_bboxes=BOXES)),
        ('multiclass_nms', dict(multi_bboxes=CLASS_BOXES.numpy(), max_num=None), {}),
        ('multiclass_nms', dict(score_factors=SCORES.numpy()), dict(score_factors=SCORES)),
        ('select', dict(maps=LOGITS), {}),
        ('select', dict(maps=[LOGITS.numpy()]), {}),
        ('select', dict(k=None), dict(k=-1)),
        ('rpn_proposals', dict(cls_scores=LOGITS, bbox_preds=DELTAS, nms_pre=None), {}),
        ('rpn_proposals', dict(img_shapes=np.array([[40, 48, 3]]), stds=torch.ones(4)), {}),
        ('asap_nms', dict(map_sizes=np.array([[5, 6]]), max_num=None), {}),
    ],
)
def test_an_unusual_argument_gives_the_plain_ones_result(name, unusual, plain):
    for found, expected in zip(call(name, unusual), call(name, plain), strict=True):
        assert len(expected) and torch.equal(torch.as_tensor(found), expected)


HUGE = np.broadcast_to(np.zeros(4), (2**33, 4))


@pytest.mark.parametrize(
    ('name', 'changes', 'cause'),
    [
        ('nms', dict(iou_thr=0.9), 'both iou_threshold=0.5 and its older name iou_thr=0.9'),
        ('soft_nms', dict(iou_threshold=0.5, iou_thr=0.9), 'both iou_threshold'),
        ('batched_nms', dict(nms_cfg={**HARD, 'iou_thr': 0.9}), 'both iou_threshold'),
        ('nms', dict(iou_threshold='0.5'), "iou_threshold is '0.5'"),
        ('nms', dict(iou_threshold=torch.ones(3)), 'iou_threshold has 3 values'),
        ('nms', dict(max_num=2.5), 'max_num is 2.5'),
        ('nms', dict(offset=None), 'offset is None'),
        ('nms', dict(score_threshold=None), 'score_threshold is None'),
        ('nms', dict(boxes=None), 'boxes is None'),
        ('nms', dict(boxes=[[1, 2], [3]]), 'boxes is'),
        ('nms', dict(scores=['a'] * 50), 'scores is'),
        ('soft_nms', dict(method=['linear']), 'no method'),
        ('soft_nms', dict(min_score=None), 'min_score is None'),
        ('batched_nms', dict(idxs=np.array(['cat'] * 50)), 'idxs is'),
        ('batched_nms', dict(nms_cfg=0.5), 'nms_cfg is 0.5'),
        ('multiclass_nms', dict(score_thr=[0.1, 0.2]), 'score_thr has 2 values'),
        ('select', dict(maps=[None]), 'maps is None'),
        ('select', dict(threshold=None), 'threshold is None'),
        ('rpn_proposals', dict(tables=[None]), 'tables holds a NoneType'),
        ('rpn_proposals', dict(img_shapes=(40, 48)), 'img_shapes'),
        ('rpn_proposals', dict(scale_factors=[(0, 1)]), 'scale_factors'),
        ('rpn_proposals', dict(scale_factors=np.array([(0.0, 1)])), 'scale_factors'),
        ('rpn_proposals', dict(scale_factors=[(-1, 1)]), 'scale_factors'),
        ('rpn_proposals', dict(means=(0,) * 5), 'means is'),
        ('asap_nms', dict(map_sizes=(5, 6)), 'map_sizes is'),
        ('nms', dict(boxes=HUGE, scores=HUGE[:, 0]), 'past the limit'),
        ('asap_nms', dict(boxes=HUGE), 'past the limit'),
        ('multiclass_nms', dict(multi_bboxes=BOXES[:, None].expand(50, 2**30, 4)), 'past the'),
        ('select', dict(maps=torch.zeros(1).double().expand(1, 1, 2**17, 2**17)), 'past the limit'),
    ],
)
def test_a_bad_argument_is_named_in_one_line(name, changes, cause):
    with pytest.raises(InputError, match=cause) as caught:
        call(name, changes)
    assert '\n' not in str(caught.value)


@pytest.mark.parametrize('name', ['nms', 'multiclass_nms'])
def test_the_nms_settings_are_the_ops_last_arguments(name):
    fields = stages.read_rule(HARD)._fields
    assert build.argument_names(name)[-len(fields) :] == fields


def test_an_empty_list_is_no_boxes():
    assert [part.shape for part in ops.nms([], np.array([]), 0.5)] == [(0, 5), (0,)]


def test_pickles_name_the_public_packages():
    settings = stages.DenseSettings((stages.point_level(8),), 2, stages.read_rule(HARD))
    objects = [table(), call('select', {}), ops.nms, stages.ASAPNMS(), settings]
    names = set(re.findall(rb'mmdet_asap[\w.]*', pickle.dumps(objects, protocol=2)))
    assert names == {b'mmdet_asap.ops', b'mmdet_asap.stages'}


def test_a_result_pickles_without_its_padding():
    boxes = torch.tensor([[0.0, 0, 9, 9]]) + 20 * (torch.arange(4000) % 4)[:, None]
    result = ops.nms(boxes, torch.rand(4000), 0.5)
    assert len(result[1]) == 4 and len(pickle.dumps(result)) < 1200


@pytest.mark.parametrize('threshold', [0.2, 0.999, 2])
def test_select_with_no_limit_follows_the_survivors(threshold, monkeypatch):
    monkeypatch.setattr(selection, '_FIRST_ROOM', 64)
    maps = [torch.rand(2, 3, 40, 50), torch.rand(2, 3, 4, 5)]
    found, padded = ops.select(maps, -1, threshold), ops.select(maps, 6000, threshold)
    most = int(padded.counts.max())
    assert torch.equal(found.counts, padded.counts)
    assert torch.equal(found.indices, padded.indices[..., :most])
    assert found.values.untyped_storage().nbytes() == 4 * 4 * most


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
def test_multiclass_nms_with_no_limit_loses_no_candidate(dtype):
    corners = torch.arange(500.0)[:, None].expand(-1, 2) * 10
    boxes, scores = torch.cat([corners, corners + 5], 1), torch.rand(500, 81).to(dtype)
    dets, _ = ops.multiclass_nms(boxes, scores, 0.9005, HARD)
    assert len(dets) == (scores[:, :-1].float() > 0.9005).sum()


@pytest.mark.filterwarnings('ignore')
@pytest.mark.parametrize(
    'op',
    [
        lambda boxes, scores: ops.nms(boxes, scores, 0.5)[0],
        lambda boxes, scores: ops.soft_nms(boxes, scores, method='naive')[0],
        lambda boxes, scores: ops.multiclass_nms(boxes, scores[:, None].expand(-1, 2), 0, HARD)[0],
        lambda boxes, scores: ops.select((boxes[:, 0] + 1).view(1, 1, 1, -1), -1, 0).values[0, 0],
    ],
)
def test_a_trace_follows_the_number_of_survivors(op):
    piled, scores = torch.tensor([[0.0, 0, 9, 9]] * 3), torch.tensor([0.9, 0.8, 0.7])
    apart = piled + torch.tensor([[0.0], [20], [40]])
    traced = torch.jit.trace(op, (piled, scores))
    assert len(traced(apart, scores)) == 3 and torch.equal(traced(apart, scores), op(apart, scores))
