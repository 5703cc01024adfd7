"""Small detectors of each kind that export covers, and what compares them with their graphs."""

import copy
import functools
from pathlib import Path

import mmdet
import numpy as np
import torch
from mmcv.transforms import Compose
from mmengine import Config
from mmengine.dataset import pseudo_collate

from mmdet_asap.analysis.agreement import agreement
from mmdet_asap.analysis.exported import rows_of
from mmdet_asap.analysis.heads import as_rows
from mmdet_asap.analysis.nms.dense_heads import HEADS
from mmdet_asap.cli.export import build_graph
from mmdet_asap.demo.scenes import draw_scene
from mmdet_asap.engine.checkpoints import read_checkpoint
from mmdet_asap.export.resizing import resize
from mmdet_asap.rescoring.base import build_network
from mmdet_asap.rescoring.rescorer import Rescorer
from tests.hosts.small_models import config

STOCK = Path(mmdet.__file__).parent / '.mim/configs'
RESCORERS = {
    'pairwise': dict(type='PairwiseRescorer'),
    'GRU': dict(type='ContextualRescorer', hidden_size=8, num_layers=2),
    'LSTM': dict(type='ContextualRescorer', rnn='LSTM', bidirectional=False, hidden_size=8),
    'linear': dict(type='ContextualRescorer', rnn=None, hidden_size=8),
}


def scenes():
    """In BGR: the traced shape twice, then others."""
    drawn = [draw_scene(5000 + number)[0][:, :, ::-1] for number in range(4)]
    return [*drawn[:2], resize(drawn[2].swapaxes(0, 1), (301, 177)), drawn[3][60:85]]


def with_masks(name, **mask_options):
    cfg = copy.deepcopy(config(name))
    cfg.model.roi_head.update(
        mask_roi_extractor=dict(
            type='SingleRoIExtractor',
            roi_layer=dict(type='RoIAlign', output_size=4, sampling_ratio=0),
            out_channels=32,
            featmap_strides=[4, 8],
            finest_scale=16,
        ),
        mask_head=dict(
            type='FCNMaskHead',
            num_convs=0,
            in_channels=32,
            conv_out_channels=8,
            num_classes=5,
            **mask_options,
        ),
    )
    cfg.model.test_cfg.rcnn.update(mask_thr_binary=0.45, max_per_img=20)
    cfg.model.test_cfg.rpn.max_per_img = 100
    return cfg


@functools.cache
def _stock_model(name):
    return Config.fromfile(STOCK / HEADS[name].config).model


def dense(name):
    """The stock head and test config, on the demo's backbone."""
    cfg, stock = copy.deepcopy(config('retinanet')), copy.deepcopy(_stock_model(name))
    head, width = stock.bbox_head, cfg.model.neck.out_channels
    levels = {'RTMDet': 3, 'YOLOX': 3, 'SSD': 6}.get(name, 5)
    head.update(num_classes=5, in_channels=(width,) * 6 if name == 'SSD' else width)
    if name != 'SSD':
        head.update(feat_channels=32, stacked_convs=1)
    cfg.model.neck.update(num_outs=levels, start_level=0, add_extra_convs='on_output')
    cfg.model.update(type='SingleStageDetector', train_cfg=None)
    cfg.model.bbox_head, cfg.model.test_cfg = head, stock.test_cfg
    cfg.model.test_cfg.update(nms_pre=200)
    if name == 'RetinaNet':  # whose scores start below its threshold
        cfg.model.test_cfg.score_thr = 0.005
    return cfg


def graph_of(cfg):
    """With the demo's weights where they fit, and lively ones elsewhere."""
    torch.manual_seed(0)
    graph = build_graph(cfg, exact_nms=False)
    known, own = read_checkpoint(cfg.test_checkpoint)['state_dict'], graph.model.state_dict()
    for key, weight in own.items():
        if key in known and known[key].shape == weight.shape:
            weight.copy_(known[key])
        elif weight.ndim > 1:
            torch.nn.init.kaiming_uniform_(weight, a=5**0.5)
    return graph


def add_rescorer(cfg, kind, path):
    torch.manual_seed(0)
    settings = dict(RESCORERS[kind], num_classes=5)
    network = build_network(settings)
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    names = dict(enumerate(cfg.metainfo.classes))
    Rescorer(network, settings, names, list(names), {}, keep_scores=False).save(path)
    kind = cfg.model.get('base_type', cfg.model.type)
    cfg.model.update(type='mmdet_asap.accelerated', base_type=kind, rescorer=str(path))
    return cfg


@torch.no_grad()
def predict(cfg, model, picture):
    """Through MMDetection's own pipeline."""
    steps = [s for s in cfg.test_dataloader.dataset.pipeline if 'Load' not in s['type']]
    size = picture.shape[:2]
    data = dict(img=np.ascontiguousarray(picture), img_id=0, img_path='', ori_shape=size)
    return model.test_step(pseudo_collate([Compose(steps)(data)]))[0].pred_instances


def assert_same(detector, cfg, model, pictures):
    total = 0
    for picture, found in zip(pictures, detector(pictures), strict=True):
        expected = predict(cfg, model, picture)
        # Scores are compared a hundred times as closely as boxes.
        ours, theirs = (
            torch.from_numpy(rows) * torch.tensor([1, 1, 1, 1, 100, 1])
            for rows in (rows_of(found), as_rows(expected))
        )
        assert len(ours) == len(theirs) and agreement(ours, theirs) >= 98
        assert (found.masks is not None) == ('masks' in expected)
        if found.masks is not None and len(ours):
            masks = expected.masks[torch.cdist(ours, theirs).argmin(1)].numpy()
            assert (found.masks != masks).sum() <= 1e-3 * masks.sum()
            assert 0 < masks.sum() < masks.size
        total += len(ours)
    assert total > 10
