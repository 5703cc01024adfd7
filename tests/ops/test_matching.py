"""Overlap over the smaller box, and merging."""

import numpy as np
import pytest
import torch

from mmdet_asap import ops
from mmdet_asap.errors import InputError
from tests.ops import inputs, references

MODES = [('smaller', False), ('smaller', True), ('iou', True)]
WHOLE, CUT = [100.0, 0, 200, 50], [98.0, 1, 130, 52]


def test_a_cut_box_survives_iou_alone():
    boxes, scores = torch.tensor([WHOLE, CUT]), torch.tensor([0.5, 0.75])
    assert len(ops.nms(boxes, scores, 0.5)[0]) == 2
    assert ops.nms(boxes, scores, 0.5, overlap='smaller')[0].tolist() == [[*CUT, 0.75]]
    dets, kept = ops.nms(boxes.numpy(), scores.numpy(), 0.5, overlap='smaller', merge=True)
    assert dets.tolist() == [[98, 0, 200, 52, 0.75]] and kept.tolist() == [1]


@pytest.mark.parametrize(('overlap', 'merge'), MODES)
@pytest.mark.parametrize('kind', inputs.BOX_KINDS)
def test_against_the_plain_rule(device, overlap, merge, kind):
    for seed, size in enumerate([0, 1, 16, 17, 257, 700]):
        rng = np.random.default_rng(seed)
        boxes = inputs.boxes(rng, size, kind)
        scores = inputs.scores(rng, size, inputs.pick(rng, *inputs.SCORE_KINDS))
        labels = torch.from_numpy(rng.integers(inputs.pick(rng, 1, 3), size=size))
        given, limit = inputs.pick(rng, 0, 0.25, 0.5, 1, [0.7, 0.1, 0.5]), inputs.pick(rng, -1, 9)
        cfg = dict(iou_threshold=given, overlap=overlap, merge=merge, max_num=limit)
        dets, kept = ops.batched_nms(*(x.to(device) for x in (boxes, scores, labels)), cfg)
        arrays = boxes.numpy(), scores.numpy(), labels.numpy(), np.broadcast_to(given, 3)
        rows, grown = references.matched(*arrays, overlap, merge)
        stop = limit if limit > 0 else None
        assert kept.tolist() == rows[:stop] and dets[:, :4].tolist() == grown[:stop]
        assert torch.equal(dets[:, 4].cpu(), scores[kept.cpu()])


@pytest.mark.parametrize(('overlap', 'merge'), MODES)
def test_multiclass_nms_matches_within_each_class(overlap, merge):
    rng = np.random.default_rng(0)
    boxes, scores = inputs.boxes(rng, 200), inputs.scores(rng, (200, 4))
    cfg = dict(type='nms', iou_threshold=0.5, overlap=overlap, merge=merge)
    dets, labels = ops.multiclass_nms(boxes, scores, 0.4, cfg)
    for label in range(3):
        own, _ = ops.nms(boxes, scores[:, label], 0.5, 0, 0.4, overlap=overlap, merge=merge)
        assert torch.equal(dets[labels == label], own) and len(own)


def test_a_million_boxes_need_no_table_of_pairs():
    corners = torch.cartesian_prod(torch.arange(1000.0), torch.arange(500.0)) * 20
    boxes = torch.cat([torch.cat([corners + i, corners + 10 + i], 1) for i in (0, 1)])
    dets, _ = ops.nms(boxes, torch.linspace(1, 0.1, len(boxes)), 0.5, merge=True)
    assert torch.equal(dets[:, :4], torch.cat([corners, corners + 11], 1))


@pytest.mark.parametrize(
    ('cfg', 'cause'),
    [
        (dict(overlap='IOS'), "use 'iou' or 'smaller'"),
        (dict(merge='union'), 'True or False'),
        (dict(type='soft_nms', merge=True), 'merge'),
    ],
)
def test_a_bad_option_is_refused(cfg, cause):
    boxes, scores = torch.tensor([WHOLE, CUT]), torch.ones(2)
    with pytest.raises(InputError, match=cause):
        ops.batched_nms(boxes, scores, scores.long(), dict(cfg, iou_threshold=0.5))
