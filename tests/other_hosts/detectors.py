"""Each supported model, narrow and with random weights that give varied detections."""

import copy
import functools

import torch
import torchvision
from detectron2 import model_zoo
from detectron2.modeling import build_model
from detectron2.structures import BitMasks, Boxes, Instances, Keypoints
from detectron2.utils.events import EventStorage
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.ssd import SSD
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

CLASSES = 5
DETECTRON2 = {
    'd2_faster_fpn': 'COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml',
    'd2_faster_c4': 'COCO-Detection/faster_rcnn_R_50_C4_1x.yaml',
    'd2_faster_dc5': 'COCO-Detection/faster_rcnn_R_50_DC5_1x.yaml',
    'd2_mask_fpn': 'COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml',
    'd2_mask_c4': 'COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x.yaml',
    'd2_mask_dc5': 'COCO-InstanceSegmentation/mask_rcnn_R_50_DC5_1x.yaml',
    'd2_keypoint_fpn': 'COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml',
    'd2_cascade_mask': 'Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml',
    'd2_retinanet': 'COCO-Detection/retinanet_R_50_FPN_1x.yaml',
}
_NARROW = {
    'MODEL.DEVICE': 'cpu',
    'MODEL.WEIGHTS': '',
    'MODEL.RESNETS.STEM_OUT_CHANNELS': 8,
    'MODEL.RESNETS.WIDTH_PER_GROUP': 4,
    'MODEL.RESNETS.RES2_OUT_CHANNELS': 8,
    'MODEL.FPN.OUT_CHANNELS': 16,
    'MODEL.ANCHOR_GENERATOR.SIZES': [[24, 64]],
    'MODEL.RPN.PRE_NMS_TOPK_TEST': 200,
    'MODEL.RPN.POST_NMS_TOPK_TEST': 60,
    'MODEL.ROI_HEADS.NUM_CLASSES': CLASSES,
    'MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE': 16,
    'MODEL.ROI_BOX_HEAD.FC_DIM': 32,
    'MODEL.ROI_MASK_HEAD.CONV_DIM': 8,
    'MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS': (8, 8),
    'MODEL.RETINANET.NUM_CLASSES': CLASSES,
    'MODEL.RETINANET.TOPK_CANDIDATES_TEST': 40,
    'TEST.DETECTIONS_PER_IMAGE': 20,
    'INPUT.MIN_SIZE_TEST': 160,
}


def config(name, **changes):
    cfg = model_zoo.get_config(DETECTRON2.get(name, name))
    cfg.merge_from_list([word for pair in {**_NARROW, **changes}.items() for word in pair])
    return cfg


def _pyramid(block=BasicBlock, dense=False):
    """A ResNet with a quarter of the channels."""
    resnet = ResNet(block, [1, 1, 1, 1])
    resnet.inplanes, layers = 64, range(2 if dense else 1, 5)
    for i in range(1, 5):
        setattr(resnet, f'layer{i}', resnet._make_layer(block, 4 << i, 2, stride=min(i, 2)))
    names = {f'layer{i}': str(place) for place, i in enumerate(layers)}
    channels = [(4 << i) * block.expansion for i in layers]
    return BackboneWithFPN(resnet, names, channels, 32, LastLevelP6P7(32, 32) if dense else None)


def _rcnn(kind, block=BasicBlock, **options):
    return kind(
        _pyramid(block),
        min_size=200,
        max_size=300,
        rpn_pre_nms_top_n_test=200,
        rpn_post_nms_top_n_test=60,
        box_detections_per_img=20,
        box_batch_size_per_image=16,
        box_head=detection.faster_rcnn.TwoMLPHead(32 * 49, 32),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(32, CLASSES + 1),
        **options,
    )


def _dense(kind):
    options = dict(min_size=200, max_size=300, topk_candidates=40, detections_per_img=20)
    return kind(_pyramid(dense=True), CLASSES + 1, **options)


def _ssd():
    """As in SSD300, the steps are given, and levels differ in their number of boxes."""
    backbone = _pyramid(dense=True)
    backbone.out_channels = [32] * 5
    boxes = DefaultBoxGenerator([[2], [2, 3], [2, 3], [2], [2]], steps=[8, 16, 32, 70, 150])
    return SSD(backbone, boxes, (150, 120), CLASSES + 1, topk_candidates=9, detections_per_img=40)


def _named(name, **options):
    weights = dict(weights=None, weights_backbone=None)
    return torchvision.models.get_model(name, **weights, num_classes=CLASSES + 1, **options)


TORCHVISION = {
    'tv_faster': lambda: _rcnn(detection.FasterRCNN, Bottleneck),
    'tv_faster_mobilenet': lambda: _named(
        'fasterrcnn_mobilenet_v3_large_320_fpn',
        min_size=160,
        rpn_post_nms_top_n_test=30,
        box_batch_size_per_image=16,
    ),
    'tv_mask': lambda: _rcnn(
        detection.MaskRCNN,
        mask_head=detection.mask_rcnn.MaskRCNNHeads(32, (8,), 1),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(8, 8, CLASSES + 1),
    ),
    'tv_keypoint': lambda: _rcnn(
        detection.KeypointRCNN,
        keypoint_head=detection.keypoint_rcnn.KeypointRCNNHeads(32, (8,)),
        keypoint_predictor=detection.keypoint_rcnn.KeypointRCNNPredictor(8, 17),
    ),
    'tv_retinanet': lambda: _dense(detection.RetinaNet),
    'tv_fcos': lambda: _dense(detection.FCOS),
    'tv_ssd': _ssd,
    'tv_ssdlite': lambda: _named('ssdlite320_mobilenet_v3_large', detections_per_img=40),
}
MODELS = [*DETECTRON2, *TORCHVISION]


def pictures():
    """Two of different sizes, with detail at several scales."""
    generator = torch.Generator().manual_seed(0)

    def picture(size):
        noises = (torch.rand(1, 3, cells, cells, generator=generator) for cells in (4, 16, 64))
        return (
            sum(nn.functional.interpolate(noise, size, mode='bilinear')[0] for noise in noises) / 3
        )

    return [picture((203, 290)), picture((260, 171))]


def inputs(model, images):
    if type(model).__mro__[-3].__module__.startswith('torchvision'):
        return images
    return [{'image': x * 255, 'height': x.shape[1] - 40, 'width': x.shape[2] + 9} for x in images]


def as_fields(result):
    if 'instances' not in result:
        return result
    names = {'pred_classes': 'labels'}
    fields = result['instances'].get_fields().items()
    return {names.get(k, k.removeprefix('pred_')): getattr(v, 'tensor', v) for k, v in fields}


@torch.no_grad()
def predict(model, images=None):
    return [as_fields(result) for result in model(inputs(model, images or pictures()))]


def enliven(model):
    """Scales each layer to give outputs of unit spread. Fresh ones tie, vanish or overflow."""
    handles = {}

    def scale(layer, arguments, output):
        handles.pop(layer).remove()
        by_channel = output.movedim(1, -1)
        mean = 0 if layer.bias is None else by_channel.flatten(0, -2).mean(0)
        factor = (by_channel - mean).square().mean().add(1e-30).rsqrt()
        layer.weight *= factor
        if layer.bias is not None:  # each channel's mean becomes its first bias
            layer.bias += (layer.bias - mean) * factor
        return layer(*arguments)

    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear | nn.ConvTranspose2d):
            handles[layer] = layer.register_forward_hook(scale)
        elif hasattr(layer, 'running_var'):
            layer.running_var.uniform_(0.8, 1.2)
            layer.running_mean.normal_(std=0.1)
    predict(model.eval())
    return model


@functools.cache
def _built(name):
    torch.manual_seed(0)
    return enliven(build_model(config(name)) if name in DETECTRON2 else TORCHVISION[name]())


def stock(name):
    return copy.deepcopy(_built(name))


@functools.cache
def stock_results(name):
    return predict(_built(name))


def losses(model):
    """Of one seeded training step, after its backward pass."""
    images, box = pictures(), torch.tensor([[20.0, 30, 120, 150]])
    batch, targets = inputs(model, images), []
    for image in images:
        mask = torch.ones(1, *image.shape[1:], dtype=torch.bool)
        points = torch.tensor([60.0, 70, 2]).repeat(1, 17, 1)
        targets.append(dict(boxes=box, labels=torch.tensor([1]), masks=mask, keypoints=points))
    torch.manual_seed(1)
    if batch is images:
        found = model.train()(images, targets)
    else:
        for entry, own in zip(batch, targets, strict=True):
            entry['instances'] = Instances(
                own['masks'].shape[1:],
                gt_boxes=Boxes(box),
                gt_classes=own['labels'],
                gt_masks=BitMasks(own['masks']),
                gt_keypoints=Keypoints(own['keypoints']),
            )
        with EventStorage():
            found = model.train()(batch)
    sum(found.values()).backward()
    return found


def logged(caplog):
    return [
        r.message
        for r in caplog.records
        if r.name.startswith('mmdet_asap') and 'compiling' not in r.message
    ]


class Ops(TorchDispatchMode):
    """The names of the ops that ran, such as 'torchvision::nms'."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func._schema.name)
        return func(*args, **(kwargs or {}))


def assert_same(results, expected, some=True, slack=1):
    """Detections of nearly equal scores may have changed places."""
    assert len(results) == len(expected)
    assert not some or sum(len(image['scores']) for image in expected)
    for ours, theirs in zip(results, expected, strict=True):
        forms = ({k: (v.shape, v.dtype) for k, v in each.items()} for each in (ours, theirs))
        assert next(forms) == next(forms)
        if not len(theirs['scores']):
            continue
        torch.testing.assert_close(ours['scores'], theirs['scores'], atol=1e-3 * slack, rtol=0)
        keys = [
            torch.column_stack([own['boxes'], own['labels'] * 100, own['scores'] * 100]).double()
            for own in (theirs, ours)
        ]
        twins = torch.cdist(*keys, p=1).argmin(1)
        for name, values in theirs.items():
            close = torch.isclose(ours[name][twins].float(), values.float(), 0, 0.05 * slack)
            # A pixel at the threshold, or a heatmap's near tie, may go either way.
            share = 0.99 if name in ('masks', 'keypoints') else 1
            assert close.double().mean() >= share, name
