"""Each stage against plain torch, in the conventions that MMDetection's heads do not have.

tests/models compares the others with those heads. Nothing here imports a framework.
"""

import math
from dataclasses import replace

import pytest
import torch

from mmdet_asap import stages
from mmdet_asap.errors import InputError

SIZES, STRIDES, CLASSES = [(60, 90), (64, 70)], [(8, 8), (16, 12)], 3
TEMPLATES = torch.tensor([[-10.0, -6, 10, 6], [-4, -12, 4, 12]])
RULE = stages.read_rule(dict(type='nms', iou_threshold=0.5))
ONLY_ABOVE = -math.inf, 0.5


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def maps(channels):
    return [torch.randn(2, 2 * channels, 64 // y, 96 // x) for x, y in STRIDES]


def rows(levels, image, width):
    return torch.cat([level[image].permute(1, 2, 0).reshape(-1, width) for level in levels])


def anchors(offset):
    """(N, 4) anchors, and the level of each."""
    listed = [
        (template + torch.tensor([(x + offset) * sx, (y + offset) * sy] * 2), level)
        for level, (sx, sy) in enumerate(STRIDES)
        for y in range(64 // sy)
        for x in range(96 // sx)
        for template in TEMPLATES
    ]
    return torch.stack([box for box, _ in listed]), torch.tensor([level for _, level in listed])


def decoded(priors, deltas, size, log_ratio_range):
    sides = priors[:, 2:] - priors[:, :2]
    centres = priors[:, :2] + sides * (0.5 + deltas[:, :2])
    halves = sides * deltas[:, 2:].clamp(*log_ratio_range).exp() / 2
    corners = torch.cat([centres - halves, centres + halves], 1)
    return corners.clamp(min=0).minimum(torch.tensor(size[::-1] * 2))


def greedy(boxes, scores, groups, limit, min_size):
    """The rows kept. Sides of exactly `min_size` stay."""
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    for row in scores.argsort(descending=True).tolist():
        if scores[row].isnan() or (boxes[row, 2:] - boxes[row, :2]).min() < min_size:
            continue
        low, high = boxes[kept, :2].maximum(boxes[row, :2]), boxes[kept, 2:].minimum(boxes[row, 2:])
        shared = (high - low).clamp(min=0).prod(1)
        overlaps = shared / (areas[kept] + areas[row] - shared) > 0.5
        if len(kept) < limit and not (overlaps & (groups[kept] == groups[row])).any():
            kept.append(row)
    return kept


def best_of_groups(scores, groups, most):
    chosen = torch.full_like(scores, torch.nan)
    for group in groups.unique():
        best = torch.where(groups == group, scores, -math.inf).topk(most).indices
        chosen[best] = scores[best]
    return chosen


def assert_rows(found, image, expected):
    *tensors, counts = found
    assert counts[image] == len(expected[0]) > 3
    for ours, theirs in zip(stages.per_image(counts, *tensors)[image], expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
    assert (tensors[2][image, counts[image] :] == -1).all()


def levels(offset):
    return tuple(stages.anchor_level(TEMPLATES, stride, offset) for stride in STRIDES)


@pytest.fixture(params=['compiled', 'stepwise'])
def coder(request):
    """Clamps growth from above only."""
    own = stages.DeltaCoder(log_ratio_range=ONLY_ABOVE)
    return own if request.param == 'compiled' else stages.HostCoder(lambda *a: own.decode(*a, None))


def test_proposals_with_offset_anchors(coder):
    logits, deltas = maps(1), [3 * level for level in maps(4)]
    settings = stages.ProposalSettings(levels(0.5), coder, 50, 40, 0.5, stages.at_least(0.01))
    found = stages.propose(logits, deltas, SIZES, settings)
    priors, level_ids = anchors(0.5)
    for image, size in enumerate(SIZES):
        boxes = decoded(priors, rows(deltas, image, 4), size, ONLY_ABOVE)
        ranks = best_of_groups(rows(logits, image, 1)[:, 0], level_ids, 50)
        kept = greedy(boxes, ranks, level_ids, 40, 0.01)
        assert_rows(found, image, (boxes[kept], ranks[kept].sigmoid(), torch.tensor(kept)))


def test_at_least_keeps_a_side_of_exactly_that_size():
    logits, deltas = torch.zeros(1, 2, 1, 1), torch.zeros(1, 8, 1, 1)
    settings = stages.ProposalSettings(levels(5)[:1])
    for min_size, count in [(8, 1), (stages.at_least(8), 2)]:
        found = stages.propose([logits], [deltas], SIZES[:1], replace(settings, min_size=min_size))
        assert found.counts.tolist() == [count]


@pytest.mark.parametrize('top_k_per', ['level', 'class', 'prior'])
def test_dense_detections_with_the_background_first(coder, top_k_per):
    logits, deltas = maps(CLASSES + 1), maps(4)
    settings = stages.DenseSettings(levels(0.5), CLASSES + 1, RULE, coder, 'softmax', 0.2, 15)
    settings = replace(settings, top_k_per=top_k_per, limit=30, background_first=True, min_size=1)
    found = stages.dense_detections(logits, deltas, SIZES, settings)
    priors, level_ids = (column.repeat_interleave(CLASSES, 0) for column in anchors(0.5))
    labels = torch.arange(len(priors)) % CLASSES
    for image, size in enumerate(SIZES):
        codes = rows(deltas, image, 4).repeat_interleave(CLASSES, 0)
        boxes = decoded(priors, codes, size, ONLY_ABOVE)
        scores = rows(logits, image, CLASSES + 1).softmax(1)[:, 1:].flatten()
        groups = dict(level=level_ids, prior=torch.arange(len(priors)) // CLASSES)
        most = 1 if top_k_per == 'prior' else 15
        scores = best_of_groups(scores, groups.get(top_k_per, labels), most)
        kept = greedy(boxes, torch.where(scores > 0.2, scores, torch.nan), labels, 30, 1)
        assert_rows(found, image, (boxes[kept], scores[kept], labels[kept]))


@pytest.mark.parametrize('boxes_a_roi', [1, CLASSES + 1])
def test_final_boxes_of_a_ragged_batch_with_the_background_first(coder, boxes_a_roi):
    rois = [anchors(0.5)[0][:count] for count in (80, 9)]
    logits = [torch.randn(len(own), CLASSES + 1) for own in rois]
    deltas = [torch.randn(len(own), 4 * boxes_a_roi) for own in rois]
    settings = stages.BoxSettings(RULE, coder, 0.1, 30, min_size=2, background_first=True)
    found = stages.final_boxes(rois, logits, deltas, SIZES, settings)
    for image, size in enumerate(SIZES):
        codes = deltas[image].unflatten(1, (-1, 4)).expand(-1, CLASSES + 1, 4)[:, 1:].flatten(0, 1)
        boxes = decoded(rois[image].repeat_interleave(CLASSES, 0), codes, size, ONLY_ABOVE)
        scores = logits[image].softmax(1)[:, 1:].flatten()
        labels = torch.arange(len(scores)) % CLASSES
        kept = greedy(boxes, torch.where(scores > 0.1, scores, torch.nan), labels, 30, 2)
        assert_rows(found, image, (boxes[kept], scores[kept], labels[kept]))


def test_deltas_that_do_not_fit_are_named():
    inputs = [torch.zeros(2, 4)], [torch.zeros(2, 4)], [torch.zeros(2, 8)], SIZES[:1]
    with pytest.raises(InputError, match=r'Deltas of shape \[2, 8\]'):
        stages.final_boxes(*inputs, stages.BoxSettings(RULE))


@pytest.mark.parametrize('coder', [stages.DistanceCoder(), stages.HostCoder(lambda p, c, _: c)])
def test_both_routes_take_numpy_maps_and_every_form_of_no_limit(coder):
    nms = stages.read_rule({'iou_threshold': 1})
    settings = stages.DenseSettings((stages.point_level(8),), 2, nms, coder)
    maps = torch.rand(1, 2, 3, 3), torch.rand(1, 4, 3, 3)
    for none in (None, -1, torch.inf):
        unlimited = replace(settings, candidates=none, limit=none)
        found = stages.dense_detections(maps[0].numpy(), [maps[1].numpy()], [None], unlimited)
        assert found.counts.tolist() == [18]


def test_a_box_head_takes_numpy_arrays():
    rois, logits = torch.tensor([[[0.0, 0, 9, 9], [20, 20, 30, 30]]]), torch.ones(1, 2, 3)
    settings = stages.BoxSettings(stages.read_rule({'iou_threshold': 0.5}))
    found = stages.final_boxes(rois.numpy(), logits.numpy(), None, [(40, 40)], settings)
    assert found.counts.tolist() == [4]
