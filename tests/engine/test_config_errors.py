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
        (dict(type='Resnet'), "'Resnet' is not in the model registry. Did you mean 'ResNet'"),
        (dict(type='mmdet_asap.acelerated'), "mean 'mmdet_asap.accelerated'"),
        (dict(type='mmdet_asap.accelerated', base_type='FastrRCNN'), "mean 'FasterRCNN'"),
        (dict(NECK, levels=2), "Cannot build FPN.*'levels'"),
        (dict(NECK, gamma=2), "Cannot build FPN.*'gamma'"),
        (dict(type='FPN'), 'Cannot build FPN.*in_channels'),
        (dict(NECK, in_channels=4), r'Cannot build FPN.*isinstance\(in_channels, list\)'),
        (dict(NECK, norm_cfg=dict(type='NB')), "'NB' is not in the model registry"),
        (dict(type='RetinaNet', gamma=0.3), "mmdet_asap.accelerated.*base_type to 'RetinaNet'"),
    ],
)
def test_a_mistake_is_named(cfg, message):
    with pytest.raises(InputError, match=message), config_errors():
        with DefaultScope.overwrite_default_scope('mmdet'):
            MODELS.build(cfg)


def test_a_missing_scope_is_not_taken_for_a_typo():
    with pytest.raises(InputError, match="Set default_scope='mmdet'"), config_errors():
        with DefaultScope.overwrite_default_scope('mmengine'):
            mmengine.MODELS.build(NECK)


@pytest.mark.parametrize(('nms', 'message'), [(dict(type='nsm'), "'nsm'"), (dict(iou=1), "'iou'")])
def test_a_mistake_in_stock_nms_is_named(nms, message):
    with pytest.raises(InputError, match=message), config_errors():
        batched_nms(torch.ones(1, 4), torch.ones(1), torch.zeros(1), nms)


def test_a_key_that_a_head_misses_is_named():
    with pytest.raises(InputError, match="lacks the key 'score_thr'"), config_errors():
        print(ConfigDict().score_thr)


def test_an_error_in_the_users_own_code_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError), config_errors():
        MODELS.build(dict(type=lambda: 1 / 0))
