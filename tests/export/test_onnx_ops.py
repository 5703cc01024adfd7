"""Our ops in standard operators, against the compiled ops. One graph holds all the cases."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

from mmdet_asap import ops, stages
from mmdet_asap.predict.metadata import KEY, Metadata
from mmdet_asap.predict.resizing import ResizeRule
from mmdet_asap.predict.runtimes import open_session
from tests.export.models import RUNTIMES
from tests.ops.head_cases import SIZES, TEMPLATES, Draws, box_case, by_class, dense_case

onnx_ops = pytest.importorskip('mmdet_asap.export.onnx_ops')

GAUSSIAN = stages.read_rule(dict(type='soft_nms', method='gaussian', min_score=0.1))
NAIVE = stages.read_rule(dict(type='soft_nms', method='naive', iou_threshold=0.4))


def dense(seed, each_class=False, **changes):
    logits, codes, sizes, settings, scales, factors = dense_case(seed)
    settings = replace(settings, **changes)
    if each_class:
        settings = by_class(settings, settings.channels - (settings.activation == 'softmax'))

    def call(logits, codes, sizes, scales, factors):
        return stages.dense_detections(logits, codes, sizes, settings, scales, factors)

    return call, (logits, codes, torch.tensor(sizes), scales and torch.tensor(scales), factors)


def boxes(width, each_class=False, **changes):
    draws, settings = Draws(width or 1, 'cpu'), replace(box_case(0)[4], **changes)
    settings = by_class(settings, 4) if each_class else settings
    rois = (draws.normal(3, 40, 2, 2).abs() * 20).cumsum(2).flatten(2)

    def call(rois, logits, deltas, sizes, counts):
        return stages.final_boxes(rois, logits, deltas, sizes, settings, None, counts)

    outputs = 2 * draws.normal(3, 40, 5), width and draws.normal(3, 40, width)
    return call, (rois, *outputs, torch.tensor(SIZES), torch.tensor([40, 0, 17]))


def pooling(levels, **options):
    draws, settings = Draws(0, 'cpu'), stages.PoolingSettings((4, 8, 16), (3, 2), **options)
    corners = (draws.normal(30, 2, 2).abs() * 20).cumsum(1).flatten(1)
    rois = torch.cat([torch.arange(30)[:, None] % 2, corners], 1)
    rois[0] = 0  # as padding is
    rois[1, 3], rois[2, 4] = rois[1, 1], rois[2, 2]  # no width, and no height
    rois[3, 1:] = torch.tensor([0, 0, 1e-9, 20])
    maps = [draws.normal(2, 3, 32 >> level, 24 >> level) for level in range(levels)]
    return lambda maps, rois: [stages.pool(maps, rois, settings)], (maps, rois)


def attention(sides):
    """Reference points have 2 numbers, and boxes 4. Some samples fall outside their maps."""
    draws, shapes = Draws(sides, 'cpu'), torch.tensor([[5, 7], [1, 3], [2, 2]])
    value, offsets = draws.normal(2, 42, 2, 4), 2 * draws.normal(2, 6, 2, 3, 2, 2)
    inputs = (
        value,
        shapes,
        offsets,
        draws.normal(2, 6, 2, 3, 2),
        draws.normal(2, 6, 3, sides).sigmoid(),
    )
    return lambda *own: [ops.deformable_attention(*own)], inputs


def proposals(gamma):
    draws, method = Draws(0, 'cpu'), stages.ASAPNMS(gamma=gamma)
    levels = tuple(stages.anchor_level(TEMPLATES, stride, method=method) for stride in (4, 8))
    settings = stages.ProposalSettings(levels, candidates=200, limit=150, iou_threshold=0.3)

    def call(logits, deltas, sizes):
        found = stages.propose(logits, deltas, sizes, settings)
        return found.boxes, found.scores, found.counts

    maps = ([draws.normal(3, depth, side, side) / 2 for side in (16, 8)] for depth in (3, 12))
    return (call, (*maps, torch.tensor(SIZES))), settings.tables


def in_onnx(cases, path, tables=()):
    """A function that gives each case's results on a runtime."""

    class Cases(torch.nn.Module):
        def forward(self, inputs):
            return [tuple(call(*own)) for (call, _), own in zip(cases, inputs, strict=True)]

    inputs = [own for _, own in cases]
    model = onnx_ops.to_onnx(torch.export.export(Cases(), (inputs,)), tables).model_proto
    assert not model.functions and {node.domain for node in model.graph.node} == {''}
    model.metadata_props.add(key=KEY, value=Metadata([], ResizeRule((1, 1), 'stretch')).to_json())
    path.write_bytes(model.SerializeToString())
    tensors = [x.numpy() for x in torch.utils._pytree.tree_leaves(inputs) if x is not None]
    named = dict(zip((given.name for given in model.graph.input), tensors, strict=True))

    @functools.cache
    def results(runtime):
        own = open_session(str(path), runtime, 1)
        outputs = iter(own.run(*tensors) if runtime == 'openvino' else own.session.run(None, named))
        return [[next(outputs) for _ in call(*given)] for call, given in cases]

    return results


def assert_same(found, case):
    call, inputs = case
    expected = call(*inputs)
    assert expected[-1].any()
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=2e-4)


CASES = {
    **{f'dense {seed}': dense(seed) for seed in (0, 1, 2, 4, 5, 6, 10, 17)},
    'gaussian': dense(7, nms=GAUSSIAN, limit=None, candidates=20),
    'indexed': dense(0, indexed=True),
    'a box a class': boxes(16, nms=stages.read_rule(dict(iou_threshold=0.3)), limit=200),
    'shared boxes': boxes(4, nms=NAIVE, limit=20, class_agnostic=True),
    'by class, by level': dense(0, True, nms=stages.read_rule(dict(iou_threshold=0.3))),
    'by class, by prior': dense(1, True),
    'by class, soft': boxes(16, True, nms=NAIVE, limit=50),
    'no deltas': boxes(None, limit=20),
    'attention at points': attention(2),
    'attention in boxes': attention(4),
    'a pyramid': pooling(3, finest_scale=8),
    'fixed samples': pooling(1, sampling_ratio=2),
    'one level': pooling(1, aligned=False, sampling_ratio=2),
}


@pytest.fixture(scope='module')
def results(tmp_path_factory):
    return in_onnx(list(CASES.values()), tmp_path_factory.mktemp('ops') / 'ops.onnx')


@pytest.mark.parametrize('runtime', RUNTIMES[1:])
@pytest.mark.parametrize('name', CASES)
def test_an_op(name, runtime, results):
    assert_same(results(runtime)[list(CASES).index(name)], CASES[name])


@pytest.fixture(scope='module')
def by_gamma(tmp_path_factory):
    # Some of these anchors overlap by exactly 0.5.
    return [
        (case, in_onnx([case], tmp_path_factory.mktemp('ops') / 'rpn.onnx', tables))
        for case, tables in map(proposals, (0, 0.5))
    ]


@pytest.mark.parametrize('runtime', RUNTIMES[1:])
def test_proposals_with_and_without_gamma(by_gamma, runtime):
    found = [results(runtime)[0] for _, results in by_gamma]
    for own, (case, _) in zip(found, by_gamma, strict=True):
        assert_same(own, case)
    assert not np.allclose(found[0][0], found[1][0], atol=1)
