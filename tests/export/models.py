"""Small detectors of each kind that export covers, and what compares them with their graphs."""

import copy
import functools
from importlib.util import find_spec
from pathlib import Path

import cv2
import mmdet
import numpy as np
import pytest
import torch
from mmcv.transforms import Compose
from mmengine import Config
from mmengine.dataset import pseudo_collate

from mmdet_asap.demo.scenes import draw_scene
from mmdet_asap.engine.checkpoints import read_checkpoint
from mmdet_asap.export.check import rows_of
from mmdet_asap.measure.exported import build_exporter
from mmdet_asap.measure.heads import detections_of
from mmdet_asap.measure.nms.dense_heads import HEADS
from mmdet_asap.predict.masks import fit_masks
from mmdet_asap.predict.resizing import resize
from mmdet_asap.rescoring.base import build_network
from mmdet_asap.rescoring.rescorer import Rescorer
from tests.hosts.small_models import config
from tests.models import mask_models
from tests.models.transformers import small_config

STOCK = Path(mmdet.__file__).parent / '.mim/configs'
RUNTIMES = [
    pytest.param(name, marks=pytest.mark.skipif(not find_spec(name), reason=f'needs {name}'))
    for name in ('torch', 'onnxruntime', 'openvino')
]
TINY_RESNET = dict(type='ResNet', depth=18, base_channels=4, stem_channels=4)
MASK_MODELS = dict(RTMDet='rtmdet_ins', SOLOv2='solov2', Mask2Former='mask2former')
MODERN = 'detr', 'deformable', 'two_stage', 'dino', 'swin', *MASK_MODELS.values()
RESCORERS = {
    'pairwise': dict(type='PairwiseRescorer'),
    'GRU': dict(type='ContextualRescorer', hidden_size=8, num_layers=2),
    'LSTM': dict(type='ContextualRescorer', rnn='LSTM', bidirectional=False, hidden_size=8),
    'linear': dict(type='ContextualRescorer', rnn=None, hidden_size=8),
}


def scenes():
    """In BGR: the traced shape twice, then others."""
    drawn = [draw_scene(5000 + number)[0][:, :, ::-1] for number in range(4)]
    return [*drawn[:2], resize(drawn[2].swapaxes(0, 1), (301, 177)), drawn[3][56:84]]


def scene_files(folder):
    paths = [folder / f'scene_{number}.png' for number in range(4)]
    assert all(map(cv2.imwrite, paths, scenes()))
    return paths


def with_masks(name, **mask_options):
    cfg = config(name)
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
    cfg, stock = config('retinanet'), copy.deepcopy(_stock_model(name))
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


def modern(name):
    """A small transformer or mask model, or Swin under a RetinaNet, with the demo's data."""
    if name == 'swin':
        cfg = dense('RetinaNet')
        sizes = dict(embed_dims=16, depths=(2, 1), num_heads=(2, 1), strides=(8, 2))
        cfg.model.backbone = dict(type='SwinTransformer', patch_size=8, out_indices=(0, 1), **sizes)
        cfg.model.neck.in_channels, cfg.model.data_preprocessor.pad_size_divisor = [16, 32], 1
        return cfg
    cfg = config('retinanet')
    if name in mask_models.CONFIGS:
        own, cfg.model.neck.start_level = mask_models.CONFIGS[name]
        del cfg.model['bbox_head'], cfg.model['train_cfg'], cfg.model['test_cfg']
        cfg.model.update(copy.deepcopy(own))
        cfg.model.backbone = TINY_RESNET
        cfg.model.neck.update(
            in_channels=[4, 8, 16, 32], out_channels=16, add_extra_convs=False, num_outs=5
        )
        return cfg
    cfg.model = small_config(name)
    if name == 'mask2former':  # as in its stock pipeline
        cfg.test_dataloader.dataset.pipeline[0]['to_float32'] = True
        cfg.model.test_cfg.update(instance_on=True, panoptic_on=False, max_per_image=12)
    return cfg


def exporter_of(cfg, size=None):
    """With the demo's weights where they fit, and lively ones elsewhere."""
    torch.manual_seed(0)
    exporter = build_exporter(cfg, size)
    exporter.name_classes({})
    if cfg.model.type in MASK_MODELS:
        exporter.graph.model.load_state_dict(
            mask_models.small(MASK_MODELS[cfg.model.type]).state_dict()
        )
        return exporter
    known = read_checkpoint(cfg.test_checkpoint)['state_dict']
    for key, weight in exporter.graph.model.state_dict().items():
        if key in known and known[key].shape == weight.shape:
            weight.copy_(known[key])
        elif weight.ndim > 1 and weight.is_floating_point():
            torch.nn.init.kaiming_uniform_(weight, a=5**0.5)
    return exporter


def save(cfg, model, folder):
    """The paths of a config and a checkpoint, for the commands."""
    (folder / 'config.py').write_text('\n'.join(f'{k} = {v!r}' for k, v in cfg.to_dict().items()))
    torch.save(dict(state_dict=model.state_dict()), folder / 'w.pth')
    return str(folder / 'config.py'), str(folder / 'w.pth')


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
    size, loader = picture.shape[:2], cfg.test_dataloader.dataset.pipeline[0]
    if loader.get('color_type') == 'grayscale':
        picture = cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY)
    picture = picture.astype('f') if loader.get('to_float32') else picture
    data = dict(img=np.ascontiguousarray(picture), img_id=0, img_path='', ori_shape=size)
    return model.test_step(pseudo_collate([Compose(steps)(data)]))[0].pred_instances


def assert_same(detector, cfg, model, pictures):
    total = 0
    for picture, found in zip(pictures, detector(pictures), strict=True):
        expected = predict(cfg, model, picture)
        ours, theirs = rows_of(found), detections_of(expected).rows
        assert len(ours) == len(theirs) and (found.masks is not None) == ('masks' in expected)
        if not len(ours):
            continue
        # In units of what rounding may change: pixels, scores, and no label.
        units = torch.tensor([0.01, 0.01, 0.01, 0.01, 3e-4, 0.1])
        errors = torch.cdist(*(torch.from_numpy(own) / units for own in (ours, theirs)), p=np.inf)
        assert errors.amin(0).max() < 1 and errors.amin(1).max() < 1
        if found.masks is not None:
            masks = fit_masks(expected.masks[errors.argmin(1)].numpy(), picture.shape[:2])
            assert (found.masks != masks).sum((1, 2)).max() <= 1
            assert 0 < masks.sum() < masks.size
        total += len(ours)
    assert total > 10
