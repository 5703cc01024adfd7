"""Small stock heads, inputs for them, and the comparison with their accelerated twins."""

import copy

import torch
from mmdet.registry import MODELS
from mmengine import ConfigDict, DefaultScope

from mmdet_asap.hosts.mmdet.table import accelerate_stages
from tools.survey import make_it_detect

CHANNELS, CLASSES, SIZE = 32, 5, (128, 160)
STRIDES = (8, 16, 32, 64, 128)
METAS = [
    dict(img_shape=shape, scale_factor=factors, ori_shape=(64, 80), pad_shape=SIZE)
    for shape, factors in [((128, 160), (2.0, 2.0)), ((100, 150), (1.875, 1.5625))]
]


def nms_config(**changes):
    stock = dict(nms_pre=200, min_bbox_size=0, score_thr=0.005, max_per_img=50)
    return ConfigDict({**stock, 'nms': dict(type='nms', iou_threshold=0.47), **changes})


def build(kind, **arguments):
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope('mmdet'):
        head = MODELS.build(ConfigDict(type=kind, **arguments)).eval()
    make_it_detect(head)
    return head


def dense_head(kind='RetinaHead', **changes):
    usual = dict(num_classes=CLASSES, in_channels=CHANNELS, feat_channels=CHANNELS)
    arguments = {**usual, 'test_cfg': nms_config(), **changes}
    return build(kind, **{key: value for key, value in arguments.items() if value is not ...})


def box_head(kind='Shared2FCBBoxHead', **changes):
    return build(kind, **{'num_classes': CLASSES, 'in_channels': 4, **changes})


def extent_of(row):
    names = {row.stage: 'whole', 'NMS': 'nms', 'RoIAlign layers': 'layers', '': 'stock'}
    return names[row.ours]


def twin(head, extent='whole'):
    """An accelerated copy. Were it left stock, any comparison with stock would pass."""
    ours = copy.deepcopy(head)
    assert {extent_of(outcome) for outcome in accelerate_stages(ours)} == {extent}
    return ours


def pyramid(channels=CHANNELS, strides=STRIDES, size=SIZE):
    sizes = [[-(-side // stride) for side in size] for stride in strides]
    return [torch.randn(len(METAS), channels, *sides) for sides in sizes]


def rois(count=100):
    corners = torch.rand(count, 2) * 100
    return torch.cat([torch.zeros(count, 1), corners, corners + 5 + torch.rand(count, 2) * 60], 1)


def assert_same(ours, stock, at_least=1):
    """Each image has stock's fields, types and values. Tied detections may swap places."""
    assert len(ours) == len(stock)
    for mine, theirs in zip(ours, stock, strict=True):
        assert len(mine) == len(theirs) >= at_least
        assert set(mine.keys()) == set(theirs.keys())
        torch.testing.assert_close(mine.scores, theirs.scores, rtol=0, atol=1e-5)
        if len(mine):
            rows = [
                torch.column_stack([r.bboxes, 1000 * r.scores, r.labels]) for r in (theirs, mine)
            ]
            order = (rows[0].nan_to_num()[:, None] - rows[1].nan_to_num()).abs().amax(2).argmin(1)
            mine = mine[order]
        for key, value in theirs.items():
            torch.testing.assert_close(mine.get(key), value, rtol=0, atol=1e-3, equal_nan=True)
