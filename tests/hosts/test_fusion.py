"""The fused layers, against the layers that they stand for."""

import copy

import pytest
import torch
from mmcv.cnn import ConvModule
from mmdet.models import FPN, ResNet, ResNeXt
from mmdet.models.layers import FrozenBatchNorm2d
from torch import nn

from mmdet_asap.hosts.mmdet.blocks import BLOCKS
from mmdet_asap.hosts.mmdet.mmcv_ops import guard_mmcv_ops
from mmdet_asap.hosts.network import pages
from mmdet_asap.hosts.network.fusion import FusedResidual, Unit, fuse_blocks
from mmdet_asap.hosts.network.parts import PartPlan, prepare_part, stock_layers
from tests.hosts.small_models import PRECISIONS, Calls

BN, GN = dict(type='BN'), dict(type='GN', num_groups=2)
RESNET = dict(depth=50, base_channels=4, num_stages=2, strides=(1, 2), dilations=(1, 2))
RESNET['out_indices'] = 0, 1
LAYERS = {  # and how many norms stay apart
    'bottlenecks': (lambda: ResNet(**RESNET), 0),
    'deep stem': (lambda: ResNet(**RESNET, stem_channels=8, deep_stem=True, avg_down=True), 0),
    'groups': (lambda: ResNeXt(**RESNET, groups=2, base_width=4), 0),
    'deformable': (lambda: ResNet(**RESNET, dcn=dict(type='DCN'), stage_with_dcn=(1, 0)), 3),
    'group norm': (lambda: ConvModule(3, 4, 3, norm_cfg=GN), 1),
    'norm first': (lambda: ConvModule(3, 4, 3, norm_cfg=BN, order=('norm', 'conv', 'act')), 1),
    'reflected': (lambda: ConvModule(3, 4, 3, padding=1, padding_mode='reflect', norm_cfg=BN), 0),
    'leaky': (lambda: ConvModule(3, 4, 3, norm_cfg=BN, act_cfg=dict(type='LeakyReLU')), 0),
    'frozen': (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), FrozenBatchNorm2d(4), nn.SiLU()), 0),
    'depthwise': (lambda: chain(nn.BatchNorm2d(6, affine=False), nn.Hardswish(), groups=3), 0),
    'no statistics': (lambda: chain(nn.BatchNorm2d(6, track_running_stats=False)), 1),
    'norm last': (lambda: chain(nn.ReLU(), nn.BatchNorm2d(6)), 1),
    'circular': (lambda: chain(nn.BatchNorm2d(6), padding_mode='circular'), 1),
}


def chain(*layers, **options):
    return nn.Sequential(nn.Conv2d(3, 6, 3, padding=1, **options), *layers)


def pair(stock, precision='fp32'):
    """The module with random norms, and a prepared copy."""
    for name, value in stock.state_dict().items():
        if value.dim() == 1:
            value.uniform_(0.5, 1) if name.endswith(('var', 'weight')) else value.normal_(0, 0.2)
    stock.eval()
    fast = copy.deepcopy(stock)
    fuse_blocks(fast, BLOCKS)
    prepare_part(fast, PartPlan(precision))
    return stock, fast


@torch.no_grad()
def compare(stock, fast, x, precision='fp32'):
    before = copy.deepcopy(x)
    with Calls() as calls:
        found = fast(x)
    tolerance = 1e-4 if precision == 'fp32' else 0.05
    torch.testing.assert_close(found, stock(before), atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(x, before, atol=0, rtol=0)
    return calls


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=['small maps', 'large maps'])
def either_memory(request, monkeypatch):
    if request.param == 'large maps':
        monkeypatch.setattr(pages, '_LARGE', 1)


@pytest.mark.parametrize('precision', PRECISIONS)
@pytest.mark.parametrize('name', LAYERS)
def test_fused_layers_give_stocks_maps(name, precision, either_memory):
    make, apart = LAYERS[name]
    stock, fast = pair(make(), precision)
    guard_mmcv_ops(fast)
    for shape in ((2, 3, 32, 40), (1, 3, 21, 17)):
        calls = compare(stock, fast, torch.randn(shape), precision)
        assert len(calls.inputs('_norm')) == apart


@pytest.mark.parametrize('precision', PRECISIONS)
@pytest.mark.parametrize(
    'options',
    [
        {},
        dict(add_extra_convs='on_input', start_level=1, relu_before_extra_convs=True),
        dict(add_extra_convs='on_lateral', norm_cfg=GN),
        dict(add_extra_convs='on_output', norm_cfg=BN),
        dict(act_cfg=dict(type='ReLU')),
    ],
)
def test_pyramids_are_stocks(options, precision, either_memory):
    maps = [torch.randn(2, *shape) for shape in ((4, 14, 20), (6, 7, 10), (8, 4, 5))]
    calls = compare(*pair(FPN([4, 6, 8], 8, 5, **options), precision), maps, precision)
    assert calls.inputs('_convolution_pointwise')
    assert any(x.dim() == 4 for x in calls.inputs('aten.add.')) == ('act_cfg' in options)


@pytest.mark.parametrize('precision', PRECISIONS)
def test_a_large_linear_layer_takes_any_number_of_rows(precision):
    stock, fast = pair(nn.Sequential(nn.Linear(1024, 512), nn.Linear(512, 2)), precision)
    for rows in ((40,), (2, 3), (), (0,)):
        calls = compare(stock, fast, torch.randn(*rows, 1024), precision)
        assert len(calls.inputs('_linear_pointwise')) == (rows != (0,))


@pytest.mark.parametrize('size', [(8, 12), (2, 2), (7, 12)])
def test_a_stems_pooling_is_stocks(size):
    calls = compare(*pair(chain(nn.MaxPool2d(3, 2, 1))), torch.randn(2, 3, *size))
    assert len(calls.inputs('max_pool')) == size[0] % 2


def test_without_onednn_the_norms_are_folded_too(monkeypatch):
    monkeypatch.setattr('mmdet_asap.hosts.network.onednn.takes', lambda device, dtype: False)
    calls = compare(*pair(ResNet(**RESNET)), torch.randn(1, 3, 32, 32))
    assert not calls.inputs('_norm') and not calls.inputs('mkldnn')


def test_code_for_contiguous_maps_can_still_view_them():
    class Flatten(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1)

    compare(*pair(chain(Flatten())), torch.randn(2, 3, 4, 4))


def test_a_write_through_such_a_view_reaches_the_map():
    class Double(nn.Module):
        def forward(self, x):
            x.view(len(x), -1).mul_(2)
            return x

    compare(*pair(chain(Double())), torch.randn(2, 3, 4, 4))


def test_a_block_of_one_unit_never_writes_over_what_it_reads():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.relu, self.downsample = nn.Conv2d(6, 6, 3, padding=1), nn.ReLU(), None

        def forward(self, x):
            return self.relu(self.conv(x) + x)

    class FusedBlock(FusedResidual, Block):
        def units(self):
            return [Unit(self.conv, activation=self.relu)]

    stock, fast = pair(chain(Block(), Block()))
    fuse_blocks(fast, {Block: FusedBlock})
    calls = compare(stock, fast, torch.randn(1, 3, 16, 16))
    assert len(calls.inputs('_convolution_pointwise')) == 3


def test_gradients_and_teachers_get_the_stock_layers():
    stock, fast = pair(chain(nn.BatchNorm2d(6)), 'bf16')
    x = torch.randn(1, 3, 4, 4)
    assert fast(x).requires_grad and fast(x).equal(stock(x))
    with torch.no_grad(), stock_layers():
        assert fast(x).equal(stock(x))


def test_large_memory_is_used_again_only_after_its_last_view(monkeypatch):
    monkeypatch.setattr(pages, '_LARGE', 1)
    pages.release()
    first = pages.large_empty((4, 8), torch.float32).fill_(1)
    address, row = first.data_ptr(), first[2]
    del first
    second = pages.large_empty((4, 8), torch.float32).fill_(2)
    assert second.data_ptr() != address and (row == 1).all()
    del row
    assert pages.large_empty((2, 8), torch.float32).data_ptr() == address
    assert pages.large_empty((1000, 8), torch.float32).fill_(3).sum() == 24000
