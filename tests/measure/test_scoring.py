"""Against MMDetection's own metrics, on made-up objects with crowds and misses."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmdet.evaluation import CocoMetric, VOCMetric
from pycocotools.mask import frPyObjects, merge

from mmdet_asap.measure.images import ground_truth
from mmdet_asap.measure.scoring import Detections, recall

META = dict(classes=('a', 'b', 'c'))


def truth_of(images, **metric):
    dataset = SimpleNamespace(
        metainfo=META, get_data_info=lambda i: dict(instances=images[i], height=300, width=300)
    )
    cfg = dict(test_evaluator=metric)
    return ground_truth(cfg, dataset, len(images))


def results(images):
    return dict(enumerate(map(Detections, images)))


def outline(box):
    """A triangle in the box, as COCO's polygons."""
    x1, y1, x2, y2 = map(float, box)
    return [[x1, y1, x2, y1, x1, y2]]


def masks_in(rows):
    return [merge(frPyObjects(outline(row[:4]), 300, 300)) for row in rows]


@pytest.fixture(scope='module')
def scenes():
    random = np.random.default_rng(0)
    objects, found, samples = [], [], []
    for image in range(6):
        corners = random.uniform(0, 200, (8, 2))
        boxes = np.hstack([corners, corners + random.uniform(20, 60, (8, 2))]).astype('f')
        labels, crowd = random.integers(0, 3, 8), random.random(8) < 0.2
        truth = zip(boxes.tolist(), labels.tolist(), crowd.tolist(), strict=True)
        objects.append(
            [dict(bbox=b, bbox_label=c, ignore_flag=int(i), mask=outline(b)) for b, c, i in truth]
        )
        picks = random.integers(0, 8, 12)
        near = boxes[picks] + random.normal(0, 3, (12, 4))
        rows = np.column_stack([near, random.random(12), labels[picks]]).astype('f')
        found.append(rows)
        rows, boxes, labels = map(torch.from_numpy, (rows, boxes, labels))
        samples.append(
            dict(
                img_id=image,
                ori_shape=(300, 300),
                instances=objects[-1],
                gt_instances=dict(bboxes=boxes[~crowd], labels=labels[~crowd]),
                ignored_instances=dict(bboxes=boxes[crowd], labels=labels[crowd]),
                pred_instances=dict(
                    bboxes=rows[:, :4], scores=rows[:, 4], labels=rows[:, 5].long()
                ),
            )
        )
    return objects, found, samples


def stock(metric, samples):
    metric.dataset_meta = META
    metric.process({}, samples)
    return metric.compute_metrics(metric.results)


def test_coco_ap_of_the_finished_images_is_stocks(scenes):
    objects, found, samples = scenes
    expected = stock(CocoMetric(), samples[:4])
    ours = truth_of(objects, type='CocoMetric').average_precision(results(found[:4]))
    assert 10 < ours['ap'] < 90
    assert round(ours['ap'] / 100, 3) == expected['bbox_mAP']
    assert round(ours['ap50'] / 100, 3) == expected['bbox_mAP_50']


@pytest.mark.parametrize('options', [{}, dict(eval_mode='area', iou_thrs=[0.5, 0.75])])
def test_voc_ap_is_stocks(scenes, options):
    objects, found, samples = scenes
    ours = truth_of(objects, type='VOCMetric', **options).average_precision(results(found))
    assert ours == dict(ap=pytest.approx(100 * stock(VOCMetric(**options), samples)['mAP']))


def test_no_detections_score_zero_and_no_labels_nothing(scenes):
    objects, found, _ = scenes
    assert truth_of(objects).average_precision(results([np.zeros((0, 6))]))['ap'] == 0
    unlabelled = truth_of([[]])
    assert unlabelled.average_precision(results(found[:1])) == {}
    assert recall([unlabelled.coverage(0, torch.ones(3, 4))]) == {}


@pytest.mark.parametrize(
    'column, value, cause', [(5, 3, 'predicts label 3'), (slice(4), 0, 'gives no boxes')]
)
def test_detections_that_cannot_be_scored_get_a_reason_and_no_ap(scenes, column, value, cause):
    objects, found, _ = scenes
    rows = found[0].copy()
    rows[:, column] = value
    objects = [[dict(own, mask=None) for own in image] for image in objects]
    assert truth_of(objects).average_precision(results([rows])) == {}
    assert cause in truth_of(objects).note(results([rows]))


def test_a_proposal_recalls_one_object_and_no_crowd():
    boxes = [[0, 0, 10, 10], [0, 0, 10, 9], [50, 50, 60, 60]]
    objects = [dict(bbox=box, bbox_label=0, ignore_flag=box[0] > 0) for box in boxes]
    coverage = truth_of([objects]).coverage(0, torch.tensor([[0, 0, 10, 7.0], [50, 50, 60, 60]]))
    assert coverage.tolist() == pytest.approx([0, 7 / 9])
    assert recall([coverage]) == dict(recall50=50, ar=pytest.approx(30))


def test_mask_ap_is_stocks_also_without_boxes(scenes):
    objects, found, samples = scenes
    samples, truth = copy.deepcopy(samples), truth_of(objects)
    for sample, rows in zip(samples, found, strict=True):
        sample['pred_instances']['masks'] = masks_in(rows)
    expected = stock(CocoMetric(metric='segm'), samples)['segm_mAP']
    boxless = {i: Detections(r * [0, 0, 0, 0, 1, 1], masks_in(r)) for i, r in enumerate(found)}
    ours = truth.average_precision(boxless)
    assert 'ap' not in ours and 0.05 < expected == round(ours['mask_ap'] / 100, 3)


def test_a_loss_of_masks_alone_counts(scenes):
    objects, found, _ = scenes
    good, bad = (
        {i: Detections(r, masks_in(r + shift)) for i, r in enumerate(found)} for shift in (0, 4)
    )
    truth = truth_of(objects)
    drop = truth.average_precision(good)['mask_ap'] - truth.average_precision(bad)['mask_ap']
    assert truth.loss(bad, good)[:2] == ('mask_ap', pytest.approx(drop)) and drop > 3
    assert truth.loss(good, good)[1:] == (0, 0)
    assert truth_of([[]] * 6).loss(bad, good).value > 50


def test_a_margin_is_the_spread_of_the_loss_over_resampled_test_sets(scenes, monkeypatch):
    monkeypatch.setattr('mmdet_asap.measure.scoring._RESAMPLES', 8)
    objects, found, _ = scenes
    found = [rows + [0, 0, 0, 0, 1e-3 * i, 0] for i, rows in enumerate(found)]
    fewer, losses = [rows[:9] for rows in found], []
    for counts in np.random.default_rng(0).multinomial(6, [1 / 6] * 6, 8):
        drawn = np.repeat(range(6), counts)
        truth = truth_of([objects[i] for i in drawn])
        before, after = (
            truth.average_precision(results([own[i] for i in drawn]))['ap']
            for own in (found, fewer)
        )
        losses.append(before - after)
    loss = truth_of(objects).loss(results(fewer), results(found))
    assert loss.margin == pytest.approx(1.96 * np.std(losses)) and loss.margin > 1


def test_without_labels_a_loss_is_the_share_of_confident_detections_without_a_partner():
    rows = np.array([[0, 0, 9, 9, 0.9, 0], [0, 0, 9, 9, 0.31, 1], [0, 0, 9, 9, 0.2, 2]])
    truth, reference = truth_of([[]] * 50), results([rows] * 50)
    assert truth.loss(results([rows[:2] - [0, 0, 0, 0, 0.02, 0]] * 50), reference) == (
        'matched',
        0,
        2,
    )
    assert truth.loss(results([rows[:1]] * 50), reference).value == pytest.approx(100 / 3)
    assert truth.loss(results([rows[2:]]), results([rows[2:]])).margin > 100


@pytest.mark.parametrize('odd', [[], [[]], [[1, 2, 3, 4]], [1, 2, 3], 'none', dict(counts=None)])
def test_an_object_without_a_usable_mask_counts_for_boxes_alone(odd):
    rows = np.array([[0, 0, 50, 50, 0.9, 0], [100, 0, 150, 50, 0.8, 0]])
    masks = outline(rows[0, :4]), odd
    objects = [dict(bbox=r[:4], bbox_label=0, mask=m) for r, m in zip(rows, masks, strict=True)]
    scores = truth_of([objects]).average_precision({0: Detections(rows[:1], masks_in(rows[:1]))})
    assert (round(scores['ap']), scores['mask_ap']) == (50, 100)
