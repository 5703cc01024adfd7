"""`network='int8'`, against the layers that it stands for."""

import copy
import pickle

import pytest
import torch
from mmcv.cnn import ConvModule
from mmdet.models import FPN, ResNet
from torch import nn

from mmdet_asap import accelerate
from mmdet_asap.layers import int8, tensors
from tests.hosts.small_models import Calls, assert_close, assert_same, detect, trained
from tests.hosts.test_fusion import BN, GN, RESNET, pair

needs_int8 = pytest.mark.skipif(not int8.has_int8('cpu'), reason='this CPU or torch has no int8')


def block(activation='ReLU', **options):
    options = dict(dict(kernel_size=3, padding=1, norm_cfg=BN), **options)
    return ConvModule(129, 130, act_cfg=dict(type=activation), **options)


LAYERS = {
    **{name: lambda name=name: block(name) for name in ('ReLU', 'ReLU6', 'LeakyReLU', 'Swish')},
    'strided and dilated': lambda: block(stride=2, dilation=2),
    'pointwise': lambda: block(kernel_size=1, padding=0),
    'strided pointwise': lambda: ConvModule(129, 600, 1, stride=2, act_cfg=dict(type='HSwish')),
    'group norm': lambda: block(norm_cfg=GN),
    'residual': lambda: ResNet(**dict(RESNET, base_channels=64, in_channels=129)),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@torch.no_grad()
def assert_near(stock, fast, x, op='onednn.q'):
    with Calls() as calls:
        found = tensors.floats(fast(x))
    assert calls.inputs(op)
    for own, expected in zip(found, tensors.floats(stock(x)), strict=True):
        assert own.dtype == torch.float32 and 0 < (own - expected).norm() < 0.03 * expected.norm()


@needs_int8
@pytest.mark.parametrize('is_large', [False, True])
@pytest.mark.parametrize('name', LAYERS)
def test_convolutions_are_near_stocks(name, is_large, monkeypatch):
    monkeypatch.setattr(tensors, '_LARGE', 1 if is_large else tensors._LARGE)
    models = pair(LAYERS[name](), 'int8')
    for x in torch.randn(2, 129, 13, 18), torch.rand(1, 129, 9, 7):  # the second has no zero point
        assert_near(*models, x)


@needs_int8
def test_a_pyramid_adds_onto_its_upsampled_levels():
    maps = [torch.randn(2, 128, 8, 10), torch.rand(2, 160, 4, 5)]
    assert_near(*pair(FPN([128, 160], 128, 3), 'int8'), maps, 'qlinear_pointwise.binary')


@needs_int8
@torch.no_grad()
def test_no_result_depends_on_the_rest_of_the_batch():
    chain = nn.Sequential(block(), nn.Flatten(), nn.Linear(130 * 4, 128), nn.Linear(128, 128))
    stock, fast = pair(chain, 'int8')
    x = torch.randn(3, 129, 2, 2) * torch.tensor([1, 100, 0.01]).view(3, 1, 1, 1)
    assert_near(stock, fast, x, 'qlinear')
    torch.testing.assert_close(fast(x), torch.cat([fast(own[None]) for own in x]))
    assert fast(x[:0]).shape == (0, 128)


@needs_int8
@torch.no_grad()
def test_nan_stays_nan():
    stock, fast = pair(nn.Sequential(block(), nn.Conv2d(130, 130, 1), nn.ReLU()), 'int8')
    x = torch.randn(2, 129, 8, 8)
    x[0, 0, 0, 0] = torch.nan
    assert stock(x).isnan().any() and fast(x).isnan().equal(stock(x).isnan())


@needs_int8
@torch.no_grad()
def test_layers_that_would_gain_nothing_stay_exact():
    narrow = nn.Conv2d(3, 128, 3), nn.Conv2d(128, 128, 3, groups=128), nn.Conv2d(128, 32, 1)
    (stock, fast), x = pair(nn.Sequential(*narrow), 'int8'), torch.randn(1, 3, 8, 8)
    torch.testing.assert_close(fast(x), stock(x))


@needs_int8
@pytest.mark.parametrize('name', ['greedy_cascade_rcnn', 'retinanet'])
def test_a_detector_stays_near_stock_through_copies_and_changes(name, monkeypatch):
    for limit in ('_LEAST_CHANNELS', '_LEAST_PRODUCTS'):  # the demo's layers are narrow
        monkeypatch.setattr(int8, limit, 4)
    model = accelerate(trained(name), network='int8')
    with Calls() as calls:
        found = detect(model)
    assert_close(found, detect(trained(name)), 'int8')
    results = {
        shape[0] for op, given in calls.calls if 'prepack' in op for shape in [given[0].shape]
    }
    heads = [own for path, own in model.named_modules() if path.endswith(('fc_reg', 'retina_reg'))]
    assert len(results) > 2 and not results & {len(head.weight) for head in heads}
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same(detect(twin), found)
    model.neck.fpn_convs[0].conv.weight.data.mul_(0.9)
    assert not detect(model).scores.equal(found.scores)


def test_a_cpu_without_int8_says_so_and_uses_fp32(monkeypatch):
    lines = []
    monkeypatch.setattr(int8, 'has_int8', lambda device: False)
    monkeypatch.setattr('mmdet_asap.acceleration.log', lambda *given, **_: lines.append(given))
    model = accelerate(trained(), network='int8')
    assert 'has no int8' in lines[-1][0] and lines[-1][1]
    assert_same(detect(model), detect(accelerate(trained(), network='fp32')))
