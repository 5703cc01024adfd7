"""The graph that export traces, run as it is, against the model and MMDetection's pipeline."""

import copy

import pytest
import torch
from mmengine import Config

from mmdet_asap.errors import InputError
from mmdet_asap.export.traceable import traceable
from mmdet_asap.measure.exported import build_exporter
from mmdet_asap.measure.nms.dense_heads import HEADS
from mmdet_asap.predict.exported import ExportedDetector
from tests.export import models
from tests.hosts.small_models import config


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


@pytest.mark.parametrize('kind', models.RESCORERS)
def test_a_rescorer(kind, tmp_path):
    cfg = copy.deepcopy(config('retinanet'))
    cfg.model.test_cfg.score_thr = 0.2  # so that images differ in their padding
    check(models.add_rescorer(cfg, kind, tmp_path / 'rescorer.pth'))


@pytest.mark.parametrize('floors', [0.5, [0.3, 0.9, 0.5, 1, 0.1]], ids=str)
def test_final_thresholds_with_no_rescorer(floors):
    cfg = models.with_masks('asap_faster_rcnn')
    cfg.default_hooks.asap = dict(type='mmdet_asap.ASAPHook', final_score_thr=floors)
    check(cfg)


def test_proposals_alone_or_from_a_dense_head_are_refused():
    cfg = copy.deepcopy(config('greedy_faster_rcnn'))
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
    cfg = Config(copy.deepcopy(config('greedy_faster_rcnn').to_dict()))
    cfg.merge_from_dict({f'model.{key}': value for key, value in changes.items()})
    if 'neck.conv_cfg' in changes:
        cfg.model.neck.norm_cfg = dict(type='BN')  # that layer takes no bias
    with pytest.raises(InputError, match=cause):
        build_exporter(cfg)
