"""What an accelerated model can still do, and what is left alone."""

import copy
import logging
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchvision
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from torch import nn

from mmdet_asap import accelerate, explain
from mmdet_asap.errors import InputError
from tests.other_hosts.detectors import (
    Ops,
    as_fields,
    assert_same,
    config,
    enliven,
    inputs,
    logged,
    losses,
    pictures,
    predict,
    stock,
    stock_results,
)

pytestmark = pytest.mark.filterwarnings('error:mmdet_asap runs')
FALLS_BACK = 'mmdet_asap runs .* slower code'


def test_the_log_has_a_line_for_each_part(caplog):
    caplog.set_level(logging.INFO, 'mmdet_asap')
    accelerate(accelerate(nn.ModuleDict({'a': stock('d2_mask_c4'), 'b': stock('tv_mask')})), 0.4)
    lines = [message.removeprefix('mmdet_asap: ') for message in logged(caplog)]
    parts = [
        'masks of a (GeneralizedRCNN)',
        'proposals of a.proposal_generator (RPN)',
        'final boxes of a.roi_heads (Res5ROIHeads)',
        'RoI pooling of a.roi_heads.pooler (ROIPooler)',
        'masks of b.transform (GeneralizedRCNNTransform)',
        'proposals of b.rpn (RegionProposalNetwork)',
        'final boxes of b.roi_heads (RoIHeads)',
        'RoI pooling of b.roi_heads.box_roi_pool (MultiScaleRoIAlign)',
        'RoI pooling of b.roi_heads.mask_roi_pool (MultiScaleRoIAlign)',
    ]
    assert [line for line in lines if 'gamma' not in line] == 2 * [
        f'accelerated the {part}' for part in parts
    ]
    assert sum(line.endswith('uses ASAP-NMS with gamma=0.4 at test time') for line in lines) == 2


def test_a_classifier_and_a_needless_gamma_get_warnings(caplog):
    accelerate(torchvision.models.squeezenet1_1(), network='fp32')
    accelerate(stock('tv_ssd'), gamma=0.3)
    assert [message.split(': ')[1] for message in logged(caplog)] == [
        'left SqueezeNet',
        "network='fp32' has no effect",
        'gamma=0.3 has no effect',
    ]


@pytest.mark.parametrize(
    'name',
    ['d2_mask_c4', 'd2_keypoint_fpn', 'd2_cascade_mask', 'd2_retinanet', 'tv_mask', 'tv_ssd'],
)
def test_training_is_stocks(name):
    theirs, ours = stock(name), accelerate(stock(name), gamma=0.5, network='fp32')
    torch.testing.assert_close(losses(ours), losses(theirs), atol=0, rtol=0)
    gradients = [[p.grad for p in m.parameters() if p.grad is not None] for m in (ours, theirs)]
    assert gradients[1]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize('name', ['d2_cascade_mask', 'd2_retinanet', 'tv_mask', 'tv_fcos'])
@pytest.mark.parametrize('clone', [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_accelerated_too(name, clone):
    model = accelerate(stock(name), gamma=0.8, network='fp32')
    expected = predict(model)
    with Ops() as ops:
        assert_same(predict(clone(model)), expected)
    assert 'torchvision::nms' not in ops.names


@pytest.mark.parametrize('name', ['d2_faster_fpn', 'd2_retinanet', 'tv_mask', 'tv_ssd'])
def test_gradients_of_results_are_stocks_with_a_warning(name):
    def gradient(model):
        images = [picture.requires_grad_() for picture in pictures()[:1]]
        found = as_fields(model(inputs(model, images))[0])
        (found['scores'].sum() + found.get('masks', torch.zeros(1)).mean()).backward()
        return images[0].grad

    with pytest.warns(UserWarning, match=f'{FALLS_BACK}.*torch.no_grad'):
        ours = gradient(accelerate(stock(name)))
    theirs = gradient(stock(name))
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.parametrize(
    ('name', 'path', 'method'),
    [
        ('d2_mask_fpn', '', '_postprocess'),
        ('d2_mask_fpn', 'proposal_generator', 'predict_proposals'),
        ('d2_mask_fpn', 'proposal_generator.anchor_generator', 'forward'),
        ('d2_mask_fpn', 'roi_heads', '_forward_box'),
        ('d2_mask_fpn', 'roi_heads.box_predictor', 'inference'),
        ('d2_retinanet', '', 'inference_single_image'),
        ('tv_mask', 'rpn', 'filter_proposals'),
        ('tv_mask', 'roi_heads', 'postprocess_detections'),
        ('tv_mask', 'roi_heads.box_roi_pool', 'forward'),
        ('tv_mask', 'transform', 'postprocess'),
        ('tv_fcos', '', 'postprocess_detections'),
        ('tv_ssd', 'anchor_generator', '_grid_default_boxes'),
    ],
)
def test_a_subclass_with_its_own_code_is_left_with_the_reason(name, path, method, caplog):
    model, calls = stock(name), []
    part = model.get_submodule(path)
    original = getattr(part, method)

    def own(self, *args, **kwargs):
        calls.append(method)
        return original(*args, **kwargs)

    part.__class__ = type('Mine', (type(part),), {method: own})
    assert_same(predict(accelerate(model)), stock_results(name))
    (line,) = logged(caplog)
    assert line.startswith('mmdet_asap: left the ')
    assert f': Mine overrides {method}, which our code would skip' in line
    # Detectron2 calls this one by its class's name.
    assert calls or method == '_postprocess'


def agnostic(boxes, scores, labels, threshold):
    return torchvision.ops.nms(boxes, scores, threshold)[1::3]  # so that it always shows


@pytest.mark.parametrize('is_later', [False, True])
@pytest.mark.parametrize(
    ('name', 'function'),
    [
        ('d2_faster_fpn', 'detectron2.modeling.roi_heads.fast_rcnn.batched_nms'),
        ('d2_cascade_mask', 'detectron2.modeling.roi_heads.fast_rcnn.batched_nms'),
        ('d2_faster_fpn', 'detectron2.modeling.proposal_generator.proposal_utils.batched_nms'),
        ('d2_retinanet', 'detectron2.modeling.meta_arch.retinanet.batched_nms'),
        ('d2_retinanet', 'torchvision.ops.boxes.batched_nms'),
        ('tv_faster', 'torchvision.ops.boxes.batched_nms'),
        ('tv_ssd', 'torchvision.ops.boxes.batched_nms'),
    ],
)
def test_a_patched_function_is_not_skipped(name, function, is_later, monkeypatch):
    model, before = accelerate(stock(name)) if is_later else stock(name), stock_results(name)
    monkeypatch.setattr(function, agnostic)
    warnings.filterwarnings('ignore', FALLS_BACK)
    expected = predict(stock(name))
    assert not torch.equal(expected[0]['boxes'], before[0]['boxes'])
    assert_same(predict(accelerate(model) if not is_later else model), expected)


@pytest.mark.parametrize(
    ('name', 'path'),
    [
        ('d2_faster_fpn', 'proposal_generator.anchor_generator'),
        ('d2_faster_fpn', 'roi_heads.box_pooler.level_poolers.0'),
        ('tv_retinanet', 'anchor_generator'),
    ],
)
def test_a_hook_on_a_module_that_we_would_skip_is_called(name, path, caplog):
    model, calls = stock(name), []
    model.get_submodule(path).register_forward_hook(lambda *given: calls.append(path))
    assert_same(predict(accelerate(model)), stock_results(name))
    assert calls and 'has hooks' in logged(caplog)[0]


@torch.no_grad()
def test_masks_of_given_boxes_have_stocks_size():
    def masks(model):
        boxes = Boxes(torch.tensor([[10.0, 20, 60, 70]]))
        given = Instances((100, 120), pred_boxes=boxes, pred_classes=torch.tensor([1]))
        return model.inference([{'image': pictures()[0] * 255}], [given])[0]['instances'].pred_masks

    with Ops() as ops:
        ours = masks(accelerate(stock('d2_mask_fpn')))
    theirs = masks(stock('d2_mask_fpn'))
    assert 'mmdet_asap::paste_masks' in ops.names and ours.shape == theirs.shape == (1, 203, 290)
    assert (ours != theirs).sum() <= 2 < theirs.sum()


def test_anchors_on_a_device_are_read_once_for_each_change(monkeypatch):
    pytest.importorskip('torch._lazy.ts_backend').init()
    rpn, reads = accelerate(stock('d2_faster_fpn')).proposal_generator, []
    rpn.anchor_generator.to('lazy')
    to_list = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, 'tolist', lambda x: reads.append(x.is_cpu) or to_list(x))
    first = rpn.check_module(rpn).levels
    assert reads.count(False) == 5
    assert rpn.check_module(rpn).levels is first and reads.count(False) == 5
    next(iter(rpn.anchor_generator.cell_anchors)).mul_(2)
    assert rpn.check_module(rpn).levels[0].templates.equal(2 * first[0].templates)


@pytest.mark.parametrize('name', ['d2_mask_fpn', 'tv_mask', 'tv_ssd'])
def test_threads_share_a_model(name):
    images = [picture.flip(axes) for picture in pictures() for axes in ([], [1], [2], [1, 2])]
    expected = [predict(accelerate(stock(name), network='fp32'), [image]) for image in images]
    model = accelerate(stock(name), network='fp32')
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda image: predict(model, [image]), images))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_explain_changes_nothing_and_covers_the_layers():
    model = stock('tv_mask')
    kinds, rows = list(map(type, model.modules())), {row.path: row for row in explain(model)}
    assert list(map(type, model.modules())) == kinds
    assert (rows['rpn'].ours, rows['rpn'].is_applied) == ('proposals', False)
    assert 'network=' in rows['backbone'].reason
    assert all(row.ours and row.is_applied for row in explain(accelerate(model, network='fp32')))


def test_a_predictors_own_scores_are_used():
    theirs, ours = stock('d2_faster_fpn'), stock('d2_faster_fpn')
    for model in (theirs, ours):
        model.roi_heads.box_predictor.predict_probs = lambda outputs, proposals: (
            outputs[0].sigmoid().split(list(map(len, proposals)))
        )
    assert_same(predict(accelerate(ours)), predict(theirs))


def test_rotated_boxes_are_left_with_the_reasons(caplog):
    rotated = {
        'MODEL.PROPOSAL_GENERATOR.NAME': 'RRPN',
        'MODEL.ANCHOR_GENERATOR.NAME': 'RotatedAnchorGenerator',
        'MODEL.RPN.BBOX_REG_WEIGHTS': (1, 1, 1, 1, 1),
        'MODEL.ROI_HEADS.NAME': 'RROIHeads',
        'MODEL.ROI_BOX_HEAD.POOLER_TYPE': 'ROIAlignRotated',
        'MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS': (10, 10, 5, 5, 1),
    }
    model = build_model(config('d2_faster_fpn', **rotated))
    kinds = list(map(type, model.modules()))
    assert list(map(type, accelerate(model).modules())) == kinds
    assert [message.split(': ')[2].partition(',')[0] for message in logged(caplog)] == [
        'RRPN overrides predict_proposals',
        'RotatedFastRCNNOutputLayers overrides inference',
        'it pools with ROIAlignRotated',
    ]


def test_detectrons_older_pooling_is_kept():
    torch.manual_seed(0)
    older = {'MODEL.ROI_BOX_HEAD.POOLER_TYPE': 'ROIAlign'}
    model = enliven(build_model(config('d2_faster_fpn', **older)))
    expected = predict(model)
    assert_same(predict(accelerate(model)), expected)


def test_a_later_setting_that_a_stage_lacks_runs_stock_with_a_warning():
    theirs, ours = stock('tv_retinanet'), accelerate(stock('tv_retinanet'))
    theirs.detections_per_img = ours.detections_per_img = -2
    with pytest.warns(UserWarning, match=f'{FALLS_BACK}.*detections_per_img is -2'):
        assert_same(predict(ours), predict(theirs))


def test_scripting_is_refused_and_loses_nothing():
    tv, d2 = accelerate(stock('tv_faster')), accelerate(stock('d2_faster_fpn'))
    with pytest.raises(InputError, match='cannot be scripted: script the stock one'):
        torch.jit.script(tv)
    with pytest.raises(InputError, match='cannot be scripted: script the stock one'):
        torch.jit.script(d2)
    with Ops() as ops:
        assert_same(predict(tv), stock_results('tv_faster'))
    assert 'torchvision::nms' not in ops.names


class _Fields(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, image):
        return dict(as_fields(self.model(inputs(self.model, [image]))[0]))


@pytest.mark.parametrize('name', ['d2_faster_fpn', 'tv_faster', 'tv_retinanet'])
@torch.no_grad()
def test_a_trace_is_right_on_another_image(name):
    model, image = accelerate(stock(name)), pictures()[0]
    other = image.flip(2)
    with pytest.warns(UserWarning, match=f'{FALLS_BACK}.*A trace'):
        traced = torch.jit.trace(_Fields(model).eval(), image, strict=False, check_trace=False)
    assert_same([traced(other)], predict(stock(name), [other]))
