"""`network=` on Detectron2 and torchvision."""

import logging
import re

import pytest
import torch
from detectron2.modeling import build_model
from torch import nn

from mmdet_asap import accelerate
from mmdet_asap.layers import int8
from mmdet_asap.layers.bf16 import has_bf16
from tests.other_hosts.detectors import (
    MODELS,
    Ops,
    assert_same,
    config,
    enliven,
    logged,
    pictures,
    predict,
    stock,
    stock_results,
)

pytestmark = pytest.mark.filterwarnings('error:mmdet_asap runs')


@pytest.mark.parametrize('name', MODELS)
def test_fp32_folds_every_norm_and_keeps_the_results(name, caplog):
    caplog.set_level(logging.INFO, 'mmdet_asap')
    model, expected = accelerate(stock(name), network='fp32'), stock_results(name)
    with Ops() as ops:
        # This random network magnifies rounding: stock is as far from its own result in fp64.
        assert_same(predict(model), expected, slack=10 if 'mobilenet' in name else 1)
    assert 'mkldnn::_convolution_pointwise' in ops.names
    assert not any('batch_norm' in op for op in ops.names)
    assert any(re.search(r' ([1-9]\d*) of \1 batch norms folded', line) for line in logged(caplog))
    assert not any('as in stock' in line for line in logged(caplog))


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
@torch.no_grad()
def test_bf16_is_as_near_as_autocast_and_keeps_coordinates_in_fp32(name, regression):
    def errors(maps):
        return torch.stack([(maps[k] - x).norm() / x.norm() for k, x in exact.items()])

    model, image = accelerate(stock(name), network='bf16'), pictures()[0][None, :, :192, :256]
    exact = stock(name).backbone(image)
    with torch.autocast('cpu'):
        theirs = errors(stock(name).backbone(image))
    ours = errors(model.backbone(image))
    assert (ours > 1e-4).all() and (ours < 1.5 * theirs).all()

    layer, types = model.get_submodule(regression), []
    layer.register_forward_hook(lambda _, given, out: types.extend([given[0].dtype, out.dtype]))
    for found, expected in zip(predict(model), stock_results(name), strict=True):
        assert {k: v.dtype for k, v in found.items()} == {k: v.dtype for k, v in expected.items()}
    assert set(types) == {torch.float32}


@pytest.mark.skipif(not int8.has_int8('cpu'), reason='this CPU has no int8')
@pytest.mark.parametrize('name', ['d2_mask_fpn', 'd2_retinanet', 'tv_mask', 'tv_ssd'])
@torch.no_grad()
def test_int8_gives_nearly_stocks_maps(name, monkeypatch):
    monkeypatch.setattr(int8, '_LEAST_CHANNELS', 16)  # these models are narrow
    model, image = accelerate(stock(name), network='int8'), pictures()[0][None, :, :192, :256]
    with Ops() as ops:
        maps = model.backbone(image)
    assert 'mmdet_asap::quantize' in ops.names
    for key, exact in stock(name).backbone(image).items():
        assert 0 < (maps[key] - exact).norm() < 0.05 * exact.norm()
    plain = stock(name)
    if name == 'd2_mask_fpn':  # Among 60 proposals, any rounding changes which ones are kept.
        for rpn in model.proposal_generator, plain.proposal_generator:
            rpn.pre_nms_topk[False] = rpn.post_nms_topk[False] = 1000  # Detectron2's default
    for found, expected in zip(predict(model), predict(plain), strict=True):
        assert found['scores'].mean() == pytest.approx(expected['scores'].mean(), abs=0.03)


class DETRsNorm(nn.Module):
    """It has the name and the buffers of torchvision's frozen norm, but no `eps`."""

    def __init__(self, norm):
        super().__init__()
        for name in ('weight', 'bias', 'running_mean', 'running_var'):
            self.register_buffer(name, getattr(norm, name).detach())

    def forward(self, x):
        scale = self.weight * (self.running_var + 0.1).rsqrt()
        return x * scale.view(-1, 1, 1) + (self.bias - self.running_mean * scale).view(-1, 1, 1)


DETRsNorm.__name__ = 'FrozenBatchNorm2d'


def test_a_norm_of_the_users_is_called_whatever_its_name():
    model = stock('tv_faster')
    for block in (model.backbone.body, model.backbone.body.layer1[0]):
        block.bn1 = DETRsNorm(block.bn1)
    expected = predict(model)
    assert_same(predict(accelerate(model, network='fp32')), expected)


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


def test_deformable_convolutions_get_the_maps_that_they_need():
    torch.manual_seed(0)
    deformable = {'MODEL.RESNETS.DEFORM_ON_PER_STAGE': [False, False, False, True]}
    model = enliven(build_model(config('d2_faster_fpn', **deformable)))
    expected = predict(model)
    with Ops() as ops:
        assert_same(predict(accelerate(model, network='fp32')), expected)
    assert 'mkldnn::_convolution_pointwise' in ops.names
