"""The graph that export traces, run as it is, against the model and MMDetection's pipeline."""

import numpy as np
import pytest
import torch
from mmengine import Config

from mmdet_asap.errors import InputError
from mmdet_asap.export.check import _LogitNoise
from mmdet_asap.export.detr_forms import _encoder_proposals, _mask_of
from mmdet_asap.export.traceable import traceable
from mmdet_asap.export.writing import on_head_outputs, trace
from mmdet_asap.hosts.rle import as_rle
from mmdet_asap.layers.tokens import as_tokens
from mmdet_asap.measure.exported import build_exporter
from mmdet_asap.measure.nms.dense_heads import HEADS
from mmdet_asap.predict.exported import ExportedDetector
from mmdet_asap.predict.metadata import INPUTS, Metadata
from mmdet_asap.predict.pt2 import call
from mmdet_asap.predict.resizing import ResizeRule
from mmdet_asap.predict.runtimes import ONNXRuntimeSession, OpenVINOSession
from tests.export import models
from tests.hosts.small_models import Calls, config


class Untraced:
    def __init__(self, cfg):
        exporter = models.exporter_of(cfg)
        self.graph, self.metadata = exporter.graph, exporter.metadata

    @torch.no_grad()
    def run(self, *inputs):
        with traceable(self.graph.model):
            return [output.numpy() for output in self.graph(*map(torch.from_numpy, inputs))]


def check(cfg):
    runtime = Untraced(cfg)
    models.assert_same(ExportedDetector('', runtime), cfg, runtime.graph.model, models.scenes())


@pytest.mark.parametrize('name', ['asap_faster_rcnn', 'greedy_cascade_rcnn'])
def test_two_stages_with_and_without_masks(name):
    check(config(name))
    check(models.with_masks(name, class_agnostic='faster' in name))


@pytest.mark.parametrize('name', HEADS)
def test_a_dense_head(name):
    check(models.dense(name))


@pytest.mark.parametrize('name', models.MODERN)
def test_a_transformer_or_whole_masks(name):
    check(models.modern(name))


@pytest.mark.parametrize('name', ['detr', 'two_stage'])
def test_a_transformer_ignores_the_padding_of_a_picture(name):
    cfg = models.modern(name)
    cfg.model.data_preprocessor.pad_size_divisor = 96
    check(cfg)


@pytest.mark.skipif(torch.__version__ < '2.10', reason='export needs torch 2.10')
def test_swin_and_deformable_attention_are_traced_for_any_size_and_batch():
    cfg = models.modern('deformable')
    cfg.model.update(backbone=None, num_feature_levels=2)
    cfg.model.backbone = dict(models.modern('swin').model.backbone, strides=(16, 2), patch_size=16)
    cfg.model.neck.update(in_channels=[16, 32], num_outs=2)
    cfg.model.encoder.num_layers = cfg.model.decoder.num_layers = 1
    cfg.model.encoder.layer_cfg.self_attn_cfg.num_levels = 2
    cfg.model.decoder.layer_cfg.cross_attn_cfg.num_levels = 2
    runtime = Untraced(cfg)
    model, runtime.graph = runtime.graph.model, trace(runtime.graph, runtime.metadata).module()
    runtime.run = lambda *inputs: call(runtime.graph, inputs)
    with Calls() as calls:
        ExportedDetector('', runtime)(models.scenes()[:1])
    assert len(calls.inputs('deformable_attention')) == 2
    models.assert_same(ExportedDetector('', runtime), cfg, model, models.scenes())


@pytest.mark.skipif(torch.__version__ < '2.10', reason='export needs torch 2.10')
def test_a_recurrent_rescorer_is_traced_for_any_batch(tmp_path):
    cfg = models.add_rescorer(config('retinanet'), 'GRU', tmp_path / 'rescorer.pth')
    cfg.model.test_cfg.max_per_img = 10
    runtime = Untraced(cfg)
    model, runtime.graph = runtime.graph.model, trace(runtime.graph, runtime.metadata).module()
    runtime.run = lambda *inputs: call(runtime.graph, inputs)
    models.assert_same(ExportedDetector('', runtime), cfg, model, models.scenes())


@pytest.mark.filterwarnings('error:mmdet_asap runs')
def test_the_check_gets_mask2formers_maps_and_leaves_it_its_fast_decoder():
    runtime = Untraced(models.modern('mask2former'))
    noise, head = _LogitNoise(np.random.default_rng(0), 1, True), runtime.graph.model.panoptic_head
    with on_head_outputs(runtime.graph.model, noise):
        assert len(ExportedDetector('', runtime)(models.scenes()[:1])[0].masks) == 12
    assert len(noise.maps) == 1 + head.pixel_decoder.num_outs
    assert not any(offset.any() for offset in noise.offsets)


@pytest.mark.parametrize('runtime', models.RUNTIMES[1:])
def test_a_runtime_masks_the_cells_that_stock_masks(runtime, tmp_path):
    """On sides of 50 and 41 cells, quotients that should be 0.99 and 16 decide."""
    pytest.importorskip('onnxscript')
    model = models.exporter_of(models.modern('two_stage')).graph.model

    class Proposals(torch.nn.Module):
        def forward(self, maps, padding):
            mask = _mask_of(maps, padding).flatten(1)
            return _encoder_proposals(model, as_tokens(maps), mask, [maps.shape[2:]])[1]

    maps, padding = torch.randn(2, 256, 41, 50), torch.zeros(2, 656, 800, dtype=torch.bool)
    padding[1, 320:] = True
    mask = torch.nn.functional.interpolate(padding[None].float(), (41, 50))[0].bool().flatten(1)
    expected = model.gen_encoder_output_proposals(as_tokens(maps), mask, torch.tensor([[41, 50]]))
    any_size = torch.export.Dim.AUTO
    shapes = {2: any_size, 3: any_size}, {1: any_size, 2: any_size}
    path, names = str(tmp_path / 'proposals.onnx'), dict(input_names=INPUTS[:2], verbose=False)
    with torch.no_grad():
        torch.onnx.export(Proposals().eval(), (maps, padding), path, dynamic_shapes=shapes, **names)
    kind = OpenVINOSession if runtime == 'openvino' else ONNXRuntimeSession
    (found,) = kind(path, Metadata([], ResizeRule(None, 'stretch')), 1).run(
        maps.numpy(), padding.numpy()
    )
    torch.testing.assert_close(torch.from_numpy(found), expected[1], atol=1e-4, rtol=0)


def test_a_grey_model_behind_a_scale_factor():
    cfg = config('retinanet')
    cfg.model.backbone.in_channels, cfg.model.test_cfg.score_thr = 1, 0.001
    cfg.model.data_preprocessor.update(mean=[120], std=[60], bgr_to_rgb=False)
    steps = cfg.test_dataloader.dataset.pipeline
    steps[0]['color_type'], steps[1] = 'grayscale', dict(type='Resize', scale_factor=0.8)
    check(cfg)


@pytest.mark.parametrize('name', models.MASK_MODELS.values())
def test_whole_masks_as_rle(name):
    detector, scene = ExportedDetector('', Untraced(models.modern(name))), models.scenes()[2]
    (pixels,), (encoded,) = detector([scene]), detector([scene], rle=True)
    assert pixels.masks.any() and encoded.masks == as_rle(torch.from_numpy(pixels.masks))


def test_mask2former_needs_instances_and_no_final_step():
    cfg = models.modern('mask2former')
    cfg.default_hooks.asap = dict(type='mmdet_asap.ASAPHook', final_score_thr=0.3)
    with pytest.raises(InputError, match='cannot hold a rescorer or final_score_thr'):
        build_exporter(cfg)
    cfg.model.test_cfg.instance_on = False
    with pytest.raises(InputError, match='Set instance_on=True'):
        build_exporter(cfg)


@pytest.mark.parametrize('kind', models.RESCORERS)
def test_a_rescorer(kind, tmp_path):
    cfg = config('retinanet')
    cfg.model.test_cfg.score_thr = 0.2  # so that images differ in their padding
    check(models.add_rescorer(cfg, kind, tmp_path / 'rescorer.pth'))


@pytest.mark.parametrize('floors', [0.5, [0.3, 0.9, 0.5, 1, 0.1]], ids=str)
def test_final_thresholds_with_no_rescorer(floors):
    cfg = models.with_masks('asap_faster_rcnn')
    cfg.default_hooks.asap = dict(type='mmdet_asap.ASAPHook', final_score_thr=floors)
    check(cfg)


def test_thresholds_by_name_follow_the_checkpoints_classes(tmp_path):
    cfg = config('retinanet')
    floors = dict(zip('abcde', (0.1, 0.2, 0.3, 0.4, 0.5), strict=True))
    cfg.default_hooks.asap = dict(type='mmdet_asap.ASAPHook', final_score_thr=floors)
    exporter, meta = build_exporter(cfg), dict(dataset_meta=dict(classes=list('edcba')))
    torch.save(dict(state_dict=exporter.graph.model.state_dict(), meta=meta), tmp_path / 'w.pth')
    exporter.load_weights(str(tmp_path / 'w.pth'))
    assert exporter.metadata.final_score_thr == pytest.approx([0.5, 0.4, 0.3, 0.2, 0.1])


def test_proposals_alone_or_from_a_dense_head_are_refused():
    cfg = config('greedy_faster_rcnn')
    rpn, cfg.model.rpn_head = cfg.model.rpn_head, dict(type='RetinaHead', in_channels=32)
    cfg.model.rpn_head.update(num_classes=1, stacked_convs=0)
    with pytest.raises(InputError, match='proposals come from a RetinaHead'):
        build_exporter(cfg)
    del cfg.model['roi_head']
    cfg.model.type, cfg.model.rpn_head = 'RPN', rpn
    with pytest.raises(InputError, match='proposals alone'):
        build_exporter(cfg)


def test_a_rescorer_needs_a_limit(tmp_path):
    cfg = models.add_rescorer(models.dense('YOLOX'), 'pairwise', tmp_path / 'rescorer.pth')
    with pytest.raises(InputError, match='has no max_per_img'):
        build_exporter(cfg)


@pytest.mark.parametrize(
    ('changes', 'cause'),
    [
        ({'roi_head.type': 'DoubleHeadRoIHead', 'roi_head.reg_roi_scale_factor': 1.3}, 'DoubleH'),
        ({'roi_head.bbox_roi_extractor.type': 'GenericRoIExtractor'}, 'GenericRoIExtractor'),
        ({'roi_head.bbox_roi_extractor.roi_layer.pool_mode': 'max'}, 'SingleRoIExtractor'),
        ({'roi_head.bbox_head.bbox_coder.add_ctr_clamp': True}, 'no op decodes its Delta'),
        ({'neck.conv_cfg': dict(type='DCN')}, "uses mmcv's ops"),
        ({'type': 'mmdet_asap.two_scale', 'detector_type': 'FasterRCNN'}, 'two_scale'),
        ({'test_cfg.rcnn.nms.merge': True}, 'overlap or merge'),
        ({'rpn_head': None}, 'has no RPN'),
    ],
)
def test_another_model_is_refused_by_name(changes, cause):
    cfg = Config(config('greedy_faster_rcnn').to_dict())
    cfg.merge_from_dict({f'model.{key}': value for key, value in changes.items()})
    if 'neck.conv_cfg' in changes:
        cfg.model.neck.norm_cfg = dict(type='BN')  # that layer takes no bias
    with pytest.raises(InputError, match=cause):
        build_exporter(cfg)
