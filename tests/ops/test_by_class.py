"""A threshold for each class gives what separate calls give, merged by score."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mmdet_asap import ops, stages
from mmdet_asap.errors import InputError
from tests.ops import inputs
from tests.ops.head_cases import box_case, by_class, dense_case

KINDS = [
    dict(type='nms'),
    dict(type='soft_nms', min_score=0.1),
    dict(type='soft_nms', method='naive'),
]
IOUS, FLOORS = [0.5, 0.1, 1.0, 0.0, 0.7], [0.3, 0.0, 0.9, 0.5, 1.0]


def by_score(parts, limit):
    """Of (rows, indices), with the score in column 4."""
    rows, indices = map(torch.cat, zip(*parts, strict=True))
    order = indices.argsort()
    order = order[rows[order, 4].argsort(descending=True, stable=True)][: max(limit, 0) or None]
    return rows[order], indices[order]


@pytest.mark.parametrize('kind', KINDS, ids=str)
@pytest.mark.parametrize(('size', 'limit'), [(0, -1), (9, -1), (700, -1), (700, 20)])
def test_batched_nms(device, kind, size, limit):
    rng = np.random.default_rng(size)
    boxes, scores = inputs.boxes(rng, size).to(device), inputs.scores(rng, size).to(device)
    labels = torch.from_numpy(rng.integers(5, size=size)).to(device)

    def cfg(iou, floor):
        return dict(
            kind, iou_threshold=iou, **({} if len(kind) > 1 else {'score_threshold': floor})
        )

    parts = []
    for label, pair in enumerate(zip(IOUS, FLOORS, strict=True)):
        (own,) = (labels == label).nonzero().T
        dets, kept = ops.batched_nms(boxes[own], scores[own], labels[own], cfg(*pair))
        parts.append((dets, own[kept]))
    found = ops.batched_nms(boxes, scores, labels, cfg(IOUS, FLOORS), max_num=limit)
    assert all(map(torch.equal, found, by_score(parts, limit)))


@pytest.mark.parametrize('kind', KINDS, ids=str)
@pytest.mark.parametrize(('shared', 'limit'), [(True, -1), (False, 30)])
def test_multiclass_nms(device, kind, shared, limit):
    rng = np.random.default_rng(0)
    boxes = inputs.boxes(rng, 150 if shared else 750).view(150, -1).to(device)
    scores, factors = inputs.scores(rng, (150, 6)).to(device), inputs.scores(rng, 150).to(device)

    def run(floor, iou, limit=-1):
        cfg = dict(kind, iou_threshold=iou)
        return ops.multiclass_nms(boxes, scores, floor, cfg, limit, factors, return_inds=True)

    parts = []
    for label, pair in enumerate(zip(FLOORS, IOUS, strict=True)):
        dets, labels, indices = run(*pair)
        parts.append((dets[labels == label], indices[labels == label]))
    for form in (list, np.array, torch.tensor):
        dets, labels, indices = run(form(FLOORS), form(IOUS), limit)
        assert all(map(torch.equal, (dets, indices), by_score(parts, limit)))
        assert torch.equal(labels, indices % 5) and len(dets) > 20


def rows_of(found, image):
    count = found.counts[image]
    return torch.column_stack([part[image, :count] for part in found[:3]])


@pytest.mark.parametrize('in_torch', [False, True])
@pytest.mark.parametrize('seed', range(14))
def test_stages(device, seed, in_torch, monkeypatch):
    is_dense = seed < 10
    stage = stages.dense_detections if is_dense else stages.final_boxes
    arguments = list((dense_case if is_dense else box_case)(seed, device))
    place = 3 if is_dense else 4
    plain = replace(arguments[place], limit=None, class_agnostic=False)
    plain = replace(plain, nms=plain.nms._replace(max_num=-1))
    if is_dense:
        plain = replace(plain, candidates=None)
        classes = plain.channels - (plain.activation == 'softmax')
    else:
        classes = arguments[1][0].shape[1] - 1

    def run(settings):
        return stage(*arguments[:place], settings, *arguments[place + 1 :])

    each = by_class(plain, classes)
    calls = [
        run(replace(plain, score_threshold=floor, nms=plain.nms._replace(iou_threshold=iou)))
        for floor, iou in zip(each.score_threshold[:3], each.nms.class_ious, strict=False)
    ]
    for module in stages.dense, stages.boxes:
        monkeypatch.setattr(module, 'lacks_kernel', lambda *_: in_torch)
        monkeypatch.setattr(module, '_in_torch', module._in_torch if in_torch else None)
    found = run(each)
    assert found.counts.any()
    for image in range(len(found.counts)):
        ours = rows_of(found, image)
        assert torch.equal(ours[:, 4], ours[:, 4].sort(descending=True).values)
        for place_of_class, call in enumerate(calls):
            theirs = rows_of(call, image)
            pair = (rows[rows[:, 5] % 3 == place_of_class] for rows in (ours, theirs))
            torch.testing.assert_close(*pair, rtol=1e-5, atol=1e-4)


def test_a_wrong_length_names_both_numbers():
    boxes, scores, cfg = torch.rand(6, 4), torch.rand(6, 5), dict(type='nms', iou_threshold=0.5)
    with pytest.raises(InputError, match='score_thr has 3 values for 4 classes'):
        ops.multiclass_nms(boxes, scores, [0.1] * 3, cfg)
    with pytest.raises(InputError, match='iou_threshold has 5 values for 4 classes'):
        ops.multiclass_nms(boxes, scores, 0.1, dict(cfg, iou_threshold=[0.5] * 5))
    for key in ('iou_threshold', 'score_threshold'):
        with pytest.raises(InputError, match=f'{key} has 2 values, .* at least 6'):
            ops.batched_nms(boxes, scores[:, 0], torch.arange(6), {**cfg, key: [0.5, 0.5]})
    logits, codes, sizes, settings, *_ = dense_case(0)
    with pytest.raises(InputError, match=f'has 7 values for {settings.channels} classes'):
        stages.dense_detections(logits, codes, sizes, replace(settings, score_threshold=[0.1] * 7))


@pytest.mark.parametrize(
    ('ious', 'cause'),
    [([], '0 values'), ([0.5, 7], r'iou_threshold\[1\]'), ([0.5, '0.5'], r'iou_threshold\[1\]')],
)
def test_a_bad_value_is_named(ious, cause):
    with pytest.raises(InputError, match=cause):
        ops.multiclass_nms(torch.rand(6, 4), torch.rand(6, 3), 0.1, dict(iou_threshold=ious))


def test_boxes_that_all_compete_have_one_iou_threshold():
    boxes, scores = torch.rand(6, 4), torch.rand(6, 3)
    cfg = dict(iou_threshold=[0.5, 0.6], class_agnostic=True)
    for call in (
        lambda: ops.nms(boxes, scores[:, 0], [0.5, 0.6]),
        lambda: ops.nms(boxes, scores[:, 0], [0.5, 0.6], merge=True),
        lambda: ops.batched_nms(boxes, scores[:, 0], torch.arange(6) % 2, cfg),
        lambda: ops.multiclass_nms(boxes, scores, 0.1, cfg),
    ):
        with pytest.raises(InputError, match='iou_threshold has 2 values'):
            call()
