"""The ops against the same steps in torch. tests/stages and tests/models compare with others."""

import io
import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import pad

from mmdet_asap import stages
from mmdet_asap.errors import InputError
from mmdet_asap.ops import detections
from tests.ops.head_cases import SCALES, SIZES, Draws, box_case, by_class, dense_case

RULE = stages.read_rule(dict(iou_threshold=0.5))
POINTS = stages.DenseSettings((stages.point_level(8),), 3, RULE, stages.DistanceCoder())


@pytest.fixture(autouse=True)
def only_the_op_runs(monkeypatch):
    """Except in `in_torch`, which this returns."""
    steps = {module: module._in_torch for module in (stages.dense, stages.boxes)}
    for module in steps:
        monkeypatch.setattr(module, '_in_torch', None)

    def in_torch(stage, *arguments):
        with monkeypatch.context() as patch:
            for module, stepwise in steps.items():
                patch.setattr(module, '_in_torch', stepwise)
                patch.setattr(module, 'lacks_kernel', lambda *_: True)
            return stage(*arguments)

    return in_torch


@pytest.fixture
def check(only_the_op_runs):
    def compare(stage, *arguments):
        found, expected = stage(*arguments), only_the_op_runs(stage, *arguments)
        assert torch.equal(found.counts, expected.counts)
        rows = expected.scores.shape[1]
        for ours, theirs, padding in zip(found[:3], expected, (0, 0, -1), strict=False):
            torch.testing.assert_close(ours[:, :rows], theirs, rtol=1e-5, atol=1e-4)
            assert (ours[:, rows:] == padding).all()
        return found

    return compare


def assert_identical(found, expected):
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize('seed', range(105))
def test_dense_settings(device, seed, check):
    assert check(stages.dense_detections, *dense_case(seed, device)).counts.any()


@pytest.mark.parametrize('seed', range(15))
def test_an_indexed_label_tells_the_prior_too(device, seed, check):
    *maps, settings, scales, factors = dense_case(seed, device)
    plain = stages.dense_detections(*maps, settings, scales, factors)
    found = check(stages.dense_detections, *maps, replace(settings, indexed=True), scales, factors)
    classes = settings.channels - (settings.activation == 'softmax')
    assert torch.where(found.labels < 0, -1, found.labels % classes).equal(plain.labels)
    assert found.boxes.equal(plain.boxes) and found.labels.max() >= classes


@pytest.mark.parametrize('seed', range(30))
def test_thresholds_by_class_act_before_the_quotas(device, seed, check):
    *maps, settings, scales, factors = dense_case(seed, device)
    settings = by_class(settings, settings.channels - (settings.activation == 'softmax'))
    assert check(stages.dense_detections, *maps, settings, scales, factors).counts.any()


@pytest.mark.parametrize('seed', range(36))
def test_box_settings(device, seed, check):
    assert check(stages.final_boxes, *box_case(seed, device)).counts.any()


@pytest.mark.parametrize('seed', [0, 1, 2, 3, 4, 9])
@pytest.mark.parametrize('dtype', [torch.float32, torch.float16, torch.bfloat16])
def test_layout_and_dtype_change_no_bit(device, seed, dtype):
    logits, codes, sizes, settings, scales, factors = dense_case(seed, device)

    def run(change):
        maps = [kind and [change(x.to(dtype)) for x in kind] for kind in (logits, codes, factors)]
        return stages.dense_detections(*maps[:2], sizes, settings, scales, maps[2])

    expected = run(torch.Tensor.float)
    assert_identical(run(lambda x: x.contiguous(memory_format=torch.channels_last)), expected)
    assert_identical(run(lambda x: x.mT.contiguous().mT), expected)


@pytest.mark.parametrize('spread', [1, 30, 200])
def test_best_classes_by_planes_are_those_by_priors(device, spread):
    """Wide logits have equal sigmoids, of which the first class wins."""
    draws = Draws(spread, device)
    logits, factors = spread * draws.normal(1, 19, 7, 11), 3 * draws.normal(1, 1, 7, 11)
    logits[0, 3, 2], logits[0, 4:6, 5], logits[0, :, 6] = math.nan, math.inf, -math.inf
    settings = replace(POINTS, channels=19, top_k_per='prior', score_threshold=0.1, limit=None)

    def run(maps):
        codes = [torch.ones(1, 4, 7, 11, device=device)]
        return stages.dense_detections([maps], codes, [None], settings, None, [factors])

    expected = run(logits.contiguous(memory_format=torch.channels_last))
    assert_identical(run(logits), expected)
    assert 30 < expected.counts < 55


@pytest.mark.parametrize('seed', range(6))
@pytest.mark.parametrize('value', [math.nan, math.inf, -math.inf])
def test_a_score_that_is_not_finite(device, seed, value, check):
    arguments = dense_case(seed, device)
    arguments[0][0][0, seed % 2, 2, 3] = value
    assert check(stages.dense_detections, *arguments).counts.any()


@pytest.mark.parametrize('activation', ['sigmoid', 'softmax'])
@pytest.mark.parametrize('factors', [False, True])
def test_a_crowd_makes_nms_reach_past_the_first_candidates(device, activation, factors, check):
    logits, distances = torch.zeros(1, 3, 1, 9000), torch.ones(1, 4, 1, 9000)
    logits[0, 0, 0] = torch.linspace(3, 0.5, 9000)
    distances[0, :3:2, 0, :8995] = 1e6  # all but the last five cover the image
    settings = replace(POINTS, activation=activation, candidates=None, limit=4)
    maps = [logits.to(device)], [distances.to(device)]
    weights = [torch.ones_like(maps[0][0][:, :1])] if factors else None
    settings = replace(settings, score_threshold=0.4 if activation == 'softmax' else 0.5)
    found = check(stages.dense_detections, *maps, [(8, 72000)], settings, None, weights)
    assert found.boxes[0, :, 0].tolist() == [0, 71963, 71971, 71979]


def test_a_factor_lifts_a_late_candidate_over_the_first_ones(device):
    logits, factors = (
        torch.linspace(3, 2, 9000).view(1, 1, 1, -1),
        torch.full((1, 1, 1, 9000), -2.0),
    )
    factors[..., -1] = 5
    settings = replace(POINTS, channels=1, candidates=None, limit=1)
    maps = [[x.to(device)] for x in (logits, torch.ones(1, 4, 1, 9000), factors)]
    found = stages.dense_detections(*maps[:2], [None], settings, None, maps[2])
    assert found.boxes[0, 0, 0] == 8999 * 8 + 3


@pytest.mark.parametrize(('per', 'count'), [('level', 0), ('prior', 4)])
def test_a_score_equal_to_the_threshold_passes_only_as_a_best_class(device, per, count):
    maps = [torch.zeros(1, 3, 2, 2, device=device)], [torch.ones(1, 4, 2, 2, device=device)]
    settings = replace(POINTS, score_threshold=0.5, top_k_per=per)
    assert stages.dense_detections(*maps, SIZES[:1], settings).counts.tolist() == [count]


def test_no_logit_passes_a_threshold_of_one(device):
    maps = [torch.full((1, 3, 2, 2), math.inf, device=device)], [torch.ones(1, 4, 2, 2).to(device)]
    assert not stages.dense_detections(*maps, SIZES[:1], replace(POINTS, score_threshold=1)).counts


@pytest.mark.parametrize('changes', [dict(limit=0), dict(candidates=0)], ids=str)
@pytest.mark.parametrize('per', ['level', 'class'])
def test_zero_keeps_nothing(device, changes, per):
    logits, codes, sizes, settings, *_ = dense_case(0, device)
    found = stages.dense_detections(
        logits, codes, sizes, replace(settings, top_k_per=per, **changes)
    )
    assert not found.counts.any() and (found.labels == -1).all()


@pytest.mark.parametrize('activation', ['sigmoid', 'softmax'])
@pytest.mark.parametrize(('batch', 'width'), [(0, 2), (1, 0), (210, 1)])
def test_no_images_no_cells_and_many_images(device, activation, batch, width):
    settings = replace(POINTS, levels=POINTS.levels * 2, activation=activation, limit=1)
    maps = ([torch.ones(batch, n, 1, w, device=device) for w in (width, 0)] for n in (3, 4))
    found = stages.dense_detections(*maps, [(9, 4 + i / batch) for i in range(batch)], settings)
    assert found.counts.tolist() == [min(width, 1)] * batch
    if batch > 1:
        torch.testing.assert_close(found.boxes[:, 0, 2].cpu(), 4 + torch.arange(batch) / batch)


def test_without_a_limit_the_padding_follows_the_detections(monkeypatch, check):
    monkeypatch.setattr(detections, '_FIRST_ROOM', 4)
    maps = [Draws(0, 'cpu').normal(1, 3, 30, 30)], [torch.ones(1, 4, 30, 30)]
    settings = replace(POINTS, candidates=None, limit=None, score_threshold=0.85)
    found = check(stages.dense_detections, *maps, [None], settings)
    assert 32 < found.counts[0] < found.scores.shape[1] == 256


@pytest.mark.parametrize('seed', range(7))
def test_sizes_and_scales_as_tensors(device, seed):
    logits, codes, sizes, settings, _, factors = dense_case(seed, device)
    scales = [(0.5, 2), (4, 1), (1, 1)][: len(sizes)]
    expected = stages.dense_detections(logits, codes, sizes, settings, scales, factors)
    for given in (sizes, torch.tensor(sizes)):
        found = stages.dense_detections(
            logits, codes, given, settings, torch.tensor(scales), factors
        )
        assert_identical(found, expected)


@pytest.mark.parametrize('seed', range(6))
def test_padded_rois_with_counts(device, seed, check):
    *inputs, sizes, settings, scales = box_case(seed, device)
    inputs[0] = [torch.nn.functional.pad(rois, (1, 0), value=7) for rois in inputs[0]]
    whole = [
        None if kind[0] is None else torch.nn.utils.rnn.pad_sequence(kind, True, 1.0)
        for kind in inputs
    ]
    counts = torch.tensor([len(rois) for rois in inputs[0]], device=device)
    found = check(stages.final_boxes, *whole, torch.tensor(sizes), settings, scales, counts)
    assert_identical(found, stages.final_boxes(*inputs, sizes, settings, scales))


def ones(*shapes):
    return [torch.ones(shape) for shape in shapes]


@pytest.mark.parametrize(
    ('changes', 'cause'),
    [
        (dict(class_maps=ones((1, 4, 2, 2))), 'class map of 4 channels'),
        (dict(class_maps=ones((3, 2, 2))), r'shape \[3, 2, 2\]'),
        (dict(class_maps=ones((1, 3, 2, 2)) * 2), '2 maps for priors on 1 levels'),
        (dict(box_maps=ones((1, 3, 2, 2))), 'box map of 3 channels'),
        (dict(box_maps=ones((1, 4, 2, 1))), r'sizes \[2, 2\] and \[2, 1\]'),
        (dict(box_maps=[]), 'no maps in box_maps'),
        (dict(factor_maps=ones((1, 2, 2, 2))), 'factor map of 2 channels'),
        (dict(factor_maps=ones((2, 1, 2, 2))), 'for 1 images'),
        (dict(image_sizes=SIZES), 'Got 3 sizes for 1 images'),
        (dict(image_sizes=torch.tensor(SIZES)), 'Got 3 sizes for 1 images'),
        (dict(image_sizes=torch.ones(2)), 'not one pair an image'),
        (dict(scales=SCALES), 'not one pair an image'),
        (dict(scales=[(0, 1)]), 'above 0'),
        (dict(settings=replace(POINTS, score_threshold=math.nan)), 'score_threshold is NaN'),
    ],
)
def test_maps_that_do_not_fit_are_named(changes, cause):
    usual = dict(class_maps=ones((1, 3, 2, 2)), box_maps=ones((1, 4, 2, 2)), settings=POINTS)
    with pytest.raises(InputError, match=cause):
        stages.dense_detections(**{**usual, 'image_sizes': SIZES[:1], **changes})


@pytest.mark.parametrize(
    ('shapes', 'cause'),
    [
        ([[(2, 3)], [(2, 3)], [(2, 4)]], r'RoIs have shape \[2, 3\]'),
        ([[(2, 4)], [(3, 3)], [(2, 4)]], r'Scores of shape \[3, 3\]'),
        ([[(2, 4)], [(2, 3)], [(3, 4)]], r'Deltas of shape \[3, 4\]'),
        ([[(2, 4)] * 2, [(2, 3), (2, 4)], [(2, 4)] * 2], 'pass 3 for each'),
        ([[(2, 4)] * 2, [(2, 3)] * 2, [(2, 4)]], 'for 2, 2 and 1 images'),
        ([[(2, 4)] * 2, [(2, 3)] * 2, [(2, 4)] * 2], 'Got 1 sizes for 2 images'),
    ],
)
def test_rois_that_do_not_fit_are_named(shapes, cause):
    with pytest.raises(InputError, match=cause):
        stages.final_boxes(*(ones(*kind) for kind in shapes), SIZES[:1], stages.BoxSettings(RULE))


def exported(function, example, shapes):
    """As it comes back from a file."""

    class Model(torch.nn.Module):
        def forward(self, inputs):
            return tuple(function(*inputs))

    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), (example,), dynamic_shapes=(shapes,)), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


needs_export = pytest.mark.skipif(torch.__version__ < '2.6', reason='needs Dim.DYNAMIC')


@needs_export
@pytest.mark.parametrize('seed', [1, 2, 5])
def test_the_dense_stage_exports_for_any_batch_and_size(seed):
    logits, codes, _, settings, *_ = dense_case(seed)
    depths = [logits[0].shape[1], codes[0].shape[1], len(settings.levels[0].templates)]
    settings, free = replace(settings, limit=40), torch.export.Dim.DYNAMIC

    def detect(features, sizes, scales):
        levels = [level.split(depths, 1) for level in (features, pad(features, (1, 2)))]
        logits, codes, factors = zip(*levels, strict=True)
        return stages.dense_detections(logits, codes, sizes, settings, scales, factors)

    def inputs(batch, *size):
        features = Draws(seed, 'cpu').normal(batch, sum(depths), *size).abs()
        return features, torch.tensor(SIZES[:batch]), torch.tensor(SCALES[:batch]).float()

    model = exported(detect, inputs(2, 8, 12), ({0: free, 2: free, 3: free}, {0: free}, {0: free}))
    for other in (inputs(3, 21, 17), inputs(1, 4, 5)):
        assert_identical(model(other), detect(*other))
        assert model(other)[3].all()


@needs_export
def test_the_box_stage_exports_for_any_batch_and_number_of_rois():
    free = torch.export.Dim.DYNAMIC

    def detect(rows, sizes, counts):
        parts = rows.split([4, 6, 20], 2)
        return stages.final_boxes(*parts, sizes, stages.BoxSettings(RULE), counts=counts)

    def inputs(batch, rois):
        rows = Draws(0, 'cpu').normal(batch, rois, 30)
        return rows, torch.tensor(SIZES[:batch]), rois - torch.arange(batch)

    model = exported(detect, inputs(2, 30), ({0: free, 1: free}, {0: free}, {0: free}))
    for other in (inputs(3, 70), inputs(1, 5)):
        assert_identical(model(other), detect(*other))
        assert model(other)[3].all()


@pytest.mark.parametrize(
    'change', [dict(activation='relu'), dict(top_k_per='levels'), dict(nms={'iou_threshold': 0.5})]
)
def test_a_wrong_setting_is_named_at_once(change):
    with pytest.raises(InputError, match=f'{next(iter(change))} is '):
        replace(POINTS, **change)
