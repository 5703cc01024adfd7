"""The fused layers, against the layers that they stand for."""

import copy
import mmap
import weakref

import mmcv.ops
import pytest
import torch
from mmcv.cnn import ConvModule
from mmdet.models import FPN, ResNet, ResNeXt
from mmdet.models.backbones.csp_darknet import Focus
from mmdet.models.backbones.resnet import BasicBlock
from mmdet.models.layers import FrozenBatchNorm2d
from mmengine.model import revert_sync_batchnorm
from torch import nn

from mmdet_asap.hosts.layers import detector_call, pack
from mmdet_asap.hosts.mmdet.layers import MMDetLayers
from mmdet_asap.hosts.mmdet.table import accelerate_stages
from mmdet_asap.layers import tensors
from mmdet_asap.ops.runtime.toolchain import instruction_set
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
    'synchronised': (lambda: revert_sync_batchnorm(chain(nn.SyncBatchNorm(6), nn.ReLU6())), 0),
    'swish': (lambda: ConvModule(3, 4, 3, norm_cfg=BN, act_cfg=dict(type='Swish')), 0),
    'no statistics': (lambda: chain(nn.BatchNorm2d(6, track_running_stats=False)), 1),
    'norm last': (lambda: chain(nn.ReLU(), nn.BatchNorm2d(6)), 1),
    'circular': (lambda: chain(nn.BatchNorm2d(6), padding_mode='circular'), 1),
}


def chain(*layers, **options):
    return nn.Sequential(nn.Conv2d(3, 6, 3, padding=1, **options), *layers)


def pair(stock, precision='fp32'):
    """The module with random norms, and a prepared copy."""
    for name, value in stock.state_dict().items():
        if value.dim() == 1 and not value.is_meta:
            value.uniform_(0.5, 1) if name.endswith(('var', 'weight')) else value.normal_(0, 0.2)
    stock.eval()
    fast = copy.deepcopy(stock)
    accelerate_stages(fast)  # which guards mmcv's ops
    pack('backbone', fast, MMDetLayers, precision)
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
        monkeypatch.setattr(tensors, '_LARGE', 1)


@pytest.mark.parametrize('precision', PRECISIONS)
@pytest.mark.parametrize('name', LAYERS)
def test_fused_layers_give_stocks_maps(name, precision, either_memory):
    make, apart = LAYERS[name]
    stock, fast = pair(make(), precision)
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
        packed = 1 if precision == 'fp32' else 2  # MKL is as fast on the small one
        assert len(calls.inputs('_linear_pointwise')) == (rows != (0,)) * packed


@pytest.mark.parametrize('size', [(8, 12), (2, 2), (7, 12)])
def test_a_stems_pooling_is_stocks(size):
    calls = compare(*pair(chain(nn.MaxPool2d(3, 2, 1))), torch.randn(2, 3, *size))
    assert len(calls.inputs('max_pool')) == size[0] % 2


@pytest.mark.parametrize('name', LAYERS)
def test_without_onednn_the_norms_are_folded_too(name, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, 'enabled', False)
    make, apart = LAYERS[name]
    calls = compare(*pair(make()), torch.randn(1, 3, 32, 32))
    assert len(calls.inputs('_norm')) == apart and not calls.inputs('mkldnn')


@pytest.mark.parametrize('dtype', [torch.float64, torch.bfloat16])
def test_a_model_of_another_type_keeps_it(dtype):
    stock, fast = pair(ResNet(**RESNET))
    x = torch.randn(1, 3, 32, 32)
    compare(stock, fast, x)
    precision = 'bf16' if dtype == torch.bfloat16 else 'fp32'
    assert not compare(stock.to(dtype), fast.to(dtype), x.to(dtype), precision).inputs('_norm')


@pytest.mark.skipif(torch.__version__ < '2.4', reason='its meta device lacks the foreach ops')
@torch.no_grad()
def test_on_a_device_a_resnet_takes_fewer_ops_than_stock():
    counts = []
    for model in pair(ResNet(50).to('meta')):
        with Calls() as calls:
            model(torch.empty(1, 3, 64, 64, device='meta'))
        counts.append(len([name for name, _ in calls.calls if 'empty' not in name]))
    assert counts[1] < counts[0] == 172 and not calls.inputs('_norm')


class Own(nn.Module):
    """A user's module around a block that we know."""

    def __init__(self, code):
        super().__init__()
        self.block, self.code = ConvModule(6, 6, 3, padding=1, norm_cfg=BN), code

    def forward(self, x):
        return self.code(self.block(self.code(x)))


def pooled(x):
    return mmcv.ops.roi_align(x, torch.tensor([[0.0, 0, 0, 7, 7], [1, 1, 1, 6, 5]]), 8)


def doubled(x):
    x[:, :3].view(len(x), -1).mul_(2)
    return x


@pytest.mark.parametrize('precision', PRECISIONS)
@pytest.mark.parametrize('code', [pooled, doubled, lambda x: x.view(-1).view_as(x)])
def test_a_users_code_gets_stocks_maps_and_its_known_children_are_packed(code, precision):
    stock, fast = pair(chain(Own(code), nn.Conv2d(6, 2, 1)), precision)
    calls = compare(stock, fast, torch.randn(2, 3, 8, 8), precision)
    assert len(calls.inputs('_convolution_pointwise')) == 3 and not calls.inputs('_norm')


@pytest.mark.parametrize('mode', [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize('precision', PRECISIONS)
def test_what_a_users_hook_writes_into_a_map_is_not_lost(precision, mode):
    def halve(layer, inputs):
        inputs[0][:, :3].mul_(0.5)

    models, x = pair(ResNet(**RESNET), precision), torch.randn(1, 3, 32, 32)
    for model in models:
        model.layer2.register_forward_pre_hook(halve)  # its input is an output too
    with mode():
        torch.testing.assert_close(*(model(x) for model in models), atol=0.05, rtol=0.05)


@torch.no_grad()
def test_a_users_code_runs_once_even_if_it_gives_infinity():
    calls = []
    stock, fast = pair(chain(Own(lambda x: calls.append(1) or x.relu().log()), nn.Conv2d(6, 2, 1)))
    fast(torch.randn(1, 3, 4, 4))
    assert len(calls) == 2


@pytest.mark.parametrize('precision', PRECISIONS)
def test_yoloxs_stem_is_stocks(precision):
    calls = compare(*pair(Focus(3, 16, 3), precision), torch.randn(2, 3, 20, 36), precision)
    assert not calls.inputs('cat')


@pytest.mark.parametrize('precision', PRECISIONS)
def test_weights_that_reorder_slowly_are_packed_for_one_size_only(precision):
    models = pair(nn.Sequential(nn.Conv2d(3, 48, 3), nn.Conv2d(48, 64, 1)), precision)
    is_quick = torch.backends.cpu.get_cpu_capability() == 'AVX512'
    for side, packed in (9, [True, True]), (5, [False, is_quick]), (9, [True, True]):
        calls = compare(*models, torch.randn(1, 3, side, side), precision).calls
        assert [given[1].is_mkldnn for op, given in calls if 'pointwise' in op] == packed


def test_a_call_uses_large_memory_again_only_after_its_last_view(monkeypatch):
    def large(**options):
        return tensors.large_map((1, 2, 4, 4), torch.float32, **options)

    monkeypatch.setattr(tensors, '_LARGE', 1)
    with tensors.reusing_memory():
        first = large().fill_(1)
        address, row = first.data_ptr(), first[0, 1]
        del first
        second = large().fill_(2)
        assert second.data_ptr() != address and (row == 1).all()
        del row
        third = large(zeroed=True)
        assert third.data_ptr() == address and not third.any()


def test_a_slice_of_a_packed_chain_runs():
    stock, fast = pair(chain(nn.BatchNorm2d(6), nn.ReLU()))
    compare(stock[:2].eval(), fast[:2].eval(), torch.randn(1, 3, 4, 4))


def test_a_setting_that_is_changed_inside_a_dict_takes_effect():
    models, maps = pair(FPN([4, 6], 8, 2)), [torch.randn(1, 4, 8, 8), torch.randn(1, 6, 4, 4)]
    compare(*models, maps)
    for model in models:
        model.upsample_cfg.update(mode='bilinear')
    compare(*models, maps)


def test_winograd_runs_where_its_tiles_are_full_and_many():
    stock, fast = pair(
        nn.Sequential(ConvModule(16, 64, 3, padding=1, norm_cfg=BN), BasicBlock(64, 64))
    )
    has_vectors = instruction_set() != 'portable'
    for shape, layers in ((1, 16, 13, 19), 3), ((9, 16, 2, 2), 0), ((1, 16, 4, 4), 1):
        calls = compare(stock, fast, torch.randn(shape))
        assert len(calls.inputs('winograd')) == layers * has_vectors


def test_a_users_function_in_a_known_class_gets_stocks_maps(monkeypatch):
    stock, fast = pair(chain(nn.Upsample(scale_factor=1), nn.Conv2d(6, 2, 1)))
    x = torch.randn(2, 3, 8, 8)
    compare(stock, fast, x)
    monkeypatch.setattr(nn.Upsample, 'forward', lambda self, x: pooled(x))
    compare(stock, fast, x)


def test_later_changes_to_modules_and_settings_take_effect():
    def hook(model):
        model[1].register_forward_hook(lambda layer, inputs, y: y + 1)

    changes = [
        lambda model: setattr(model[0], 'stride', (2, 2)),
        lambda model: setattr(model[0], 'padding', 2),
        lambda model: setattr(model[2], 'negative_slope', 0.5),
        lambda model: setattr(model[0], 'bias', nn.Parameter(torch.ones(6))),
        lambda model: setattr(model[0].weight, 'data', torch.ones(6, 3, 3, 3)),
        lambda model: model.__setitem__(2, nn.ReLU6()),
        lambda model: model.append(nn.Tanh()),
        lambda model: setattr(model[2], 'forward', torch.sin),
        hook,
        lambda model: nn.utils.parametrizations.weight_norm(model[0]),
        lambda model: model[1].train(),
    ]
    models, x = pair(chain(nn.BatchNorm2d(6), nn.LeakyReLU())), torch.randn(2, 3, 8, 8)
    compare(*models, x)
    for change in changes:
        change(models[0]), change(models[1])
        compare(*models, x)


def test_an_unchanged_part_is_packed_once_and_a_global_hook_sees_each_layer():
    (stock, fast), x, seen = pair(ResNet(**RESNET)), torch.randn(1, 3, 32, 32), []
    assert compare(stock, fast, x).inputs('_reorder')
    assert not compare(stock, fast, x).inputs('_reorder')
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        compare(stock, fast, x)
    assert fast.bn1 in seen


def test_one_convolution_may_serve_several_norms():
    blocks = [ConvModule(3, 3, 3, padding=1, norm_cfg=BN) for _ in range(3)]
    blocks[1].conv = blocks[2].conv = blocks[0].conv
    assert not compare(*pair(nn.Sequential(*blocks)), torch.randn(1, 3, 8, 8)).inputs('_norm')


@pytest.mark.parametrize('precision', PRECISIONS)
@pytest.mark.parametrize('where', ['weight', 'variance', 'picture', 'own code'])
@torch.no_grad()
def test_nan_stays_nan(where, precision):
    first = Own(torch.log if where == 'own code' else torch.abs)
    stock, fast = pair(chain(nn.BatchNorm2d(6), first, nn.Conv2d(6, 2, 1), nn.ReLU()), precision)
    x = torch.randn(1, 3, 4, 4)
    for model in (stock, fast):
        spoilt = {'weight': model[0].weight, 'variance': model[1].running_var, 'picture': x}
        spoilt.get(where, torch.ones(1)).view(-1)[0] = -9 if where == 'variance' else torch.nan
    assert stock(x).isnan().any() and fast(x).isnan().equal(stock(x).isnan())


def test_gradients_and_training_get_the_stock_layers():
    stock, fast = pair(chain(nn.BatchNorm2d(6)), 'bf16')
    x = torch.randn(1, 3, 4, 4)
    assert fast(x).requires_grad and fast(x).equal(stock(x))
    with torch.no_grad(), detector_call(is_training=True):
        assert fast(x).equal(stock(x))


@pytest.mark.parametrize('make', [lambda: ResNet(**RESNET), lambda: nn.Conv2d(3, 4, 3)])
def test_packed_weights_and_large_maps_are_freed_with_the_model(make, monkeypatch):
    blocks = weakref.WeakSet()

    class Block(mmap.mmap):
        def __init__(self, *args, **kwargs):
            blocks.add(self)

    monkeypatch.setattr(tensors, '_LARGE', 1)
    monkeypatch.setattr(mmap, 'mmap', Block)
    stock, fast = pair(make())
    calls = compare(stock, fast, torch.randn(1, 3, 32, 32))
    assert len(blocks)
    packed = weakref.ref(fast._asap_packed)
    del calls, fast
    assert not len(blocks) and packed() is None
