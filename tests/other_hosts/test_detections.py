"""Accelerated models against stock ones."""

import operator

import pytest
import torch
import torchvision
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from pycocotools.mask import decode
from torchvision.models.detection.roi_heads import paste_masks_in_image

from mmdet_asap import accelerate, attach_thresholds
from mmdet_asap.errors import InputError
from mmdet_asap.hosts.rle import as_rle, rle_masks
from mmdet_asap.stages import SoftMaskSettings, soft_masks
from tests.other_hosts.detectors import (
    MODELS,
    Ops,
    as_fields,
    assert_same,
    config,
    enliven,
    inputs,
    logged,
    pictures,
    predict,
    stock,
    stock_results,
)

pytestmark = pytest.mark.filterwarnings('error:mmdet_asap runs')


@pytest.mark.parametrize('name', MODELS)
def test_each_model_gives_stock_results_through_our_ops(name, caplog):
    model, expected = stock(name), stock_results(name)
    keys = list(model.state_dict())
    assert accelerate(model) is model
    with Ops() as ops:
        results = predict(model)
    assert_same(results, expected)
    assert min(len(image['scores']) for image in results) >= 5
    assert list(model.state_dict()) == keys
    assert not logged(caplog)
    assert not {'torchvision::nms', 'torchvision::roi_align', 'aten::grid_sampler_2d'} & ops.names
    ours = {op.removeprefix('mmdet_asap::') for op in ops.names if 'mmdet_asap::' in op}
    assert ours >= ({'rpn_proposals', 'roi_align'} if hasattr(model, 'roi_heads') else set())
    assert ours - {'rpn_proposals', 'roi_align', 'paste_masks', 'neighbor_table'}
    assert ('paste_masks' in ours) == (name.startswith('d2') and 'mask' in name)
    if 'mask' in name:
        assert 0 < results[0]['masks'].float().mean() < 1


@pytest.mark.parametrize('name', ['d2_mask_fpn', 'tv_mask'])
@torch.no_grad()
def test_masks_come_as_rle_on_request(name):
    def masks():
        results = model(inputs(model, pictures()))
        return [
            own['instances'].pred_masks if 'instances' in own else own['masks'] for own in results
        ]

    model = accelerate(stock(name))
    attach_thresholds(model, float(stock_results(name)[0]['scores'].median()))
    with Ops() as ops, rle_masks(model):
        encoded = masks()
    assert 'mmdet_asap::paste_masks_rle' in ops.names
    for ours, pixels in zip(encoded, masks(), strict=True):
        assert isinstance(ours, list) and len(ours) == len(pixels)
        for one, other in zip(ours, as_rle(pixels), strict=True):
            assert (decode(one) != decode(other)).sum() <= 2
    assert decode(encoded[0]).any()


def change(model, path, value):
    owner, _, name = path.rpartition('.')
    setattr(operator.attrgetter(owner)(model) if owner else model, name, value)


@pytest.mark.parametrize(
    ('name', 'path', 'value'),
    [
        ('d2_faster_fpn', 'proposal_generator.nms_thresh', 0.2),
        ('d2_faster_fpn', 'proposal_generator.min_box_size', 30),
        ('d2_faster_fpn', 'proposal_generator.pre_nms_topk', {False: 7}),
        ('d2_faster_fpn', 'proposal_generator.anchor_generator.offset', 0.5),
        ('d2_faster_fpn', 'proposal_generator.box2box_transform.scale_clamp', 0.1),
        ('d2_faster_fpn', 'roi_heads.box_pooler.canonical_box_size', 80),
        ('d2_faster_fpn', 'roi_heads.box_predictor.test_topk_per_image', -1),
        ('d2_mask_fpn', 'proposal_generator.post_nms_topk', {False: 0}),
        ('d2_mask_fpn', 'roi_heads.box_predictor.test_score_thresh', 1),
        ('d2_mask_c4', 'roi_heads.box_predictor.test_topk_per_image', 0),
        ('d2_cascade_mask', 'proposal_generator.post_nms_topk', {False: 0}),
        ('d2_retinanet', 'test_score_thresh', 0.99),
        ('d2_retinanet', 'test_topk_candidates', 2),
        ('d2_retinanet', 'test_topk_candidates', 0),
        ('tv_faster', 'rpn.score_thresh', 0.99),
        ('tv_faster', 'rpn.min_size', 30),
        ('tv_faster', 'rpn._post_nms_top_n', {'testing': 3}),
        ('tv_faster', 'roi_heads.box_roi_pool.sampling_ratio', 0),
        ('tv_faster', 'roi_heads.box_roi_pool.map_levels.s0', 80),
        ('tv_faster', 'roi_heads.box_coder.weights', (2, 3, 1, 0.5)),
        ('tv_faster', 'roi_heads.detections_per_img', None),
        ('tv_mask', 'rpn.score_thresh', 2),
        ('tv_mask', 'roi_heads.score_thresh', 1),
        ('tv_retinanet', 'nms_thresh', 0.05),
        ('tv_retinanet', 'score_thresh', 1),
        ('tv_fcos', 'score_thresh', 0.7),
        ('tv_fcos', 'box_coder.normalize_by_size', False),
        ('tv_ssd', 'topk_candidates', 2),
        ('tv_ssd', 'topk_candidates', 0),
        ('tv_ssd', 'anchor_generator.steps', None),
    ],
)
def test_a_later_setting_takes_effect(name, path, value):
    theirs, ours = stock(name), accelerate(stock(name))
    before = predict(ours)
    for model in (theirs, ours):
        change(model, path, value)
    after = predict(ours)
    assert_same(after, predict(theirs), some=False)
    with pytest.raises(AssertionError):
        assert_same(after, before)


@pytest.mark.parametrize('name', ['tv_faster', 'tv_retinanet'])
def test_torchvisions_strides_follow_the_batch(name):
    theirs, ours = stock(name), accelerate(stock(name))
    for images in ([picture] for picture in pictures()):
        assert_same(predict(ours, images), predict(theirs, images))


@pytest.mark.parametrize('name', ['tv_mask', 'tv_fcos', 'tv_ssd'])
def test_a_double_model_keeps_its_type(name):
    images = [picture.double() for picture in pictures()]
    results = predict(accelerate(stock(name).double()), images)
    assert_same(results, predict(stock(name).double(), images))


def test_detectron2s_proposals_keep_logits_whose_scores_are_one():
    torch.manual_seed(0)
    model = enliven(build_model(config('COCO-Detection/rpn_R_50_FPN_1x.yaml')))
    batch = inputs(model, pictures())
    with torch.no_grad():
        model.proposal_generator.rpn_head.objectness_logits.weight *= 30
        expected, results = model(batch), accelerate(model)(batch)
    for ours, theirs in zip(results, expected, strict=True):
        ours, theirs = ours['proposals'], theirs['proposals']
        assert (theirs.objectness_logits.sigmoid() == 1).sum() > 5
        assert torch.equal(ours.objectness_logits, theirs.objectness_logits)
        boxes = ours.proposal_boxes.tensor, theirs.proposal_boxes.tensor
        torch.testing.assert_close(*boxes, atol=0.01, rtol=0)


@torch.no_grad()
def test_detectron2_still_gives_small_masks_and_takes_given_boxes():
    theirs, ours = stock('d2_mask_fpn'), accelerate(stock('d2_mask_fpn'))
    batch = inputs(ours, pictures())
    found = ours.inference(batch, do_postprocess=False)
    assert found[0].pred_masks.shape[1:] == (1, 28, 28)
    found[0].pred_boxes.tensor[1] = 5  # an empty box, whose row is dropped
    results, expected = (
        [
            as_fields(image)
            for image in model.inference(batch, [own[torch.arange(9)] for own in found])
        ]
        for model in (ours, theirs)
    )
    assert len(results[0]['masks']) == 8
    assert_same(results, expected)


def test_a_default_predictor_is_accelerated_in_place():
    predictor = DefaultPredictor(config('d2_mask_fpn'))
    predictor.model.load_state_dict(stock('d2_mask_fpn').state_dict())
    image = (pictures()[0] * 255).permute(1, 2, 0).numpy()
    expected = predictor(image)
    assert accelerate(predictor) is predictor
    with Ops() as ops:
        result = predictor(image)
    assert 'mmdet_asap::rpn_proposals' in ops.names
    assert result['instances'].image_size == expected['instances'].image_size
    assert_same([as_fields(result)], [as_fields(expected)])


@pytest.mark.parametrize('name', ['d2_faster_fpn', 'tv_faster'])
def test_gamma_lets_only_neighbours_compete(name):
    def overlaps(gamma):
        """The greatest IoU of two proposals of the only level that has any."""
        model, seen = stock(name), []
        rpn = getattr(model, 'rpn', None) or model.proposal_generator
        head = getattr(rpn, 'head', None) or rpn.rpn_head
        head.register_forward_hook(
            lambda _, __, maps: (
                [x + (torch.nan if i else 0) for i, x in enumerate(maps[0])],
                maps[1],
            )
        )
        rpn.register_forward_hook(lambda _, __, result: seen.append(result[0][0]))
        rpn.nms_thresh = 0.5
        predict(accelerate(model, gamma))
        boxes = seen[0] if name.startswith('tv') else seen[0].proposal_boxes.tensor
        return torchvision.ops.box_iou(boxes, boxes).triu(1).max()

    assert overlaps(None) == overlaps(0) <= 0.5 < overlaps(0.9)


def test_soft_masks_are_torchvisions_to_the_bit():
    generator = torch.Generator().manual_seed(0)
    corners = torch.rand(40, 2, 2, generator=generator).sort(1).values * torch.tensor([90, 70])
    boxes = corners.flatten(1)
    boxes[:3] = torch.tensor([[0, 0, 90, 70], [5, 5, 5, 5], [89.5, 69.5, 90, 70]])
    masks = torch.rand(40, 28, 28, generator=generator)
    expected = paste_masks_in_image(masks[:, None], boxes, (70, 90))[:, 0]
    assert torch.equal(soft_masks(masks, boxes, (70, 90), SoftMaskSettings()), expected)


@pytest.mark.parametrize(
    ('name', 'path', 'first_label'),
    [
        ('d2_faster_fpn', 'roi_heads.box_predictor.test_score_thresh', 0),
        ('tv_faster', 'roi_heads.score_thresh', 1),
    ],
)
def test_a_score_threshold_for_each_class(name, path, first_label):
    model, expected = accelerate(stock(name)), stock_results(name)[0]
    label = int(expected['labels'][0])
    floors = [1.0] * 5
    floors[label - first_label] = operator.attrgetter(path)(model)
    change(model, path, floors)
    found, own = predict(model)[0], expected['labels'] == label
    assert found['labels'].unique().tolist() == [label]
    torch.testing.assert_close(found['scores'][: own.sum()], expected['scores'][own])


def test_stock_code_never_gets_a_list_of_thresholds():
    model = accelerate(stock('tv_retinanet'))
    model.score_thresh = [0.1] * 6
    with pytest.raises(InputError, match='Gradients are on'):
        model(pictures())
