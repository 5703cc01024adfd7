"""The demo's detectors as `Detector`s, which the tests share."""

import functools

import cv2
import numpy as np
import torch
from mmengine import DefaultScope

from mmdet_asap import Detector
from mmdet_asap.demo.scenes import draw_scene
from mmdet_asap.engine.checkpoints import read_checkpoint
from mmdet_asap.engine.models import build_model
from tests.export.models import with_masks
from tests.hosts.small_models import config


def scene(number=0):
    return draw_scene(5000 + number)[0][:, :, ::-1].copy()


@functools.cache
def retinanet():
    return Detector(config('retinanet'))


@functools.cache
def _mask_rcnn():
    torch.manual_seed(0)
    cfg = with_masks('greedy_faster_rcnn')
    cfg.model.test_cfg.rcnn.mask_thr_binary = 0.5
    with DefaultScope.overwrite_default_scope('mmdet'):
        model = build_model(cfg)
    model.load_state_dict(read_checkpoint(cfg.test_checkpoint)['state_dict'], strict=False)
    model.roi_head.mask_head.conv_logits.bias.data.zero_()
    return cfg, model.state_dict()


def mask_rcnn(folder):
    """A config and a checkpoint: the demo's Faster R-CNN, with a random mask head."""
    cfg, weights = _mask_rcnn()
    torch.save(weights, folder / 'masks.pth')
    return cfg, str(folder / 'masks.pth')


def write_video(path, frames):
    size, code = frames[0].shape[1::-1], cv2.VideoWriter.fourcc(*'MJPG')
    writer = cv2.VideoWriter(str(path.absolute()), code, 12, size)
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


def assert_same(found, other):
    assert len(found.scores)
    for own, expected in zip(found, other, strict=True):
        np.testing.assert_array_equal(own, expected)
