"""Stores Detectron2's and torchvision's models. Run it as make.py, in `make test-hosts`' stack."""

from pathlib import Path

from detectron2 import model_zoo
from detectron2.modeling import BACKBONE_REGISTRY, FPN, build_model
from detectron2.modeling.backbone import resnet
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, faster_rcnn, mask_rcnn
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.ssd import SSD
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import MultiScaleRoIAlign

from mmdet_asap import accelerate
from mmdet_asap.rescoring import attach_rescorer, attach_thresholds

from .host_runs import detections
from .recording import filled, start, store_pickles, thresholds_for

_MASK = 'COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml'
_CASCADE = 'Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml'
_RETINA = 'COCO-Detection/retinanet_R_50_FPN_1x.yaml'
_C4 = 'COCO-Detection/faster_rcnn_R_50_C4_1x.yaml'
_TINY = {
    'DEVICE': 'cpu',
    'PIXEL_MEAN': [0.0] * 3,
    'BACKBONE.NAME': 'tiny_backbone',
    'RESNETS.WIDTH_PER_GROUP': 1,
    'RESNETS.RES2_OUT_CHANNELS': 2,
    'ANCHOR_GENERATOR.SIZES': [[24]],
    'RPN.PRE_NMS_TOPK_TEST': 60,
    'RPN.POST_NMS_TOPK_TEST': 12,
    'RPN.NMS_THRESH': 0.3,
    'ROI_HEADS.NUM_CLASSES': 3,
    'ROI_BOX_HEAD.FC_DIM': 8,
    'ROI_BOX_HEAD.POOLER_RESOLUTION': 2,
    'ROI_MASK_HEAD.CONV_DIM': 4,
    'ROI_MASK_HEAD.NUM_CONV': 1,
    'ROI_MASK_HEAD.POOLER_RESOLUTION': 2,
    'RETINANET.NUM_CLASSES': 3,
    'RETINANET.NUM_CONVS': 1,
    'RETINANET.TOPK_CANDIDATES_TEST': 40,
}


def subjects():
    """Together they hold every class that the release puts into these hosts' models."""
    return {
        'd2_mask_fp32': lambda: _final(accelerate(_d2(_MASK), 0.6, 'fp32'), sort=True),
        'd2_cascade': lambda: accelerate(_d2(_CASCADE)),
        'd2_c4_fp32': lambda: accelerate(_d2(_C4), network='fp32'),
        'd2_retina_bf16': lambda: accelerate(_d2(_RETINA), network='bf16'),
        'd2_stock_rescored': lambda: attach_rescorer(_d2(_RETINA), Path('attention.pth')),
        'd2_stock_thresholds': lambda: _with_thresholds(_d2(_RETINA)),
        'tv_mask_fp32': lambda: _final(accelerate(_mask_rcnn(), 0.6, 'fp32'), sort=True),
        'tv_retina_bf16': lambda: accelerate(_dense(detection.RetinaNet), network='bf16'),
        'tv_fcos': lambda: _final(accelerate(_dense(detection.FCOS)), sort=False),
        'tv_ssd_fp32': lambda: accelerate(_ssd(), network='fp32'),
        'tv_stock_rescored': lambda: attach_rescorer(_ssd(), Path('attention.pth')),
        'tv_stock_thresholds': lambda: _with_thresholds(_ssd()),
    }


def _final(model, sort):
    return _with_thresholds(attach_rescorer(model, 'pairwise.pth', sort))


def _with_thresholds(model):
    return attach_thresholds(model, thresholds_for(detections(model)))


@BACKBONE_REGISTRY.register()
def tiny_backbone(cfg, shape):
    stages = [
        [resnet.BasicBlock(4, 6, stride=2, norm='FrozenBN')],
        [resnet.BottleneckBlock(6, 8, bottleneck_channels=4, stride=2, norm='BN')],
    ]
    names = ['res2', 'res3']
    body = resnet.ResNet(resnet.BasicStem(3, 4, 'FrozenBN'), stages, out_features=names)
    return FPN(body, names, 8) if cfg.MODEL.FPN.IN_FEATURES else body


def _d2(name):
    cfg = model_zoo.get_config(name)
    maps = ['res3'] if name == _C4 else ['p3', 'p4']
    changes = {f'{part}.IN_FEATURES': maps for part in ('RPN', 'ROI_HEADS', 'RETINANET')}
    for key, value in {**_TINY, **changes}.items():
        cfg.merge_from_list([f'MODEL.{key}', value])
    cfg.TEST.DETECTIONS_PER_IMAGE = 12
    return filled(build_model(cfg))


def _pyramid():
    def shortcut(width):
        return nn.Sequential(nn.Conv2d(4, width, 1, 2, bias=False), nn.BatchNorm2d(width))

    body = nn.ModuleDict(
        dict(
            conv1=nn.Conv2d(3, 4, 3, 2, 1, bias=False),
            bn1=nn.BatchNorm2d(4),
            relu=nn.ReLU(inplace=True),
            maxpool=nn.MaxPool2d(3, 2, 1),
            layer1=nn.Sequential(BasicBlock(4, 4, 2, shortcut(4))),
            layer2=nn.Sequential(Bottleneck(4, 2, 2, shortcut(8))),
        )
    )
    return BackboneWithFPN(body, dict(layer1='0', layer2='1'), [4, 8], 8)


def _anchors():
    return anchor_utils.AnchorGenerator(((16,), (24,), (40,)), ((1.0,),) * 3)


def _mask_rcnn():
    model = detection.MaskRCNN(
        _pyramid(),
        min_size=72,
        max_size=120,
        rpn_anchor_generator=_anchors(),
        rpn_pre_nms_top_n_test=60,
        rpn_post_nms_top_n_test=12,
        rpn_nms_thresh=0.3,
        box_detections_per_img=12,
        box_roi_pool=MultiScaleRoIAlign(['0', '1'], 2, 2),
        box_head=faster_rcnn.TwoMLPHead(32, 8),
        box_predictor=faster_rcnn.FastRCNNPredictor(8, 4),
        mask_roi_pool=MultiScaleRoIAlign(['0', '1'], 2, 2),
        mask_head=mask_rcnn.MaskRCNNHeads(8, (4,), 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(4, 4, 4),
    )
    return filled(model)


def _dense(kind):
    options = dict(min_size=72, max_size=120, topk_candidates=40, detections_per_img=12)
    if kind is detection.FCOS:
        head = detection.fcos.FCOSHead(8, 1, 3, num_convs=0)
        options.update(head=head)
    return filled(kind(_pyramid(), 3, anchor_generator=_anchors(), **options))


def _ssd():
    backbone, boxes = _pyramid(), anchor_utils.DefaultBoxGenerator([[2]] * 3)
    backbone.out_channels = [8] * 3
    return filled(SSD(backbone, boxes, (64, 64), 4, topk_candidates=9, detections_per_img=12))


if __name__ == '__main__':
    start()
    store_pickles(subjects(), detections, 'hosts')
