"""RoI extractors and mask heads against MMDetection's."""

import copy
import pickle
from importlib import import_module

import pytest
import torch
from mmdet.models import SingleRoIExtractor
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import nn

from mmdet_asap.hosts.mmdet.table import accelerate_stages
from tests.models.stock_heads import CLASSES, build, extent_of, pyramid, rois
from tools.survey import gives_stock_results

STRIDES = [4, 8, 16, 32]
LAST = torch.channels_last


def extractor(kind='SingleRoIExtractor', layer=(), **changes):
    layer = {'type': 'RoIAlign', 'output_size': 7, **dict(layer)}
    return build(kind, roi_layer=layer, out_channels=8, **{'featmap_strides': STRIDES, **changes})


def mask_head(**changes):
    return build('FCNMaskHead', num_convs=0, in_channels=4, num_classes=CLASSES, **changes)


def twin(part, extent='whole'):
    ours = copy.deepcopy(part)
    assert [extent_of(outcome) for outcome in accelerate_stages(ours)] == [extent]
    return ours


def inputs():
    torch.manual_seed(0)
    boxes = rois(40)
    boxes[::2, 0] = 1
    boxes[::3, 3:] *= 5
    return pyramid(8, STRIDES), boxes


@pytest.fixture
def stock_calls(monkeypatch):
    """A list that grows with each call of mmcv's RoIAlign or MMDetection's pasting."""
    calls = []

    def count(owner, name):
        stock = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(name) or stock(*a, **k))

    # Compiled functions: we would stand back from a patched one of Python's.
    count(import_module('mmcv.ops.roi_align').ext_module, 'roi_align_forward')
    count(torch, 'grid_sampler')
    return calls


@pytest.mark.parametrize(
    ('arguments', 'extent'),
    [
        ({}, 'whole'),
        (dict(layer=dict(output_size=(3, 14), sampling_ratio=2, aligned=False)), 'whole'),
        (dict(finest_scale=20), 'whole'),
        (dict(featmap_strides=STRIDES[:1]), 'whole'),
        (dict(kind='GenericRoIExtractor'), 'layers'),
    ],
)
@pytest.mark.parametrize('factor', [None, 1.3])
@pytest.mark.parametrize('layout', [torch.contiguous_format, LAST])
def test_pooling_gives_stock_features(arguments, extent, factor, layout, stock_calls):
    stock, (maps, boxes) = extractor(**arguments), inputs()
    maps = maps[: stock.num_inputs]
    ours = twin(stock, extent)
    found = ours([level.contiguous(memory_format=layout) for level in maps], boxes, factor)
    assert not stock_calls and found.is_contiguous()
    torch.testing.assert_close(found, stock(maps, boxes, factor), rtol=0, atol=5e-5)
    assert stock_calls
    assert ours(maps, boxes[:0]).shape == (0, *found.shape[1:])


@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize('mode', ['avg', 'max'])
def test_rois_are_not_rounded_to_the_maps_type(dtype, mode):
    stock, (maps, boxes) = extractor(layer=dict(pool_mode=mode)), inputs()
    maps = [level.to(dtype, memory_format=LAST) for level in maps]
    found = twin(stock, 'whole' if mode == 'avg' else 'stock')(maps, boxes)
    wanted = stock([level.float().contiguous() for level in maps], boxes)
    assert found.dtype == dtype
    torch.testing.assert_close(found.float(), wanted, rtol=2**-8, atol=1e-4)


def test_gradients_come_from_mmcv_in_any_layout(stock_calls):
    stock, (maps, boxes) = extractor(), inputs()
    maps = [level.requires_grad_() for level in maps]
    pooled = twin(stock)([level.contiguous(memory_format=LAST) for level in maps], boxes)
    assert stock_calls
    found = torch.autograd.grad(pooled.square().sum(), maps)
    torch.testing.assert_close(found, torch.autograd.grad(stock(maps, boxes).square().sum(), maps))


def test_later_changes_take_effect():
    stock, (maps, boxes) = extractor(), inputs()
    ours = pickle.loads(pickle.dumps(twin(stock)))
    before = ours(maps, boxes)
    for part in (stock, ours):
        part.finest_scale = 10
    assert not torch.allclose(ours(maps, boxes), before)
    torch.testing.assert_close(ours(maps[:3], boxes), stock(maps[:3], boxes), rtol=0, atol=5e-5)
    for part in (stock, ours):
        part.roi_layers[1].pool_mode = 'max'
    with pytest.warns(UserWarning, match="pool_mode is 'max'"):
        assert torch.equal(ours(maps, boxes), stock(maps, boxes))


def test_own_levels_are_kept(stock_calls):
    class Coarsest(SingleRoIExtractor):
        def map_roi_levels(self, rois, num_levels):
            return torch.full((len(rois),), num_levels - 1)

    stock, (maps, boxes) = extractor(Coarsest), inputs()
    ours = copy.deepcopy(stock)
    (row,) = accelerate_stages(ours)
    assert extent_of(row) == 'layers' and 'Coarsest overrides map_roi_levels' in row.reason
    found = ours(maps, boxes)
    assert not stock_calls
    torch.testing.assert_close(found, stock(maps, boxes), rtol=0, atol=5e-5)


def test_other_layers_are_left_with_the_reason():
    (outcome,) = accelerate_stages(extractor(layer=dict(type='RoIPool')))
    assert not outcome.ours and 'it pools with RoIPool' in outcome.reason


def pasted(head, threshold=0.5, **options):
    torch.manual_seed(0)
    maps = torch.randn(9, 1 if head.class_agnostic else CLASSES, 14, 14)
    maps = maps.sigmoid() if options.get('activate_map') else maps
    results = InstanceData(bboxes=rois(9)[:, 1:].clone(), labels=torch.arange(9) % CLASSES)
    meta = dict(ori_shape=(65, 81), scale_factor=(1.87, 1.5))
    cfg = ConfigDict(mask_thr_binary=threshold)
    return head.predict_by_feat([maps], [results], [meta], cfg, **options)[0]


@pytest.mark.filterwarnings('ignore:To copy construct')
@pytest.mark.parametrize('class_agnostic', [False, True])
@pytest.mark.parametrize(
    'options', [{}, dict(rescale=True), dict(activate_map=True), dict(threshold=0.3)]
)
def test_masks_and_rescaled_boxes_are_stock(class_agnostic, options, stock_calls):
    stock = mask_head(class_agnostic=class_agnostic)
    found = pasted(twin(stock), **options)
    assert not stock_calls
    wanted = pasted(stock, **options)
    assert stock_calls and wanted.masks.any()
    torch.testing.assert_close(found.to_dict(), wanted.to_dict(), rtol=0, atol=0)


def test_soft_masks_come_from_stock():
    stock = mask_head()
    with pytest.warns(UserWarning, match='mask_thr_binary'):
        found = pasted(twin(stock), -1, rescale=True)
    torch.testing.assert_close(found.to_dict(), pasted(stock, -1, rescale=True).to_dict())
    owner = nn.Module()
    owner.head, owner.test_cfg = stock, ConfigDict(mask_thr_binary=-1)
    (row,) = accelerate_stages(owner)
    assert not row.ours and 'mask_thr_binary is -1' in row.reason


def test_the_surveys_check_notices_a_difference():
    stock, cfg = extractor(), ConfigDict(mask_thr_binary=0.5)
    assert gives_stock_results(twin(stock), stock, cfg)
    assert not gives_stock_results(stock, stock, cfg)  # it misreads channels-last maps
    assert gives_stock_results(twin(mask_head()), mask_head(), cfg)
    other = mask_head()
    other.predict_by_feat = lambda maps, *rest, **options: mask_head().predict_by_feat(
        [maps[0].flip(2)], *rest, **options
    )
    assert not gives_stock_results(other, mask_head(), cfg)


@torch.no_grad()
def test_hooks_on_an_extractors_layers_are_called(stock_calls):
    stock, seen = extractor(), []
    stock.roi_layers[0].register_forward_hook(lambda layer, given, pooled: seen.append(pooled))
    twin(stock, 'layers')(*inputs())
    assert len(seen) == 1 and not stock_calls
    stock(*inputs())
    torch.testing.assert_close(*seen)
