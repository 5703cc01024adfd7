"""Transformers' layers under `network`, and the decoders of MaskFormer and Mask2Former."""

import copy
import pickle
import warnings
from unittest.mock import Mock

import pytest
import torch
from mmcv.cnn.bricks.transformer import FFN, MultiheadAttention
from mmdet.models import SwinTransformer

from mmdet_asap import accelerate, explain
from mmdet_asap.hosts.layers import pack
from mmdet_asap.hosts.mmdet.layers import MMDetLayers
from mmdet_asap.layers import tokens
from mmdet_asap.layers.fp32 import is_unsound
from mmdet_asap.layers.int8 import has_int8
from tests.hosts.small_models import Calls, needs_bf16
from tests.models.transformers import batch, predict, small

pytestmark = pytest.mark.skipif(is_unsound(torch.device('cpu')), reason='network is off')
needs_int8 = pytest.mark.skipif(not has_int8('cpu'), reason='this CPU has no int8')
each_precision = pytest.mark.parametrize(
    'network',
    ['fp32', pytest.param('bf16', marks=needs_bf16), pytest.param('int8', marks=needs_int8)],
)
ERRORS = {None: 1e-4, 'fp32': 1e-4, 'bf16': 0.03, 'int8': 0.05}
MIXED = (96, 128), (120, 75)


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    monkeypatch.setattr('mmdet_asap.layers.fp32._LEAST_PRODUCTS', 1)
    monkeypatch.setattr(tokens, '_BAND', 0)
    monkeypatch.setattr(tokens, '_LEAST_ROWS', 150 // torch.get_num_threads() + 1)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def attention(monkeypatch):
    """Watches the function, as torch 2.1 has no single op for attention with a mask."""
    watched = Mock(wraps=torch.nn.functional.scaled_dot_product_attention)
    monkeypatch.setattr(torch.nn.functional, 'scaled_dot_product_attention', watched)
    return watched


def packed(module, network='fp32'):
    module = copy.deepcopy(module.eval() or module)
    pack('backbone', module, MMDetLayers, network)
    return module


def assert_near(found, expected, network='fp32'):
    assert found.shape == expected.shape and found.dtype == torch.float32
    assert (found - expected).norm() <= ERRORS[network] * expected.norm()


def maps_and_samples(model):
    data = model.data_preprocessor(batch(*MIXED))
    return model.extract_feat(data['inputs']), data['data_samples']


@each_precision
@pytest.mark.parametrize('name', ['detr', 'deformable'])
def test_a_transformer_is_near_stock_and_its_coordinates_are_fp32(name, network):
    stock, ours = small(name), pickle.loads(pickle.dumps(accelerate(small(name), network=network)))
    inputs = maps_and_samples(stock)
    with Calls() as calls:
        found = ours.forward_transformer(*inputs)
    assert_near(
        found['hidden_states'], stock.forward_transformer(*inputs)['hidden_states'], network
    )
    assert not any(row.reason for row in explain(ours) if row.path in ('encoder', 'decoder'))
    assert calls.inputs('scaled_dot_product') and not calls.inputs('aten.mean')
    products = calls.inputs('qlinear_pointwise' if network == 'int8' else '_linear_pointwise')
    assert network != 'bf16' or torch.bfloat16 in {x.dtype for x in products}
    assert products
    sampled = [tensors for op, tensors in calls.calls if 'deformable_attention' in op]
    assert len(sampled) > 4 if name == 'deformable' else not sampled  # more bands than layers
    for value, _, offsets, _, references in sampled:
        assert offsets.dtype == references.dtype == torch.float32
        assert (value.dtype == torch.bfloat16) == (network == 'bf16')


@each_precision
def test_detrs_boxes_are_computed_in_fp32(network):
    states, ours = torch.randn(1, 2, 20, 256), accelerate(small('detr'), network=network)
    assert_near(ours.bbox_head(states)[1], small('detr').bbox_head(states)[1])


@pytest.mark.parametrize('batch_first', [True, False])
@pytest.mark.parametrize('kind', ['bool', 'float', 'for each head', 'expanded'])
def test_attention_takes_each_kind_of_mask(kind, batch_first, attention):
    stock = MultiheadAttention(32, 4, batch_first=batch_first)
    stock.attn.in_proj_bias.normal_()
    query, key = torch.randn(2, 7, 32), torch.randn(2, 30, 32)
    query, key = (x if batch_first else x.transpose(0, 1) for x in (query, key))
    mask = torch.rand(8, 7, 30) < 0.3
    mask = {
        'bool': mask[0],
        'float': torch.randn(7, 30),
        'for each head': mask,
        'expanded': mask[:1].expand(8, -1, -1),
    }[kind]
    padding = torch.randn(2, 30) if kind == 'float' else torch.rand(2, 30) < 0.2
    options = dict(
        attn_mask=mask, key_padding_mask=padding, query_pos=query.flip(2), key_pos=-key / 2
    )
    found = packed(stock)(query, key, **options)
    assert attention.called
    assert_near(found, stock(query, key, **options))


@each_precision
@pytest.mark.parametrize('size', [(120, 172), (56, 56), (5, 3)])
def test_swin_is_near_stock(size, network, attention):
    stock = SwinTransformer(embed_dims=64, depths=(2, 2), num_heads=(2, 4), out_indices=(0, 1))
    for name, weight in stock.named_parameters():
        if 'bias_table' in name:
            weight.normal_()
    ours, pictures = packed(stock, network), torch.randn(2, 3, *size)
    with Calls() as calls:
        found = ours(pictures)
    assert attention.called and not calls.inputs('roll')
    for own, expected in zip(found, stock(pictures), strict=True):
        assert_near(own, expected, network)


@pytest.mark.parametrize('name', ['deformable', 'mask2former'])
def test_the_backbone_hands_its_maps_on_as_they_are_but_for_a_hook(name):
    model, seen = accelerate(small(name), network='fp32'), []
    with Calls() as calls:
        predict(model, MIXED[0])
    maps = calls.inputs('_convolution_pointwise.')[1:]  # all but the picture
    assert maps and all(own.stride(1) == 1 for own in maps)
    reader = model.panoptic_head if name == 'mask2former' else model.neck
    reader.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0]))
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')
        predict(model, MIXED[0])
    assert seen and all(own.is_contiguous() for own in seen)


def test_a_fused_relu_hides_no_nan():
    stock, x = FFN(256, 256, add_identity=False), torch.randn(1, 400, 256)
    x[0, 3, 5] = torch.nan
    torch.testing.assert_close(packed(stock)(x), stock(x), equal_nan=True)


def test_a_hook_sees_one_whole_call_and_dropout_still_drops():
    model, seen = accelerate(small('deformable'), network='fp32'), []
    layer, inputs = model.encoder.layers[0], maps_and_samples(model)
    expected = model.forward_transformer(*inputs)['hidden_states']
    for hooked in (layer.self_attn.sampling_offsets, layer.ffn.layers[1]):
        hooked.register_forward_hook(lambda *call: seen.append(call[2].shape[:2]))
    assert_near(model.forward_transformer(*inputs)['hidden_states'], expected)
    assert seen == [(2, sum(level[0, 0].numel() for level in inputs[0]))] * 2
    model.decoder.layers[1].self_attn.attn.train()
    assert not model.forward_transformer(*inputs)['hidden_states'].allclose(expected, atol=1e-3)


@pytest.mark.parametrize('network', [None, 'fp32'])
@pytest.mark.parametrize('name', ['maskformer', 'mask2former'])
def test_a_mask_decoder_makes_only_the_last_layers_masks(name, network):
    stock = small(name)
    head, inputs = accelerate(small(name), network=network).panoptic_head, maps_and_samples(stock)
    expected = stock.panoptic_head(*inputs)
    with Calls() as calls:
        found = head.last_outputs(*inputs)
    for own, whole, layers in zip(found, head(*inputs), expected, strict=True):
        # Mask2Former's attention masks can differ in a cell whose logit is within rounding of 0.
        assert (own - layers[-1]).norm() <= 2e-3 * own.norm()
        assert len(whole) == len(layers) > 1
    cells = found[1][0, 0].numel()
    products = [own for op, own in calls.calls if 'mm' in op and own[-1].shape[-1] == cells]
    assert [own[0].shape[-2] for own in products] == [20]

    head.register_forward_hook(lambda *call: seen.append(len(call[2][1])))
    seen = []
    with pytest.warns(UserWarning, match='it has hooks'):
        head.last_outputs(*inputs)
    assert seen == [len(expected[1])]
