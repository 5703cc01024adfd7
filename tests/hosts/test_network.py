"""`network=` on whole detectors."""

import copy
import io
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from mmdet.models import CascadeRoIHead
from mmdet.registry import MODELS
from mmengine import Config
from mmengine.structures import InstanceData

from mmdet_asap import accelerate, explain
from mmdet_asap.hosts.mmdet.layers import _raw_outputs
from mmdet_asap.layers import bf16, fp32, tensors
from mmdet_asap.measure.fps.compare import network_steps
from mmdet_asap.ops.runtime.toolchain import instruction_set
from tests.hosts.small_models import (
    PRECISIONS,
    TYPES,
    Calls,
    assert_close,
    assert_same,
    config,
    detect,
    needs_bf16,
    scene,
    trained,
)

DETECTORS = ['greedy_faster_rcnn', 'greedy_cascade_rcnn', 'retinanet']
each_precision = pytest.mark.parametrize('precision', PRECISIONS)


def variant(**changes):
    """The demo's RetinaNet with other parts, untrained."""
    cfg = Config({'model': config('retinanet').model})
    cfg.merge_from_dict({'model': changes})
    torch.manual_seed(0)
    return MODELS.build({**cfg.model, '_scope_': 'mmdet'}).eval()


def train_a_step(model):
    data = scene()
    boxes = torch.tensor([[20.0, 30, 70, 90], [100, 50, 140, 80]])
    data['data_samples'][0].gt_instances = InstanceData(bboxes=boxes, labels=torch.tensor([0, 3]))
    torch.manual_seed(0)
    losses = model.train()(**model.data_preprocessor(data, True), mode='loss')
    model.parse_losses(losses)[0].backward()
    torch.optim.SGD(model.parameters(), lr=1e-4).step()
    model.zero_grad()
    model.eval()


def assert_same_state(model, other):
    state, expected = model.state_dict(), other.state_dict()
    assert list(state) == list(expected)
    for key, value in state.items():
        assert (value.dtype, value.stride()) == (expected[key].dtype, expected[key].stride())
        assert value.equal(expected[key]), key


@each_precision
@pytest.mark.parametrize('name', DETECTORS)
def test_detections_and_checkpoints_are_stocks(name, precision):
    stock, model = trained(name), accelerate(trained(name), network=precision)
    with Calls() as calls:
        found = detect(model)
    assert_close(found, detect(stock), precision)
    assert_same_state(model, stock)

    assert not calls.inputs('batch_norm')
    maps = calls.inputs('_convolution_pointwise') + calls.inputs('winograd')
    assert sum(x.dtype == TYPES[precision] for x in maps) > 20
    assert all(x.is_contiguous(memory_format=torch.channels_last) for x in maps[1:])


@needs_bf16
@pytest.mark.parametrize('name', DETECTORS)
def test_only_maps_are_in_bf16(name):
    with Calls() as calls:
        detect(accelerate(trained(name), network='bf16'))
    ours = [(op, given) for op, given in calls.calls if op.startswith('mmdet_asap')]
    assert any(x.dim() == 4 for op, given in ours if 'roi_align' not in op for x in given)
    for op, given in ours:
        lowered = {x.dim() for x in given if x.dtype == torch.bfloat16}
        assert lowered == ({4} if 'roi_align' in op else set()), op
    for word in ('softmax', 'sigmoid', 'aten.exp', 'clamp'):
        assert torch.bfloat16 not in {x.dtype for x in calls.inputs(word)}


@needs_bf16
def test_a_head_that_computes_boxes_itself_does_so_in_fp32():
    head = dict(_delete_=True, type='FCOSHead', num_classes=5, in_channels=48, feat_channels=32)
    model = variant(bbox_head=dict(head, stacked_convs=1, strides=[4, 8, 16]), train_cfg=None)
    image = torch.randn(1, 3, 64, 96)
    with torch.no_grad():
        expected = model(image)
        with Calls() as calls:
            outputs = accelerate(model, network='bf16')(image)
    torch.testing.assert_close(outputs, expected, atol=0.05, rtol=0.05)
    maps = calls.inputs('_convolution_pointwise') + calls.inputs('winograd')
    in_fp32 = [x for x in maps if x.dtype == torch.float32]
    assert len(in_fp32) == 3 * 3  # each level's classes, distances and centerness
    assert {x.dtype for x in calls.inputs('aten.exp')} == {torch.float32}


@each_precision
def test_weights_that_are_loaded_or_changed_later_take_effect(precision):
    def through_data(model):  # as mmengine's EMA writes, unseen by version counters
        model.backbone.conv1.weight.data.copy_(model.backbone.conv1.weight.flip(1))

    changes = [
        through_data,
        lambda model: model.backbone.layer1[0].bn2.running_var.data.mul_(2),
        lambda model: setattr(model.backbone.bn1, 'eps', 0.1),
        lambda model: model.neck.fpn_convs[0].conv.bias.data.add_(0.1),
        lambda model: model.load_state_dict(trained().state_dict()),
    ]
    model, stock = accelerate(trained(), network=precision), trained()
    before = detect(model)
    for change in changes:
        change(model), change(stock)
        found = detect(model)
        assert not found.scores.equal(before.scores)
        assert_same(found, detect(accelerate(copy.deepcopy(stock), network=precision)))
        before = found


@each_precision
def test_training_after_a_validation_is_stocks(precision):
    stock, model = trained(), accelerate(trained(), network=precision)
    with torch.inference_mode():
        detect(model)
    assert '_asap_packed' in vars(model.backbone)
    train_a_step(model), train_a_step(accelerate(stock))
    assert '_asap_packed' not in vars(model.backbone)
    assert_same_state(model, stock)
    assert_same(detect(model), detect(accelerate(stock, network=precision)))


@each_precision
def test_copies_and_pickles_stay_fast_and_hold_no_cache(precision):
    model = accelerate(trained(), network=precision)
    size = len(pickle.dumps(model))
    expected = detect(model)
    assert len(pickle.dumps(model)) < size + 1000
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(model), loaded):
        with Calls() as calls:
            assert_same(detect(twin), expected)
        assert not calls.inputs('batch_norm')


@needs_bf16
def test_a_second_call_changes_only_the_precision():
    model = accelerate(trained(), network='bf16')
    classes, expected = [type(module) for module in model.modules()], detect(model)
    for setting in ('bf16', None):
        assert_same(detect(accelerate(model, network=setting)), expected)
    accelerate(model, network='fp32')
    assert [type(module) for module in model.modules()] == classes
    assert_same(detect(model), detect(accelerate(trained(), network='fp32')))


@each_precision
def test_large_maps_and_pooled_rois_lie_on_huge_pages(precision, monkeypatch):
    model = accelerate(trained('greedy_cascade_rcnn'), network=precision)
    expected = detect(model)
    monkeypatch.setattr(tensors, '_LARGE', 1)
    with Calls() as calls:
        assert_close(detect(model), expected, precision)
    assert len(calls.inputs('roi_align_into')) == 3


@torch.no_grad()
def test_an_extractor_pools_into_its_last_result_once_that_is_dropped(monkeypatch):
    monkeypatch.setattr(tensors, '_LARGE', 1)
    extractor = accelerate(trained()).roi_head.bbox_roi_extractor
    maps = [torch.randn(1, extractor.out_channels, 16, 16)] * extractor.num_inputs
    rois = torch.tensor([[0.0, 1, 1, 30, 40]])
    first = extractor(maps, rois)
    expected, second = first.clone(), extractor(maps, rois / 2)
    assert first.equal(expected) and not second.equal(expected)
    address = second.data_ptr()
    del second
    assert extractor(maps, rois).data_ptr() == address


@pytest.fixture
def lines(monkeypatch):
    lines = []
    monkeypatch.setattr(
        'mmdet_asap.acceleration.log', lambda *a, **k: lines.append((*a, *k.values()))
    )
    return lines


def test_a_cpu_without_bf16_says_so_and_uses_fp32(monkeypatch, lines):
    monkeypatch.setattr(bf16, 'has_bf16', lambda device: False)
    model = accelerate(trained(), network='bf16')
    assert lines[-1] == ("network='bf16': this cpu has no bf16, so it uses fp32", True)
    assert any('15 of 15 batch norms folded) of backbone' in line for line, _ in lines)
    assert_same(detect(model), detect(accelerate(trained(), network='fp32')))


@pytest.mark.parametrize('precision', TYPES)
def test_a_torch_with_the_unsound_onednn_says_so_and_runs_stock_layers(
    precision, monkeypatch, lines
):
    monkeypatch.setattr(fp32, '_IS_SOUND', False)
    model = accelerate(trained('greedy_cascade_rcnn'))
    expected = detect(model)
    accelerate(model, network=precision)
    line, warns = lines[-1]
    assert warns and 'LRU_CACHE_CAPACITY=1' in line
    with Calls() as calls:
        assert_same(detect(model), expected)
    maps = calls.inputs('conv')
    assert len(maps) > 20 and all(x.is_contiguous() for x in maps)
    assert not calls.inputs('mkldnn')
    steps, (note,) = network_steps([precision], torch.device('cpu'))
    assert not steps and 'LRU_CACHE_CAPACITY=1' in note


@needs_bf16
@pytest.mark.parametrize(('flags', 'has'), [('avx512f avx512bw', False), ('avx512_bf16', True)])
def test_emulated_bf16_does_not_count(flags, has, monkeypatch):
    monkeypatch.setattr(bf16.Path, 'read_text', lambda path: f'flags : {flags}')
    assert bf16.has_bf16.__wrapped__('cpu') is has


def test_initial_weights_are_stocks():
    models = variant(), accelerate(variant(), network='bf16')
    for model in models:
        torch.manual_seed(0)
        model.init_weights()
    assert_same_state(*models)


@needs_bf16
def test_a_caller_of_extract_feat_gets_ordinary_maps():
    with torch.no_grad():
        maps = accelerate(trained(), network='bf16').extract_feat(torch.randn(1, 3, 64, 64))
    assert all(x.dtype == torch.float32 and x.is_contiguous() for x in maps)


@needs_bf16
@pytest.mark.filterwarnings('ignore::DeprecationWarning')
def test_one_part_can_be_traced_on_the_maps_of_the_part_before():
    model = accelerate(trained(), network='bf16')
    with torch.no_grad():
        maps = model.backbone(torch.randn(1, 3, 64, 64))
        traced = torch.jit.trace(model.neck, (maps,), check_trace=False)
        torch.testing.assert_close(traced(maps), trained().neck(maps))


@needs_bf16
def test_a_head_whose_forward_was_replaced_gets_ordinary_maps():
    model, seen = trained(), []
    stock_forward = model.rpn_head.forward
    model.rpn_head.forward = lambda maps: seen.extend(maps) or stock_forward(maps)
    assert len(detect(accelerate(model, network='bf16')))
    assert seen and all(x.dtype == torch.float32 and x.is_contiguous() for x in seen)


@each_precision
@pytest.mark.parametrize('path', ['backbone', 'neck', 'rpn_head', 'roi_head.bbox_roi_extractor'])
def test_a_hook_on_a_part_gets_ordinary_maps(path, precision):
    model, seen = accelerate(trained(), network=precision), []
    detect(model)
    model.get_submodule(path).register_forward_hook(
        lambda _, *maps: seen.extend(tensors.floats(maps))
    )
    assert_close(detect(model), detect(trained()), precision)
    assert seen and all(x.dtype == torch.float32 and x.is_contiguous() for x in seen)


@each_precision
def test_inside_a_prediction_the_pyramid_is_never_converted(precision, monkeypatch):
    model, shapes = accelerate(trained('greedy_cascade_rcnn'), network=precision), []
    monkeypatch.setattr('mmdet_asap.hosts.layers.contiguous', lambda x, _: shapes.append(x.shape))
    assert len(detect(model)) and not shapes


@each_precision
def test_a_users_method_that_reads_the_pyramid_gets_ordinary_maps(precision):
    class Mine(CascadeRoIHead):
        def _refine_roi(self, x, *args, **kwargs):
            seen.extend(x)
            return super()._refine_roi(x, *args, **kwargs)

    model, seen = trained('greedy_cascade_rcnn'), []
    model.roi_head.__class__ = Mine
    assert len(detect(accelerate(model, network=precision)))
    assert seen and all(x.dtype == torch.float32 and x.is_contiguous() for x in seen)


@torch.no_grad()
def test_on_trained_weights_each_map_is_within_1e_4_of_fp64():
    model = accelerate(trained(), network='fp32')
    image = model.data_preprocessor(scene())['inputs']
    with Calls() as calls:
        maps = model.extract_feat(image)
    assert calls.inputs('winograd') or instruction_set() == 'portable'
    for own, exact in zip(maps, trained().double().extract_feat(image.double()), strict=True):
        assert (own - exact).abs().max() < 1e-4 * exact.abs().max()


@torch.no_grad()
def test_on_a_device_the_pyramid_is_made_contiguous_once():
    model = accelerate(trained('greedy_cascade_rcnn'), network='fp32').to('meta')
    assert list(_raw_outputs(model)) == [model.backbone]  # so the neck converts, and no later part


@each_precision
def test_a_nan_weight_gives_no_detection_as_in_stock(precision):
    for model in trained('retinanet'), accelerate(trained('retinanet'), network=precision):
        assert len(detect(model))
        model.backbone.layer1[0].conv1.weight.data[0, 0, 0, 0] = torch.nan
        assert not len(detect(model))


@needs_bf16
def test_a_frozen_part_without_gradients_trains_as_in_stock(monkeypatch):
    models = accelerate(trained()), accelerate(trained(), network='bf16')
    for model in models:
        monkeypatch.setattr(model.backbone, 'train', lambda mode: None)
        model.backbone.forward = torch.no_grad()(model.backbone.forward)
        train_a_step(model)
    assert_same_state(*models)


@each_precision
@pytest.mark.parametrize('name', ['greedy_cascade_rcnn', 'retinanet'])
def test_threads_share_a_model(name, precision):
    def rows(model, shift):
        data = scene()
        data['inputs'] = [data['inputs'][0].roll(17 * shift, 2)]
        with torch.no_grad():
            found = model.test_step(data)[0].pred_instances
        return torch.column_stack([found.bboxes, found.scores])

    alone, shared = (accelerate(trained(name), network=precision) for _ in range(2))
    expected = [rows(alone, shift) for shift in range(8)]
    with ThreadPoolExecutor(4) as pool:  # they race to pack it, too
        found = list(pool.map(partial(rows, shared), range(8)))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_explain_has_a_row_for_each_part_and_changes_nothing():
    model = trained()
    model.neck.fpn_convs[0].register_forward_hook(lambda *given: None)
    kinds, rows = list(map(type, model.modules())), explain(model)
    assert list(map(type, model.modules())) == kinds and not any(row.is_applied for row in rows)
    assert 'proposals, once accelerated' in str(rows) and "Pass network='fp32'" in str(rows)
    rows = {(row.path, row.stage): row for row in explain(accelerate(model, network='fp32'))}
    assert all(row.is_applied for row in rows.values())
    assert rows['backbone', 'layers'].ours == 'layers (fp32, 15 of 15 batch norms folded)'
    assert 'neck.fpn_convs.0 runs as in stock: it has hooks' in rows['neck', 'layers'].reason


def test_a_pickle_names_one_function_of_ours():
    data = pickle.dumps(accelerate(trained(), gamma=0.3, network='fp32'), 2)
    assert set(re.findall(rb'cmmdet_asap.*\n.*', data)) == {b'cmmdet_asap\n_new_module'}


def test_hooks_on_layers_see_stocks_values():
    def watch(model):
        seen = []
        for layer in (model.backbone.bn1, model.backbone.layer1[0], model.neck.lateral_convs[0]):
            layer.register_forward_hook(lambda layer, inputs, output: seen.append(output))
        detect(model)
        return seen

    ours = watch(accelerate(trained(), network='fp32'))
    assert len(ours) == 3
    torch.testing.assert_close(ours, watch(trained()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize('scaling', [{}, dict(mean=None, std=None)])
@pytest.mark.parametrize('swaps', [False, True])
@pytest.mark.parametrize('dtype', [torch.uint8, torch.float32])
def test_images_are_prepared_exactly_as_in_stock(dtype, swaps, scaling):
    options = dict(bgr_to_rgb=swaps, pad_value=3, **scaling)
    stock, model = variant(data_preprocessor=options), variant(data_preprocessor=options)
    accelerate(model, network='fp32')
    images = [torch.randint(256, (3, *size)).to(dtype) for size in ((40, 64), (70, 33))]
    data = {'inputs': images}
    with Calls() as calls:
        batch = model.data_preprocessor(data)
    assert not calls.inputs('stack')
    torch.testing.assert_close(batch, stock.data_preprocessor(data), atol=0, rtol=0)
