"""mmcv's ops in a model that its user made channels-last, or runs under autocast."""

import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
from mmcv.ops import CARAFEPack, DeformConv2dPack, ModulatedDeformConv2dPack
from mmdet.models import FPN, TOODHead
from torch import nn

from mmdet_asap import accelerate
from mmdet_asap.hosts.mmdet.mmcv_ops import guard_of
from mmdet_asap.hosts.swap import swap
from tests.hosts.small_models import assert_close, detect, trained

OPS = {
    'deformable': lambda: DeformConv2dPack(8, 8, 3, padding=1),
    'modulated': lambda: ModulatedDeformConv2dPack(8, 8, 3, padding=1),
    'carafe': lambda: CARAFEPack(8, 2, compressed_channels=4),
}


@pytest.fixture(autouse=True)
def carafe_on_the_cpu(monkeypatch):
    """mmcv has it only for GPUs. This one assumes what that one does."""

    def carafe(maps, masks, kernel, groups, scale):
        assert all(x.is_contiguous() and x.dtype == torch.float32 for x in (maps, masks))
        return F.interpolate(maps, scale_factor=scale) * masks[:, :1]

    monkeypatch.setattr(importlib.import_module('mmcv.ops.carafe'), 'carafe', carafe)


def around(op):
    torch.manual_seed(0)
    neck = FPN([3], 8, 1)
    neck.fpn_convs[0] = nn.Sequential(OPS[op](), nn.Conv2d(8, 8, 3))
    for weight in neck.parameters():
        nn.init.normal_(weight, std=0.1)
    return neck, accelerate(copy.deepcopy(neck)), [torch.randn(2, 3, 9, 11)]


@pytest.mark.parametrize('op', OPS)
def test_channels_last_gives_the_same_maps_and_gradients(op):
    stock, model, maps = around(op)
    results = []
    for neck in (stock, model.to(memory_format=torch.channels_last)):
        (output,) = neck(maps)
        results.append((output, torch.autograd.grad(output.square().sum(), neck.parameters())))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize('op', OPS)
@torch.no_grad()
def test_bf16_autocast_gives_nearly_the_same_maps(op):
    stock, model, maps = around(op)
    with torch.autocast('cpu', torch.bfloat16):
        found = model(maps)[0]
    torch.testing.assert_close(found.float(), stock(maps)[0], atol=0.02, rtol=0.02)


@pytest.mark.skipif(torch.__version__ < '2.4', reason='no fp16 autocast on CPUs')
@pytest.mark.parametrize('op', ['deformable', 'modulated'])
@torch.no_grad()
def test_fp16_autocast_is_left_to_the_ops_that_handle_it(op):
    stock, model, maps = around(op)
    with torch.autocast('cpu', torch.float16):
        assert model(maps)[0].equal(stock(maps)[0])


def test_toods_own_call_of_the_op_is_guarded():
    head = TOODHead.__new__(TOODHead)
    nn.Module.__init__(head)
    maps, offsets = torch.randn(1, 4, 6, 7), torch.randn(1, 8, 6, 7)
    expected = head.deform_sampling(maps, offsets)
    swap(head, guard_of(head))
    turned = (x.contiguous(memory_format=torch.channels_last) for x in (maps, offsets))
    assert head.deform_sampling(*turned).equal(expected)


@pytest.mark.parametrize('name', ['greedy_faster_rcnn', 'retinanet'])
def test_a_whole_detector_is_right_in_both(name):
    expected = detect(trained(name))
    model = accelerate(trained(name)).to(memory_format=torch.channels_last)
    assert_close(detect(model), expected, 'fp32')
    with torch.autocast('cpu', torch.bfloat16):
        assert_close(detect(model), expected, 'bf16')
