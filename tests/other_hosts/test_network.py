"""`network=` on Detectron2 and torchvision."""

import logging
import re

import pytest
import torch
from detectron2.modeling import build_model
from torch import nn

from mmdet_asap import accelerate
from mmdet_asap.hosts.network import has_bf16
from tests.other_hosts.detectors import (
    MODELS,
    Ops,
    assert_same,
    config,
    enliven,
    logged,
    predict,
    stock,
    stock_results,
)

pytestmark = pytest.mark.filterwarnings('error:mmdet_asap runs')


@pytest.mark.parametrize('name', MODELS)
def test_fp32_folds_every_norm_and_keeps_the_results(name, caplog):
    caplog.set_level(logging.INFO, 'mmdet_asap')
    model = accelerate(stock(name), network='fp32')
    with Ops() as ops:
        # This random network magnifies rounding: stock is as far from its own result in fp64.
        assert_same(predict(model), stock_results(name), slack=10 if 'mobilenet' in name else 1)
    assert 'mkldnn::_convolution_pointwise' in ops.names
    assert not any('batch_norm' in op for op in ops.names)
    assert re.search(r'with ([1-9]\d*) of \1 batch norms folded', logged(caplog)[-1])


@pytest.mark.skipif(not has_bf16('cpu'), reason='this CPU has no bf16')
@pytest.mark.parametrize(
    ('name', 'regression'),
    [
        ('d2_mask_c4', 'roi_heads.box_predictor.bbox_pred'),
        ('d2_keypoint_fpn', 'roi_heads.keypoint_head.score_lowres'),
        ('d2_retinanet', 'head.bbox_pred'),
        ('tv_mask', 'roi_heads.box_predictor.bbox_pred'),
        ('tv_fcos', 'head.regression_head.bbox_reg'),
        ('tv_ssd', 'head.regression_head.module_list.0'),
    ],
)
def test_bf16_keeps_coordinates_and_results_in_fp32(name, regression):
    maps, types = [], []
    for network in (None, 'bf16'):
        model = accelerate(stock(name), network=network)
        model.backbone.register_forward_hook(
            lambda _, __, out: maps.append(next(iter(out.values())))
        )
        layer = model.get_submodule(regression)
        layer.register_forward_hook(lambda _, __, out: types.append(out.dtype))
        results = predict(model)
    assert set(types) == {torch.float32}
    assert 1e-4 < (maps[1] - maps[0]).norm() / maps[0].norm() < 0.2
    for ours, theirs in zip(results, stock_results(name), strict=True):
        assert {k: v.dtype for k, v in ours.items()} == {k: v.dtype for k, v in theirs.items()}
        assert ours['scores'].mean() == pytest.approx(theirs['scores'].mean(), abs=0.1)


def test_no_proposals_pass_through_the_fused_layers():
    model = accelerate(stock('d2_mask_c4'), network='fp32')
    model.proposal_generator.post_nms_topk[False] = 0
    assert [len(image['masks']) for image in predict(model)] == [0, 0]


def test_a_head_of_the_users_gets_contiguous_maps():
    class Flat(nn.Module):
        def __init__(self, head):
            super().__init__()
            self.head = head

        def forward(self, maps):
            assert all(level.is_contiguous() for level in maps)
            return self.head(maps)

    model = stock('tv_retinanet')
    model.head = Flat(model.head).eval()
    assert_same(predict(accelerate(model, network='fp32')), stock_results('tv_retinanet'))


def test_a_deformable_backbone_is_left(caplog):
    torch.manual_seed(0)
    deformable = {'MODEL.RESNETS.DEFORM_ON_PER_STAGE': [False, False, False, True]}
    model = enliven(build_model(config('d2_faster_fpn', **deformable)))
    expected = predict(model)
    assert_same(predict(accelerate(model, network='fp32')), expected)
    assert logged(caplog) == [
        'mmdet_asap: network: left backbone, which has deformable convolutions'
    ]
