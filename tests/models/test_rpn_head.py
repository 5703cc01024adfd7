import copy
import pickle

import pytest
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine import Config, ConfigDict, DefaultScope
from mmengine.structures import InstanceData

import mmdet_asap
from mmdet_asap.errors import InputError
from mmdet_asap.hosts.mmdet.settings import instances

GREEDY = dict(type='nms', iou_threshold=0.7)
ANCHORS = dict(type='AnchorGenerator', scales=[3, 6], ratios=[0.5, 1, 2], strides=[8, 16, 32])
CODER = dict(type='DeltaXYWHBBoxCoder')
METAS = [
    dict(img_shape=(150, 200), pad_shape=(160, 224), scale_factor=(1.5, 1.25)),
    dict(img_shape=(160, 120), pad_shape=(160, 224), scale_factor=(0.5, 0.5)),
]
VARIANTS = {
    'plain': {},
    'unequal strides': dict(anchor_generator={**ANCHORS, 'strides': [(8, 4), (16, 8), (32, 16)]}),
    'centre offset': dict(anchor_generator={**ANCHORS, 'center_offset': 0.5}),
    'no clipping': dict(bbox_coder={**CODER, 'clip_border': False}),
    'normalised': dict(bbox_coder={**CODER, 'target_means': [0.1] * 4, 'target_stds': [0.5] * 4}),
    'softmax': dict(loss_cls=dict(type='CrossEntropyLoss', use_sigmoid=False)),
    'centre clamp': dict(bbox_coder={**CODER, 'add_ctr_clamp': True, 'ctr_clamp': 4}),
    'box type': dict(bbox_coder={**CODER, 'use_box_type': True}),
    'legacy': dict(
        anchor_generator={**ANCHORS, 'type': 'LegacyAnchorGenerator', 'center_offset': 0.5},
        bbox_coder=dict(type='LegacyDeltaXYWHBBoxCoder'),
    ),
}


def proposal_cfg(nms=GREEDY, **changes):
    return ConfigDict({'nms_pre': 400, 'max_per_img': 300, 'min_bbox_size': 0, **changes}, nms=nms)


def build(kind='mmdet_asap.ASAPRPNHead', nms=GREEDY, **options):
    cfg = dict(type=kind, in_channels=4, feat_channels=4, anchor_generator=ANCHORS)
    with DefaultScope.overwrite_default_scope('mmdet'):
        return MODELS.build(ConfigDict({**cfg, 'test_cfg': proposal_cfg(nms), **options}))


def maps_for(head, seed=0):
    generator = torch.Generator().manual_seed(seed)
    scores, deltas = [], []
    for level, size in enumerate([(20, 28), (10, 14), (5, 7)]):
        shape = torch.Size([2, head.num_base_priors, *size])
        # No two logits are so close that their scores tie, as stock orders ties at random.
        ranks = torch.randperm(shape.numel(), generator=generator).reshape(shape) * 4**level
        logits = (ranks + level / 3) / 1500 - 2
        if not head.use_sigmoid_cls:
            background = torch.randn(shape, generator=generator)
            logits = torch.stack([logits + background, background], dim=2).flatten(1, 2)
        scores.append(logits)
        deltas.append(torch.randn(2, head.rpn_reg.out_channels, *size, generator=generator) / 4)
    return scores, deltas


def predict(head, maps=None, **options):
    return head.predict_by_feat(*(maps or maps_for(head)), batch_img_metas=METAS, **options)


def assert_same(results, expected):
    assert sum(map(len, expected)) > 0
    for ours, theirs in zip(results, expected, strict=True):
        assert set(ours.keys()) == set(theirs.keys())
        assert type(ours.bboxes) is type(theirs.bboxes)
        boxes = [get_box_tensor(result.bboxes) for result in (ours, theirs)]
        torch.testing.assert_close(*boxes, rtol=1e-5, atol=1e-3)
        torch.testing.assert_close(ours.scores, theirs.scores)
        torch.testing.assert_close(ours.labels, theirs.labels)


@pytest.mark.parametrize('variant', VARIANTS)
@pytest.mark.parametrize('nms', [GREEDY, dict(type='ASAPNMS', gamma=0)], ids=['nms', 'gamma 0'])
def test_the_exact_head_equals_stock(variant, nms):
    head, stock = build(nms=nms, **VARIANTS[variant]), build('RPNHead', **VARIANTS[variant])
    for seed, changes in enumerate([{}, {'min_bbox_size': 20}, {'nms_pre': -1, 'max_per_img': 50}]):
        maps, rescale = maps_for(head, seed), seed == 1
        assert_same(
            predict(head, maps, cfg=proposal_cfg(nms, **changes), rescale=rescale),
            predict(stock, maps, cfg=proposal_cfg(**changes), rescale=rescale),
        )


@pytest.mark.parametrize(
    'nms',
    [
        dict(type='ASAPNMS', gamma=0.6),
        dict(type='ASAPNMS', gamma=0, strided_above=4),
        dict(type='MaxPoolNMS'),
        dict(type='mmdet_asap.MaxPoolNMS', alpha=0.5, multi_scale=True, iou_threshold=0.7),
    ],
)
def test_the_fused_and_the_stepwise_stage_agree(nms):
    fused = predict(build(nms=nms))
    unclamped = {**CODER, 'add_ctr_clamp': True, 'ctr_clamp': 1e9}
    assert_same(predict(build(nms=nms, bbox_coder=unclamped)), fused)
    assert not torch.equal(fused[0].scores, predict(build())[0].scores)


@pytest.mark.parametrize('variant', ['plain', 'softmax'])
@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16, torch.float64])
def test_any_dtype_counts_as_its_values_in_fp32(variant, dtype):
    head = build(**VARIANTS[variant])
    maps = [[level.to(dtype) for level in levels] for levels in maps_for(head)]
    expected = predict(head, [[level.float() for level in levels] for levels in maps])
    with torch.autocast('cpu'):
        assert_same(predict(head, maps), expected)


@pytest.mark.parametrize('variant', ['plain', 'softmax'])
def test_nan_logits_give_no_proposals_of_the_usual_types(variant):
    head = build(**VARIANTS[variant])
    scores, deltas = maps_for(head)
    for result in predict(head, ([level * torch.nan for level in scores], deltas)):
        assert result.bboxes.shape == (0, 4) and result.labels.dtype == torch.int64


@pytest.mark.parametrize('variant', ['plain', 'softmax'])
@pytest.mark.parametrize(('limit', 'count'), [(-1, 1), (None, 1), (5, 1), (0, 0)])
def test_one_anchor_gives_one_proposal(variant, limit, count):
    anchor = {**ANCHORS, 'scales': [2], 'ratios': [1], 'strides': [8]}
    head = build(anchor_generator=anchor, **VARIANTS[variant])
    maps = [torch.zeros(2, head.rpn_cls.out_channels, 1, 1)], [torch.zeros(2, 4, 1, 1)]
    result = predict(head, maps, cfg=proposal_cfg(max_per_img=limit))[0]
    assert result.bboxes.tolist() == [[0, 0, 8, 8]] * count


def test_later_edits_to_the_config_take_effect():
    head, stock = build(), build('RPNHead')
    predict(head)
    for each in (head, stock):
        each.test_cfg.nms.iou_threshold, each.test_cfg.max_per_img = 0.4, 20
    assert_same(predict(head), predict(stock))


def test_a_used_head_can_be_copied_and_pickled():
    head = build(nms=dict(type='MaxPoolNMS'))
    expected = predict(head)
    assert_same(predict(copy.deepcopy(head)), expected)
    assert_same(predict(pickle.loads(pickle.dumps(head))), expected)


@pytest.mark.parametrize('variant', ['plain', 'softmax'])
def test_training_with_stock_weights_gives_stocks_losses_and_proposals(variant):
    train_cfg = Config.fromfile(mmdet_asap.config('greedy_faster_rcnn.py')).model.train_cfg.rpn
    options = {'train_cfg': train_cfg, **VARIANTS[variant]}
    torch.manual_seed(0)
    head, stock = build(**options), build('RPNHead', **options)
    head.load_state_dict(stock.state_dict())
    features = [torch.randn(2, 4, 160 // stride, 224 // stride) for stride in (8, 16, 32)]
    truth = InstanceData(bboxes=torch.tensor([[20.0, 30, 80, 90]]), labels=torch.tensor([0]))
    samples = [DetDataSample(metainfo=meta, gt_instances=truth) for meta in METAS]
    outcomes = []
    for each in (head, stock):
        torch.manual_seed(0)
        outcomes.append(each.loss_and_predict(features, samples, proposal_cfg(max_per_img=40)))
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0])
    assert_same(outcomes[0][1], outcomes[1][1])
    assert not outcomes[0][1][0].bboxes.requires_grad


@pytest.mark.parametrize(
    ('nms', 'cause'),
    [
        (dict(type='ASAPNMS', gamma=2), 'gamma is 2'),
        (dict(type='ASAPNMS', iou_threshold=-1), 'iou_threshold is -1'),
        (dict(type='ASAPNMS', gama=0.3), "'gama'"),
        (dict(type='MaxPoolNMS', alpha=0), 'alpha is 0'),
        (dict(type='MaxPoolNMS', gamma=0.3), '_delete_=True'),
        (dict(type='soft_nms', iou_threshold=0.5), "'soft_nms' is not supported"),
        ({**GREEDY, 'gamma': 0.3}, 'gamma=0, or add _delete_=True'),
        ({**GREEDY, 'class_agnostic': True}, 'class_agnostic is not supported'),
        (None, 'has no `nms`'),
    ],
)
def test_an_unsupported_option_is_refused_when_the_head_is_built(nms, cause):
    with pytest.raises(InputError, match=cause):
        build(nms=nms)


@pytest.mark.parametrize('name', ['_predict_by_feat_single', '_bbox_post_process'])
def test_an_override_that_would_never_run_is_refused(name):
    with pytest.raises(InputError, match=f'Mine overrides {name}'):
        build(type('Mine', (mmdet_asap.ASAPRPNHead,), {name: print}))
    build(type('Mine', (mmdet_asap.ASAPRPNHead,), {name: print, 'predict_by_feat': print}))


@pytest.mark.parametrize('variant', ['plain', 'softmax', 'legacy'])
def test_maps_that_do_not_fit_the_anchors_are_refused(variant):
    head = build(**VARIANTS[variant])
    scores, deltas = maps_for(head)
    for wrong in ([level[:, 1:] for level in scores], deltas), (scores[1:], deltas[1:]):
        with pytest.raises(InputError, match='anchor generator'):
            predict(head, wrong)


def test_cheap_results_equal_mmengines():
    fields = {'bboxes': torch.zeros(3, 4), 'scores': torch.ones(3)}
    assert vars(instances(**fields)) == vars(InstanceData(**fields))
