"""The tiny models and rescorers that are stored. Only the released commit needs to run this."""

import torch
from mmdet.registry import MODELS
from mmengine import ConfigDict

import mmdet_asap
from mmdet_asap import ops
from mmdet_asap.rescoring import attach_rescorer
from mmdet_asap.rescoring.rescorer import Rescorer, build_network

from .runs import CHANNELS, STORED, STRIDES

CATEGORIES = {7: 'cat', 2: 'dog', 90: 'bird'}
RESCORERS = {
    'pairwise': dict(type='PairwiseRescorer'),
    'no_gain': dict(type='PairwiseRescorer'),
    'bigru_attention': dict(type='ContextualRescorer', num_layers=2),
    'attention': dict(type='ContextualRescorer', rnn=None),
}
_NMS = dict(type='nms', iou_threshold=0.3)
_FINAL = dict(nms_pre=60, min_bbox_size=0, score_thr=0.05, nms=_NMS, max_per_img=12)
_NORM = dict(norm_cfg=dict(type='GN', num_groups=2))
_BACKBONE = dict(
    backbone=dict(
        type='ResNet',
        depth=18,
        base_channels=2,
        num_stages=2,
        strides=(2, 2),
        dilations=(1, 1),
        out_indices=(0, 1),
    ),
    neck=dict(type='FPN', in_channels=[2, 4], out_channels=CHANNELS, num_outs=2),
    data_preprocessor=dict(type='DetDataPreprocessor', pad_size_divisor=32),
)


def save_rescorer(name):
    settings = dict(num_classes=len(CATEGORIES), hidden_size=4, **RESCORERS[name])
    network, gain = _filled(build_network(settings)), name != 'no_gain'
    validation = dict(before=30.0, after=31.0 if gain else 29.0, epoch=5)
    rescorer = Rescorer(network, settings, CATEGORIES, list(CATEGORIES), validation, not gain)
    rescorer.save(STORED / f'{name}.pth')


def subjects():
    """By name. Together they hold every class that the release puts into a model."""
    accelerate = mmdet_asap.accelerate
    soft = {**_FINAL, 'nms': dict(type='soft_nms', iou_threshold=0.3)}
    two_scale = dict(
        _faster_rcnn(),
        type='mmdet_asap.two_scale',
        detector_type='mmdet_asap.accelerated',
        base_type='FasterRCNN',
        valid_ranges=((0, 30), (20, None)),
        max_per_img=12,
        rescorer='bigru_attention.pth',
    )
    retinanet = dict(type='RetinaNet', bbox_head=_head('RetinaHead', **_anchors()), **_BACKBONE)
    tta = dict(type='DetTTAModel', module=dict(retinanet, test_cfg=_FINAL), tta_cfg=_FINAL)
    yolox = _head('YOLOXHead', strides=STRIDES, test_cfg=dict(score_thr=0.35, nms=_NMS))
    fovea = _head('FoveaHead', strides=STRIDES, base_edge_list=(16, 32), test_cfg=_FINAL)
    templates = [[-8, -8, 8, 8], [-12, -6, 12, 6], [-16, -16, 16, 16]]
    return {
        'faster_rcnn': attach_rescorer(accelerate(_build(_faster_rcnn()), 0.6), 'pairwise.pth'),
        'two_scale': _build(two_scale),
        'tta': attach_rescorer(accelerate(_build(tta)), 'pairwise.pth'),
        'rpn': accelerate(_build(_rpn('RPNHead', _NMS))),
        'asap_rpn': _asap_rpn(type='ASAPNMS', iou_threshold=0.2, gamma=0.6, strided_above=3),
        'maxpool_rpn': _asap_rpn(type='MaxPoolNMS', alpha=1.0, multi_scale=True),
        'nms_class': _asap_rpn(type=mmdet_asap.ASAPNMS, iou_threshold=0.2, gamma=0.6),
        'nms_function': _dense('RetinaHead', {**_FINAL, 'nms': {**_NMS, 'type': ops.nms}}),
        'retina': _dense('RetinaHead', soft),
        'atss': _dense('ATSSHead', **_NORM),
        'gfl': _dense('GFLHead', reg_max=4, **_NORM),
        'tood': _dense('TOODHead', **_NORM),
        'yolox': accelerate(_build(yolox)),
        'nms_only': accelerate(_build(fovea)),
        'table': ops.neighbor_table(templates, STRIDES[0], 0.5, strided_above=3),
    }


def _anchors(scales=(3,), ratios=(1.0,)):
    generator = dict(type='AnchorGenerator', scales=scales, ratios=ratios, strides=STRIDES)
    return dict(anchor_generator=generator)


def _head(kind, **more):
    widths = dict(in_channels=CHANNELS, feat_channels=CHANNELS, stacked_convs=1)
    return dict(type=kind, num_classes=len(CATEGORIES), **widths, **more)


def _dense(kind, test_cfg=_FINAL, **more):
    return mmdet_asap.accelerate(_build(_head(kind, test_cfg=test_cfg, **_anchors(), **more)))


def _rpn(kind, nms=None):
    head = dict(type=kind, in_channels=CHANNELS, feat_channels=4, **_anchors((2, 4), (0.5, 1.0)))
    return dict(head, test_cfg=_proposal_cfg(nms)) if nms else head


def _proposal_cfg(nms):
    return dict(nms_pre=60, min_bbox_size=0, nms=nms, max_per_img=12)


def _asap_rpn(**nms):
    return _build(_rpn('mmdet_asap.ASAPRPNHead', nms))


def _faster_rcnn():
    extractor = dict(
        type='SingleRoIExtractor',
        roi_layer=dict(type='RoIAlign', output_size=2, sampling_ratio=1),
        out_channels=CHANNELS,
        featmap_strides=STRIDES[:1],
    )
    box_head = dict(
        type='Shared2FCBBoxHead',
        in_channels=CHANNELS,
        fc_out_channels=8,
        roi_feat_size=2,
        num_classes=len(CATEGORIES),
    )
    return dict(
        type='FasterRCNN',
        rpn_head=_rpn('RPNHead'),
        roi_head=dict(type='StandardRoIHead', bbox_roi_extractor=extractor, bbox_head=box_head),
        train_cfg=None,
        test_cfg=dict(rpn=_proposal_cfg({**_NMS, 'iou_threshold': 0.1}), rcnn=_FINAL),
        **_BACKBONE,
    )


def _build(cfg):
    return _filled(MODELS.build(ConfigDict(cfg)))


@torch.no_grad()
def _filled(module):
    """Weights that spread the scores, and have few digits, so that they compress."""
    torch.manual_seed(0)
    for name, weight in module.named_parameters():
        if weight.ndim > 1:
            weight.copy_((torch.randn_like(weight) * weight[0].numel() ** -0.5 * 32).round() / 32)
        elif 'bias' in name:
            weight.zero_()
    return module.eval()
