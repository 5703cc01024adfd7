"""The NMS ops against the plain references, on seeded input."""

import numpy as np
import pytest
import torch

from mmdet_asap.ops import batched_nms, multiclass_nms, nms, soft_nms
from tests.ops import inputs, references
from tests.ops.inputs import pick
from tests.ops.references import array


def random_cfg(rng, kind):
    cfg = {'type': kind, 'iou_threshold': pick(rng, 0, 0.1, 0.25, 0.5, 0.5, 0.7, 0.95, 1)}
    if kind == 'soft_nms':
        cfg['method'] = pick(rng, 'linear', 'gaussian', 'naive')
        cfg['sigma'], cfg['min_score'] = pick(rng, 0.1, 0.5), pick(rng, -10, 0, 1e-3, 0.2)
    return cfg


def assert_suppresses(dets, kept, boxes, scores, cfg, labels=None, limit=-1):
    boxes, scores = array(boxes), array(scores)
    rivals = (lambda i: True) if labels is None else (lambda i: labels == labels[i])
    if cfg['type'] == 'nms':
        threshold, offset = cfg['iou_threshold'], cfg.get('offset', 0)
        expected = references.greedy(boxes, scores, threshold, rivals, limit, offset)
        new_scores = scores[expected]
    else:
        settings = [cfg[key] for key in ('iou_threshold', 'method', 'sigma', 'min_score')]
        expected, new_scores = references.soft(boxes, scores, *settings, rivals, limit)
    assert dets.dtype == torch.float32 and kept.dtype == torch.int64
    assert kept.tolist() == expected
    np.testing.assert_array_equal(array(dets[:, :4]), boxes[expected])
    rounding = 1e-4 if cfg.get('method') == 'gaussian' else 0  # exp is not numpy's
    np.testing.assert_allclose(array(dets[:, 4]), new_scores, rtol=rounding, atol=rounding * 1e-30)


def random_boxes(rng, size, kind, cfg):
    boxes = inputs.boxes(rng, size, kind)
    # Products of Gaussians can tie, and then the last bit of exp would decide the order.
    exact = cfg.get('method') != 'gaussian'
    return boxes, inputs.SCORE_KINDS if exact else ['uniform', 'logits']


@pytest.mark.parametrize('size', inputs.SIZES)
def test_nms_at_every_edge_size(device, size):
    rng = np.random.default_rng(size)
    for kind in inputs.BOX_KINDS:
        cfg, limit = {**random_cfg(rng, 'nms'), 'offset': pick(rng, 0, 0, 1)}, pick(rng, -1, -1, 9)
        boxes = inputs.boxes(rng, size, kind)
        scores = inputs.scores(rng, size, pick(rng, *inputs.SCORE_KINDS))
        tensors = boxes.to(device), scores.to(device)
        result = nms(*tensors, cfg['iou_threshold'], cfg['offset'], max_num=limit)
        assert_suppresses(*result, boxes, scores, cfg, limit=limit)


@pytest.mark.parametrize('threshold', [0, 0.5, 0.8])
@pytest.mark.parametrize('kind', inputs.BOX_KINDS)
def test_nms_on_thousands_of_boxes(device, kind, threshold):
    rng = np.random.default_rng(1)
    boxes, scores = inputs.boxes(rng, 2500, kind), inputs.scores(rng, 2500, 'logits')
    result = nms(boxes.to(device), scores.to(device), threshold)
    assert_suppresses(*result, boxes, scores, {'type': 'nms', 'iou_threshold': threshold})


@pytest.mark.parametrize('seed', range(64))
def test_soft_nms(device, seed):
    rng = np.random.default_rng(seed)
    cfg, size = random_cfg(rng, 'soft_nms'), pick(rng, *inputs.SIZES, 700, 700)
    boxes, kinds = random_boxes(rng, size, inputs.BOX_KINDS[seed % 8], cfg)
    scores, limit = inputs.scores(rng, size, pick(rng, *kinds)), pick(rng, -1, -1, 40)
    options = {key: value for key, value in cfg.items() if key != 'type'}
    result = soft_nms(boxes.to(device), scores.to(device), **options, max_num=limit)
    assert_suppresses(*result, boxes, scores, cfg, limit=limit)


@pytest.mark.parametrize('kind', ['nms', 'soft_nms'])
@pytest.mark.parametrize('seed', range(32))
def test_batched_nms(device, seed, kind):
    rng = np.random.default_rng(seed)
    cfg, size = random_cfg(rng, kind), pick(rng, *inputs.SIZES, 700, 700, 700)
    boxes, kinds = random_boxes(rng, size, inputs.BOX_KINDS[seed % 8], cfg)
    scores, limit = inputs.scores(rng, size, pick(rng, *kinds)), pick(rng, -1, 100)
    labels = rng.integers(pick(rng, 1, 3, 80), size=size) * pick(rng, 1, -1, 2**40)
    tensors = [tensor.to(device) for tensor in (boxes, scores, torch.tensor(labels))]
    result = batched_nms(*tensors, {**cfg, 'max_num': limit})
    assert_suppresses(*result, boxes, scores, cfg, labels, limit)


@pytest.mark.parametrize('kind', ['nms', 'soft_nms'])
@pytest.mark.parametrize('seed', range(32))
def test_multiclass_nms(device, seed, kind):
    rng = np.random.default_rng(seed)
    cfg = {**random_cfg(rng, kind), 'class_agnostic': pick(rng, False, False, True)}
    rows, classes = pick(rng, (0, 3), (1, 1), (150, 1), (65, 7), (40, 80), (9, 1203))
    boxes, kinds = random_boxes(rng, rows, inputs.BOX_KINDS[seed % 8], cfg)
    each = boxes.repeat_interleave(classes, 0)
    if pick(rng, False, True):
        each = each + torch.tensor(rng.normal(0, 0.5, each.shape), dtype=torch.float32)
        boxes = each.reshape(rows, 4 * classes)
    scores = inputs.scores(rng, (rows, classes + 1), pick(rng, *kinds))
    factors = pick(rng, None, inputs.scores(rng, rows))
    floor, limit = pick(rng, 0, 0.05, 0.6), pick(rng, 1, 100, -1 if classes < 80 else 300)

    tensors = [None if t is None else t.to(device) for t in (boxes, scores, factors)]
    dets, labels, kept = multiclass_nms(*tensors[:2], floor, cfg, limit, tensors[2], True)

    ranks = torch.where(scores > floor, scores, torch.nan)[:, :-1]
    ranks = ranks if factors is None else ranks * factors[:, None]
    groups = None if cfg['class_agnostic'] else np.tile(np.arange(classes), rows)
    assert_suppresses(dets, kept, each, ranks.reshape(-1), cfg, groups, limit)
    assert torch.equal(labels, kept % classes)


@pytest.mark.parametrize(
    ('method', 'threshold'), [('linear', 0.1), ('linear', 0.5), ('gaussian', 0.5)]
)
@pytest.mark.parametrize('classes', [1, 20])
def test_soft_nms_on_thousands_of_boxes_over_a_wide_field(device, method, threshold, classes):
    rng = np.random.default_rng(2)
    boxes, scores = inputs.boxes(rng, 2000, 'scattered'), inputs.scores(rng, 2000)
    boxes += torch.tensor(rng.integers(3, size=(2000, 2)) * 900.0).repeat(1, 2)
    boxes[::100, 2:] += 2000
    boxes, scores = torch.cat([boxes, boxes + 1]), torch.cat([scores, scores * 0.99])
    labels = np.tile(rng.integers(classes, size=2000), 2)
    cfg = {'type': 'soft_nms', 'iou_threshold': threshold, 'method': method}
    cfg |= {'sigma': 0.5, 'min_score': 0.1}
    tensors = [tensor.to(device) for tensor in (boxes, scores, torch.tensor(labels))]
    assert_suppresses(*batched_nms(*tensors, cfg), boxes, scores, cfg, labels)


@pytest.mark.parametrize('method', ['naive', 'linear', 'gaussian'])
@pytest.mark.parametrize('min_score', [0, 1e-3])
def test_soft_nms_looks_past_a_pile_of_the_best_until_it_reaches_its_limit(
    device, method, min_score
):
    rng = np.random.default_rng(3)
    boxes = torch.cat([inputs.boxes(rng, 700, 'one place'), inputs.boxes(rng, 2300, 'crowds')])
    scores = inputs.scores(rng, 3000).sort(descending=True).values
    options = {'iou_threshold': 0.3, 'method': method, 'sigma': 0.5, 'min_score': min_score}
    dets, kept = soft_nms(boxes.to(device), scores.to(device), **options, max_num=40)
    assert (kept >= 700).sum() > 35
    assert_suppresses(dets, kept, boxes, scores, {'type': 'soft_nms', **options}, limit=40)
