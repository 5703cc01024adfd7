"""The tiny models that are stored. Only the released commit needs to run this."""

from pathlib import Path

from mmdet.registry import MODELS
from mmengine import ConfigDict

import mmdet_asap
from mmdet_asap import accelerate, ops, stages
from mmdet_asap.rescoring import attach_rescorer, attach_thresholds

from .recording import filled, thresholds_for
from .runs import CHANNELS, STRIDES, detections

CATEGORIES = {7: 'cat', 2: 'dog', 90: 'bird'}
_NMS = dict(type='nms', iou_threshold=0.3)
_FINAL = dict(nms_pre=60, min_bbox_size=0, score_thr=0.05, nms=_NMS, max_per_img=12)
_SORTED = dict(rescorer='bigru_attention.pth', sort_rescored=True)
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


def subjects():
    """Their makers, by name. They hold every class that the release puts into such a model."""
    fp32, bf16 = dict(network='fp32'), dict(network='bf16')
    each = dict(_FINAL, score_thr=[0.05, 0.6, 0.3], nms=dict(_NMS, iou_threshold=[0.1, 0.5, 0.3]))
    merging = dict(_FINAL, nms=dict(_NMS, overlap='smaller', merge=True))
    fovea = _head('FoveaHead', strides=STRIDES, base_edge_list=(16, 32))
    yolox = _head('YOLOXHead', strides=STRIDES)
    deformable = _head('RetinaHead', conv_cfg=dict(type='DCNv2'), **_anchors())
    templates = [[-8, -8, 8, 8], [-12, -6, 12, 6], [-16, -16, 16, 16]]
    return {
        'mask_rcnn_fp32': lambda: _final(accelerate(build(mask_rcnn()), 0.6, **fp32), sort=True),
        'mask_rcnn_bf16': lambda: accelerate(build(mask_rcnn()), **bf16),
        'mask_rcnn': lambda: _final(accelerate(build(mask_rcnn('GenericRoIExtractor')))),
        'asap_rpn_fp32': lambda: accelerate(_asap_rcnn(type=mmdet_asap.ASAPNMS, gamma=0.6), **fp32),
        'maxpool_rpn': lambda: accelerate(_asap_rcnn(type=mmdet_asap.MaxPoolNMS, alpha=1.0)),
        'bottleneck_fp32': lambda: accelerate(build(_with_bottlenecks(one_stage())), **fp32),
        'retina_bf16': lambda: accelerate(build(one_stage()), **bf16),
        'retina_by_class': lambda: accelerate(build(one_stage(test_cfg=each))),
        'retina_merging': lambda: accelerate(build(one_stage(test_cfg=merging))),
        'deformable_fp32': lambda: accelerate(build(one_stage(deformable)), **fp32),
        'atss_bf16': lambda: accelerate(_normed('ATSSHead'), **bf16),
        'gfl_fp32': lambda: accelerate(_normed('GFLHead', reg_max=4), **fp32),
        'tood': lambda: accelerate(_normed('TOODHead')),
        'tood_fp32': lambda: accelerate(_normed('TOODHead'), **fp32),
        'yolox_fp32': lambda: accelerate(
            build(one_stage(yolox, dict(score_thr=0.3, nms=_NMS))), **fp32
        ),
        'nms_only_fp32': lambda: accelerate(build(one_stage(fovea)), **fp32),
        'head_fp32': lambda: accelerate(
            build(dict(yolox, test_cfg=dict(score_thr=0.35, nms=_NMS))), **fp32
        ),
        'teacher_fp32': lambda: accelerate(_semi_supervised(), **fp32),
        'thresholds': lambda: _with_thresholds(accelerate(build(one_stage()))),
        'no_gain': lambda: attach_rescorer(accelerate(build(one_stage())), 'no_gain.pth', True),
        'stock_rescored': lambda: attach_rescorer(build(one_stage()), Path('attention.pth')),
        'stock_sorted': lambda: _final(build(one_stage()), sort=True),
        'stock_thresholds': lambda: _with_one_threshold(build(one_stage())),
        'tta_fp32': lambda: _final(accelerate(_tta(one_stage()), **fp32), sort=True),
        'tta_stock': lambda: _final(_tta(one_stage())),
        'tta_stock_thresholds': lambda: _with_one_threshold(_tta(one_stage())),
        'tta_around_stock': lambda: _tta(_final(build(one_stage()))),
        'tta_around_rescorer': lambda: accelerate(_tta(accelerated(one_stage(), **_SORTED))),
        'two_scale_stock': lambda: build(_two_scale(one_stage())),
        'two_scale_fp32': lambda: _with_thresholds(
            build(_two_scale(accelerated(_faster_rcnn(), **fp32), **_SORTED))
        ),
        'table': lambda: ops.neighbor_table(templates, STRIDES[0], 0.5, strided_above=3),
        'settings': _settings,
    }


def accelerated(cfg, **options):
    return dict(cfg, type='mmdet_asap.accelerated', base_type=cfg['type'], **options)


def _final(model, sort=False):
    return _with_thresholds(attach_rescorer(model, 'pairwise.pth', sort))


def _with_thresholds(model):
    return attach_thresholds(model, thresholds_for(detections(model)))


def _with_one_threshold(model):
    return attach_thresholds(model, thresholds_for(detections(model))[0])


def _settings():
    """As a user's own module may hold them."""
    levels = tuple(map(stages.point_level, STRIDES))
    dense = stages.DenseSettings(
        levels, 3, stages.read_rule(_NMS), stages.DistanceCoder(), limit=12
    )
    soft = stages.read_rule(dict(type='soft_nms', iou_threshold=[0.1, 0.5, 0.3]))
    return dict(dense=dense, boxes=stages.BoxSettings(soft, limit=12))


def _tta(module):
    return build(dict(type='DetTTAModel', module=module, tta_cfg=_FINAL))


def _two_scale(cfg, **options):
    options.update(valid_ranges=((0, 30), (20, None)), max_per_img=12)
    return dict(cfg, type='mmdet_asap.two_scale', detector_type=cfg['type'], **options)


def _semi_supervised():
    modes = dict(semi_train_cfg=dict(freeze_teacher=True), semi_test_cfg=dict(predict_on='teacher'))
    inner = _BACKBONE['data_preprocessor']
    outer = dict(type='MultiBranchDataPreprocessor', data_preprocessor=inner)
    return build(
        dict(type='SemiBaseDetector', detector=one_stage(), data_preprocessor=outer, **modes)
    )


def one_stage(head=None, test_cfg=_FINAL):
    head = head or _head('RetinaHead', **_anchors())
    return dict(type='SingleStageDetector', bbox_head=head, test_cfg=test_cfg, **_BACKBONE)


def _normed(kind, **more):
    return build(one_stage(_head(kind, **_anchors(), **_NORM, **more)))


def _with_bottlenecks(cfg):
    return dict(
        cfg, backbone=dict(cfg['backbone'], depth=50), neck=dict(cfg['neck'], in_channels=[8, 16])
    )


def _anchors(scales=(3,), ratios=(1.0,)):
    generator = dict(type='AnchorGenerator', scales=scales, ratios=ratios, strides=STRIDES)
    return dict(anchor_generator=generator)


def _head(kind, **more):
    widths = dict(in_channels=CHANNELS, feat_channels=CHANNELS, stacked_convs=1)
    return dict(type=kind, num_classes=len(CATEGORIES), **widths, **more)


def _asap_rcnn(**nms):
    cfg = _faster_rcnn()
    cfg['rpn_head']['type'], cfg['test_cfg']['rpn']['nms'] = 'mmdet_asap.ASAPRPNHead', nms
    return build(cfg)


def mask_rcnn(extractor='SingleRoIExtractor'):
    cfg = _faster_rcnn()
    heads = cfg['roi_head']
    heads['mask_roi_extractor'] = dict(
        heads['bbox_roi_extractor'], type=extractor, featmap_strides=STRIDES
    )
    widths = dict(in_channels=CHANNELS, conv_out_channels=4, num_classes=len(CATEGORIES))
    heads['mask_head'] = dict(type='FCNMaskHead', num_convs=1, **widths)
    cfg['test_cfg']['rcnn'] = dict(_FINAL, mask_thr_binary=0.5)
    return dict(cfg, type='MaskRCNN')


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
        rpn_head=dict(
            type='RPNHead', in_channels=CHANNELS, feat_channels=4, **_anchors((2, 4), (0.5, 1.0))
        ),
        roi_head=dict(type='StandardRoIHead', bbox_roi_extractor=extractor, bbox_head=box_head),
        train_cfg=None,
        test_cfg=dict(
            rpn=dict(
                nms_pre=60, min_bbox_size=0, nms=dict(_NMS, iou_threshold=0.1), max_per_img=12
            ),
            rcnn=_FINAL,
        ),
        **_BACKBONE,
    )


def build(cfg):
    """A detector that is given built keeps its weights."""
    model = MODELS.build(ConfigDict(cfg))
    return model.eval() if hasattr(cfg.get('module'), 'eval') else filled(model)
