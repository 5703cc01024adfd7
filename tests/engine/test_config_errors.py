import mmengine
import pytest
import torch
from mmcv.ops import batched_nms
from mmdet.registry import MODELS
from mmengine import ConfigDict, DefaultScope

from mmdet_asap.engine.config_errors import config_errors
from mmdet_asap.errors import InputError

NECK = dict(type='FPN', in_channels=[4], out_channels=4, num_outs=1)


@pytest.mark.parametrize(
    ('cfg', 'message'),
    [
        (dict(type='Resnet'), "'Resnet' is in no registry. Did you mean 'ResNet'"),
        (dict(type='mmdet_asap.acelerated'), "mean 'mmdet_asap.accelerated'"),
        (dict(type='mmdet_asap.accelerated', base_type='FastrRCNN'), "mean 'FasterRCNN'"),
        (dict(NECK, levels=2), "FPN.*'levels'"),
        (dict(NECK, gamma=2), "FPN.*'gamma'"),
        (dict(type='FPN'), 'FPN.*in_channels'),
        (dict(type='ResNet', depth=51), 'invalid depth 51'),
        (dict(NECK, norm_cfg=dict(type='NB')), "'NB' is in no registry"),
        (dict(type='RetinaNet', gamma=0.3), "mmdet_asap.accelerated.*base_type to 'RetinaNet'"),
    ],
)
def test_a_mistake_is_named(cfg, message):
    with DefaultScope.overwrite_default_scope('mmdet'):
        with pytest.raises(InputError, match=message), config_errors(cfg):
            MODELS.build(cfg)


def test_a_missing_scope_is_not_taken_for_a_typo():
    with DefaultScope.overwrite_default_scope('mmengine'):
        with pytest.raises(InputError, match="Set default_scope='mmdet'"), config_errors(NECK):
            mmengine.MODELS.build(NECK)


@pytest.mark.parametrize(('nms', 'message'), [(dict(type='nsm'), "'nsm'"), (dict(iou=1), "'iou'")])
def test_a_mistake_in_stock_nms_is_named(nms, message):
    with pytest.raises(InputError, match=message), config_errors(nms):
        batched_nms(torch.ones(1, 4), torch.ones(1), torch.zeros(1), nms)


def test_a_key_that_a_head_misses_is_named():
    with pytest.raises(InputError, match="'score_thr'"), config_errors({}):
        print(ConfigDict().score_thr)


def test_an_error_in_the_users_own_code_keeps_its_traceback():
    cfg = dict(type=lambda: {}['bbox'])
    with pytest.raises(KeyError), config_errors(cfg):
        MODELS.build(cfg)
