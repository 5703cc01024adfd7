"""Against MMDetection's own metrics, on made-up objects with crowds and misses."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmdet.evaluation import CocoMetric, VOCMetric

from mmdet_asap.measure.accuracy import recall
from mmdet_asap.measure.images import ground_truth

META = dict(classes=('a', 'b', 'c'))


def truth_of(images, **metric):
    dataset = SimpleNamespace(metainfo=META, get_data_info=lambda i: dict(instances=images[i]))
    cfg = dict(test_evaluator=metric)
    return ground_truth(cfg, dataset, len(images))


@pytest.fixture(scope='module')
def scenes():
    random = np.random.default_rng(0)
    objects, found, samples = [], [], []
    for image in range(6):
        corners = random.uniform(0, 200, (8, 2))
        boxes = np.hstack([corners, corners + random.uniform(20, 60, (8, 2))]).astype('f')
        labels, crowd = random.integers(0, 3, 8), random.random(8) < 0.2
        truth = zip(boxes.tolist(), labels.tolist(), crowd.tolist(), strict=True)
        objects.append([dict(bbox=b, bbox_label=c, ignore_flag=int(i)) for b, c, i in truth])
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
    ours = truth_of(objects, type='CocoMetric').average_precision(found[:4])
    assert 10 < ours['ap'] < 90
    assert round(ours['ap'] / 100, 3) == expected['bbox_mAP']
    assert round(ours['ap50'] / 100, 3) == expected['bbox_mAP_50']


@pytest.mark.parametrize('options', [{}, dict(eval_mode='area', iou_thrs=[0.5, 0.75])])
def test_voc_ap_is_stocks(scenes, options):
    objects, found, samples = scenes
    ours = truth_of(objects, type='VOCMetric', **options).average_precision(found)
    assert ours == dict(ap=pytest.approx(100 * stock(VOCMetric(**options), samples)['mAP']))


def test_no_detections_score_zero_and_no_labels_nothing(scenes):
    objects, found, _ = scenes
    assert truth_of(objects).average_precision([np.zeros((0, 6))])['ap'] == 0
    unlabelled = truth_of([[]])
    assert unlabelled.average_precision(found[:1]) == {}
    assert recall([unlabelled.coverage(0, torch.ones(3, 4))]) == {}


@pytest.mark.parametrize(
    'column, value, cause', [(5, 3, 'predicts label 3'), (slice(4), 0, 'gives no boxes')]
)
def test_detections_that_cannot_be_scored_get_a_reason_and_no_ap(scenes, column, value, cause):
    objects, found, _ = scenes
    rows = found[0].copy()
    rows[:, column] = value
    assert truth_of(objects).average_precision([rows]) == {}
    assert cause in truth_of(objects).note([rows])


def test_a_proposal_recalls_one_object_and_no_crowd():
    boxes = [[0, 0, 10, 10], [0, 0, 10, 9], [50, 50, 60, 60]]
    objects = [dict(bbox=box, bbox_label=0, ignore_flag=box[0] > 0) for box in boxes]
    coverage = truth_of([objects]).coverage(0, torch.tensor([[0, 0, 10, 7.0], [50, 50, 60, 60]]))
    assert coverage.tolist() == pytest.approx([0, 7 / 9])
    assert recall([coverage]) == dict(recall50=50, ar=pytest.approx(30))
