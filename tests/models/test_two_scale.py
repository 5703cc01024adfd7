import copy
import pickle

import mmcv.ops
import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_overlaps
from mmdet.testing import demo_mm_inputs
from mmengine import Config, ConfigDict
from mmengine.registry import init_default_scope

import mmdet_asap
from mmdet_asap.errors import InputError
from mmdet_asap.hosts.swap import stock_class

EVERY_SIZE = (0, None)


def detector(name='asap_faster_rcnn', **options):
    """A demo model with its weights, at two scales if there are options."""
    cfg = Config.fromfile(mmdet_asap.config(f'demo/{name}.py'))
    if options:
        cfg.model.update(type='mmdet_asap.two_scale', detector_type=cfg.model.type, **options)
    return init_detector(cfg, cfg.test_checkpoint, device='cpu')


@pytest.fixture(scope='module')
def picture(few_scenes):
    return str(min((few_scenes / 'val2017').iterdir()))


def detect(model, picture):
    return inference_detector(model, picture).pred_instances


@pytest.mark.parametrize('name', ['asap_faster_rcnn', 'retinanet'])
def test_a_zoomed_image_gives_boxes_in_the_originals_pixels(name, picture):
    plain = detect(detector(name), picture)
    zoomed = detect(detector(name, zooms=[1.3], valid_ranges=[EVERY_SIZE]), picture)
    assert not torch.equal(plain.bboxes[:5], zoomed.bboxes[:5])
    assert bbox_overlaps(plain.bboxes[:5], zoomed.bboxes).amax(1).min() > 0.7


def test_each_scale_keeps_its_range_and_soft_nms_merges_them(picture):
    zooms, ranges, parts = [1, 0.8], [(0, 35), (25, 500)], []
    unmerged = dict(valid_ranges=[EVERY_SIZE], merge_nms=dict(type='nms', iou_threshold=1))
    for zoom, (low, high) in zip(zooms, ranges, strict=True):
        own = detect(detector(zooms=[zoom], **unmerged), picture)
        sizes = (own.bboxes[:, 2:] - own.bboxes[:, :2]).prod(1).sqrt()
        parts.append(own[(low <= sizes) & (sizes <= high)])
        assert 0 < len(parts[-1]) < len(own)
    both = parts[0].cat(parts)
    soft = dict(type='soft_nms', method='gaussian', sigma=0.55)
    expected, keep = mmcv.ops.batched_nms(both.bboxes, both.scores, both.labels, soft)
    model = detector(zooms=zooms, valid_ranges=ranges, max_per_img=20)
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        merged = detect(twin, picture)
        torch.testing.assert_close(merged.bboxes, expected[:20, :4])
        torch.testing.assert_close(merged.scores, expected[:20, 4], atol=1e-4, rtol=0)
        assert torch.equal(merged.labels, both.labels[keep[:20]])


@torch.no_grad()
def test_rescaling_changes_only_the_unit(picture):
    model = detector(zooms=[1, 0.8], valid_ranges=[(0, 17), (12, None)])
    sample = inference_detector(model, picture).new()
    pixels = torch.from_numpy(mmcv.imread(picture)).permute(2, 0, 1)
    sample.set_metainfo(dict(scale_factor=(2, 2), img_shape=pixels.shape[1:]))
    inputs = model.data_preprocessor(dict(inputs=[pixels]))['inputs']
    halved, whole = (model.predict(inputs, [sample.clone()], r)[0] for r in (True, False))
    assert len(whole.pred_instances) > 5
    torch.testing.assert_close(2 * halved.pred_instances.bboxes, whole.pred_instances.bboxes)


@torch.no_grad()
def test_centernets_border_is_zoomed_with_the_image():
    init_default_scope('mmdet')
    torch.manual_seed(0)
    model = mmdet_asap.two_scale(
        'CenterNet',
        zooms=[0.5],
        valid_ranges=[EVERY_SIZE],
        backbone=dict(type='ResNet', depth=18, base_channels=4, out_indices=[0]),
        neck=None,
        bbox_head=dict(type='CenterNetHead', in_channels=4, feat_channels=4, num_classes=2),
        test_cfg=ConfigDict(topk=1, local_maximum_kernel=3),
    ).eval()
    image, boxes = torch.randn(1, 3, 64, 64), []
    for border in [(0, 64, 0, 64), (8, 56, 16, 48)]:
        meta = dict(img_shape=(64, 64), ori_shape=(48, 32), border=border)
        boxes.append(model.predict(image, [DetDataSample(metainfo=meta)])[0].pred_instances.bboxes)
    torch.testing.assert_close(boxes[0] - boxes[1], torch.tensor([[16.0, 8, 16, 8]]))


def test_no_box_in_range_gives_an_empty_result(picture):
    result = detect(detector(valid_ranges=[(5000, None)] * 2), picture)
    assert result.bboxes.shape == (0, 4) and result.labels.dtype == torch.long


@pytest.mark.parametrize(
    'options, cause',
    [
        (dict(zooms=[1]), 'a zoom for each'),
        (dict(zooms=[1, 0]), 'A zoom is 0'),
        (dict(valid_ranges=[(0, 9), (75, -1)]), r'\(75, -1\) is not a valid range'),
        (dict(valid_ranges=(0, 9)), '0 is not a valid range'),
        (dict(merge_nms=dict(type='ASAPNMS')), 'not supported'),
    ],
)
def test_a_bad_option_is_refused_when_the_model_is_built(options, cause):
    with pytest.raises(InputError, match=cause):
        mmdet_asap.two_scale('FasterRCNN', **options)


@pytest.mark.parametrize('nms', ['greedy', 'asap'])
def test_the_two_scale_config_takes_faster_rcnns_weights(nms):
    init_default_scope('mmdet')
    cfgs = [
        Config.fromfile(mmdet_asap.config(f'{d}{nms}_faster_rcnn.py')) for d in ('', 'two_scale/')
    ]
    for cfg in cfgs:
        cfg.model.backbone.update(base_channels=4)  # to build fast
    plain, scaled = (MODELS.build(cfg.model) for cfg in cfgs)
    assert list(plain.state_dict()) == list(scaled.state_dict())
    assert list(map(stock_class, plain.modules())) == list(map(stock_class, scaled.modules()))
    assert len(scaled.asap_two_scale['scales']) == 2


def test_the_papers_detector_trains_and_tests():
    init_default_scope('mmdet')
    cfg = Config.fromfile(mmdet_asap.config('two_scale/asap_faster_rcnn_15_anchors.py'))
    cfg.model.roi_head.bbox_head.num_classes = 3
    cfg.model.train_cfg.rcnn.sampler.num = 16
    torch.manual_seed(0)
    model = MODELS.build(cfg.model)
    assert model.rpn_head.prior_generator.num_base_priors == [15]
    batch = demo_mm_inputs(1, [[3, 96, 128]], num_classes=3)
    losses = model(**model.data_preprocessor(batch, True), mode='loss')
    assert model.parse_losses(losses)[0].isfinite()
    with torch.no_grad():
        (sample,) = model.eval().test_step(batch)
    assert 0 < len(sample.pred_instances) <= 100
