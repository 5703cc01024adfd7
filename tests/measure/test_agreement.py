import pytest
import torch
from mmdet.structures.bbox import bbox_overlaps

from mmdet_asap.measure.agreement import agreement, match, shared_detections


def test_missing_and_extra_results_both_count():
    few, many = torch.tensor([3, 1]), torch.tensor([1, 2, 3, 4])
    assert agreement(few, many) == agreement(many, few) == 50
    assert (agreement(few[:0], many), agreement(few[:0], many[:0])) == (0, 100)


def test_boxes_agree_within_rounding_and_with_the_same_label():
    boxes = torch.tensor([[0.0, 0, 10, 10, 0], [5, 5, 900, 900, 1]])
    assert agreement(boxes.flip(0) + 1e-3, boxes) == 100
    assert agreement(boxes + torch.tensor([[0], [0.5]]), boxes) == 50
    assert agreement(boxes + torch.tensor([0, 0, 0, 0, 1]), boxes) == 0
    assert agreement(boxes[:0], boxes) == 0


def test_matching_takes_the_best_pair_first(monkeypatch):
    monkeypatch.setattr('mmdet_asap.measure.agreement._CHUNK', 7)
    corners = 12 * torch.rand(2, 30, 2, generator=torch.Generator().manual_seed(0))
    boxes, others = torch.cat([corners, corners + 10], 2)
    ious, expected = bbox_overlaps(boxes, others), [0] * 30
    while ious.max() >= 0.5:
        row, column = divmod(int(ious.argmax()), 30)
        expected[row] = float(ious[row, column])
        ious[row], ious[:, column] = 0, 0
    assert 0 < expected.count(0) < 20
    assert match(boxes.numpy(), others.numpy(), 0.5).tolist() == pytest.approx(expected, 1e-5)
    assert agreement(boxes, boxes.flip(0)) == 100


def test_detections_pair_off_once_by_label_and_overlap():
    stock = torch.tensor([[0, 0, 100, 100, 0.9, 0], [50, 200, 50, 220, 0.5, 1]])
    assert shared_detections(stock, stock) == 2
    assert shared_detections(stock[[0, 0]] + torch.tensor([2, 2, 2, 2, 0.05, 0]), stock) == 1
    assert shared_detections(stock + torch.tensor([0, 0, 0, 0, 0, 1]), stock) == 0
    assert shared_detections(stock + torch.tensor([30, 0, 30, 0, 0, 0]), stock) == 0
    assert shared_detections(stock[:0], stock) == shared_detections(stock, stock[:0]) == 0
