"""Small detectors whose masks cover the whole picture, with random weights that find something."""

import copy
import functools

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import ConfigDict, DefaultScope

from tests.models import transformers
from tests.models.stock_heads import STRIDES, nms_config

GN = dict(type='GN', num_groups=4)
HEAD = dict(num_classes=3, in_channels=16, feat_channels=16, stacked_convs=1, norm_cfg=GN)
FEATURES = dict(feat_channels=8, start_level=0, end_level=2, out_channels=8, norm_cfg=GN)
MATRIX_NMS = dict(nms_pre=60, score_thr=0.6, mask_thr=0.5, filter_thr=0.3, max_per_img=15)
MATRIX_NMS.update(kernel='gaussian', sigma=2.0)
BOX_NMS = nms_config(max_per_img=12, score_thr=0.3, mask_thr_binary=0.4, mask_thr=0.45)


def _solo(kind, head, **options):
    losses = dict(loss_cls=dict(type='FocalLoss'), loss_mask=dict(type='DiceLoss'))
    grids = dict(num_grids=[7, 6, 4, 3, 2], strides=[8, 8, 16, 32, 200])
    mask_head = dict(HEAD, type=head, **losses, **grids, **options)
    return dict(type=kind, mask_head=mask_head, test_cfg=MATRIX_NMS), 0


CONFIGS = {
    'rtmdet_ins': (
        dict(
            type='RTMDet',
            bbox_head=dict(
                HEAD,
                type='RTMDetInsSepBNHead',
                anchor_generator=dict(type='MlvlPointGenerator', offset=0, strides=STRIDES),
                bbox_coder=dict(type='DistancePointBBoxCoder'),
            ),
            test_cfg=BOX_NMS,
        ),
        1,
    ),
    'condinst': (
        dict(
            type='CondInst',
            bbox_head=dict(HEAD, type='CondInstBboxHead', strides=STRIDES),
            mask_head=dict(
                type='CondInstMaskHead',
                mask_feature_head=dict(FEATURES, in_channels=16, mask_stride=8),
                loss_mask=dict(type='DiceLoss'),
            ),
            test_cfg=BOX_NMS,
        ),
        1,
    ),
    'solo': _solo('SOLO', 'SOLOHead'),
    'decoupled_solo': _solo('SOLO', 'DecoupledSOLOHead'),
    'light_solo': _solo('SOLO', 'DecoupledSOLOLightHead'),
    'solov2': _solo('SOLOv2', 'SOLOV2Head', mask_feature_head=FEATURES),
}
QUERIES = 'maskformer', 'mask2former'
NAMES = *CONFIGS, *QUERIES


@functools.cache
@torch.no_grad()
def _built(name):
    if name in QUERIES:
        return _with_sure_queries(transformers.small(name))
    own, first = CONFIGS[name]
    cfg = dict(
        own,
        data_preprocessor=dict(
            type='DetDataPreprocessor', mean=[128] * 3, std=[50] * 3, pad_size_divisor=32
        ),
        backbone=dict(type='ResNet', depth=18, base_channels=4, stem_channels=4),
        neck=dict(
            type='FPN', in_channels=[4, 8, 16, 32], out_channels=16, start_level=first, num_outs=5
        ),
    )
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope('mmdet'):
        model = MODELS.build(ConfigDict(copy.deepcopy(cfg))).eval()
    for path, weight in model.named_parameters():
        if 'rtm_reg' in path and path.endswith('bias'):
            weight.fill_(1)
        elif path.endswith('projection.weight'):
            weight.mul_(30)
        elif weight.ndim == 4 and any(word in path for word in ('conv_mask', 'kernel', 'conv_cls')):
            weight.mul_(3)
    return model


def _with_sure_queries(model):
    """Gives the queries different classes, things among them, and masks with edges."""
    head = model.panoptic_head
    head.cls_embed.weight.normal_(generator=torch.Generator().manual_seed(0))
    for layer in head.transformer_decoder.layers:
        for block in (layer.self_attn, layer.cross_attn):
            block.attn.out_proj.weight.mul_(0.2 if hasattr(head, 'query_feat') else 5)
    head.mask_embed[-1].weight.mul_(10)
    model.panoptic_fusion_head.test_cfg.update(
        panoptic_on=True, instance_on=True, max_per_image=12, object_mask_thr=0.4, iou_thr=0.05
    )
    return model


def small(name):
    return copy.deepcopy(_built(name))


def batch(*sizes):
    """Blotchy pictures, each given by its (height, width) in the input and originally."""
    generator, images, samples = torch.Generator().manual_seed(1), [], []
    for (height, width), original in sizes:
        blotches = 255 * torch.rand(1, 3, 6, 6, generator=generator)
        images.append(torch.nn.functional.interpolate(blotches, (height, width), mode='bicubic')[0])
        scale = width / original[1], height / original[0]
        meta = dict(img_shape=(height, width), ori_shape=original, scale_factor=scale)
        samples.append(DetDataSample(metainfo=meta))
    return dict(inputs=images, data_samples=samples)


@torch.no_grad()
def predict(model, sizes, rescale=True):
    data = model.data_preprocessor(batch(*sizes))
    return model.predict(data['inputs'], data['data_samples'], rescale=rescale)
