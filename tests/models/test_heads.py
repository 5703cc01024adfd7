"""Every kind of head that is accelerated gives stock's detections."""

import copy
import pickle

import mmcv.ops
import mmdet.models.dense_heads.base_dense_head as base_dense_head
import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine import ConfigDict
from mmengine.structures import InstanceData

from mmdet_asap import accelerate
from mmdet_asap.hosts.mmdet import own_code
from mmdet_asap.hosts.mmdet.table import HEADS, accelerate_stages
from tests.models.stock_heads import (
    CHANNELS,
    CLASSES,
    METAS,
    SIZE,
    STRIDES,
    assert_same,
    box_head,
    build,
    dense_head,
    extent_of,
    nms_config,
    pyramid,
    rois,
    twin,
)


def anchors(kind='AnchorGenerator', **changes):
    usual = dict(type=kind, ratios=[1.0], scales=[4], strides=STRIDES)
    return dict(anchor_generator={**usual, **changes})


ONE = anchors()
THREE = anchors(ratios=[0.5, 1.0, 2.0])
POINTS = dict(strides=STRIDES)
DISTANCES = dict(bbox_coder=dict(type='DistancePointBBoxCoder'))
GN = dict(norm_cfg=dict(type='GN', num_groups=4))
RTMDET = dict(
    anchor_generator=dict(type='MlvlPointGenerator', offset=0, **POINTS), **DISTANCES, **GN
)
OCTAVES = dict(
    type='AnchorGenerator', octave_base_scale=4, scales_per_octave=3, ratios=[1.0], **POINTS
)
GUIDED = dict(approx_anchor_generator=OCTAVES, square_anchor_generator=ONE['anchor_generator'])
SSD = dict(in_channels=[CHANNELS] * 5, **THREE)
CORNERS = dict(
    feat_channels=...,
    num_feat_levels=1,
    test_cfg=nms_config(
        corner_topk=100,
        local_maximum_kernel=3,
        nms=dict(type='soft_nms', iou_threshold=0.5, method='gaussian'),
    ),
)

WHOLE = {
    'ATSSHead': ONE,
    'AutoAssignHead': POINTS,
    'CenterNetUpdateHead': POINTS,
    'CondInstBboxHead': POINTS,
    'DDODHead': dict(use_dcn=False, **ONE),
    'FCOSHead': POINTS,
    'FSAFHead': dict(bbox_coder=dict(type='TBLRBBoxCoder'), **ONE),
    'FreeAnchorRetinaHead': {},
    'GFLHead': ONE,
    'LDHead': dict(loss_ld=dict(type='KnowledgeDistillationKLDivLoss'), **ONE),
    'NASFCOSHead': POINTS,
    'PISARetinaHead': {},
    'PISASSDHead': SSD,
    'RPNHead': dict(num_classes=1, **THREE),
    'RTMDetInsSepBNHead': dict(test_cfg=nms_config(mask_thr_binary=0.5), **RTMDET),
    'RTMDetSepBNHead': RTMDET,
    'RetinaHead': {},
    'RetinaSepBNHead': dict(num_ins=5, **THREE),
    'SSDHead': SSD,
    'TOODHead': dict(stacked_convs=2, **ONE),
    'VFNetHead': POINTS,
    'YOLOFHead': dict(bbox_coder=dict(type='DeltaXYWHBBoxCoder', add_ctr_clamp=True), **THREE),
    'YOLOXHead': POINTS,
}
NMS_ONLY = {
    'CentripetalHead': dict(corner_emb_channels=0, **CORNERS),
    'CornerHead': CORNERS,
    'FoveaHead': POINTS,
    'GARPNHead': dict(num_classes=1, test_cfg=nms_config(nms_post=30), **GUIDED),
    'GARetinaHead': GUIDED,
    'PAAHead': ONE,
    'RepPointsHead': dict(point_feat_channels=CHANNELS),
    'SABLRetinaHead': {},
    'YOLOV3Head': dict(
        in_channels=[CHANNELS] * 3,
        out_channels=[CHANNELS] * 3,
        feat_channels=...,
        test_cfg=nms_config(conf_thr=0.005),
    ),
}
LEVELS = {'CornerHead': (4,), 'CentripetalHead': (4,), 'YOLOV3Head': (32, 16, 8)}


def samples():
    extra = dict(batch_input_shape=SIZE, border=[0, SIZE[0], 0, SIZE[1]])
    return [DetDataSample(metainfo={**meta, **extra}) for meta in METAS]


@pytest.mark.parametrize('kind', [*WHOLE, *NMS_ONLY])
@torch.no_grad()
def test_dense_head_equals_stock(kind, monkeypatch):
    stock = dense_head(kind, **{**WHOLE, **NMS_ONLY}[kind])
    ours = copy.deepcopy(stock)
    (outcome,) = accelerate_stages(ours)
    assert extent_of(outcome) == ('whole' if kind in WHOLE else 'nms')
    features = pyramid(strides=LEVELS.get(kind, STRIDES))
    expected = stock.predict(features, samples(), rescale=True)

    forbid_mmcv(monkeypatch)
    ours = pickle.loads(pickle.dumps(ours))
    assert_same(ours.predict(features, samples(), rescale=True), expected)


def forbid_mmcv(monkeypatch):
    monkeypatch.setitem(mmcv.ops.nms.__globals__, 'ext_module', None)


@torch.no_grad()
def test_cascade_rpn_equals_stock(monkeypatch):
    usual = dict(type='StageCascadeRPNHead', in_channels=CHANNELS, feat_channels=CHANNELS, **ONE)
    stages = [
        dict(with_cls=False, bridged_feature=True, **usual),
        dict(adapt_cfg=dict(type='offset'), **usual),
    ]
    stock = build(
        'CascadeRPNHead',
        num_classes=1,
        num_stages=2,
        stages=stages,
        train_cfg=[None, None],
        test_cfg=nms_config(),
    )
    features = pyramid()
    expected = stock.predict(features, samples())
    forbid_mmcv(monkeypatch)
    assert_same(twin(stock, 'nms').predict(features, samples()), expected)


@pytest.mark.parametrize(
    ('kind', 'arguments'),
    [
        ('BBoxHead', dict(with_avg_pool=True)),
        ('Shared2FCBBoxHead', {}),
        ('Shared4Conv1FCBBoxHead', dict(conv_out_channels=8, reg_class_agnostic=True)),
        ('SCNetBBoxHead', dict(num_shared_fcs=1)),
        ('SABLHead', {}),
    ],
)
@torch.no_grad()
def test_box_head_equals_stock(kind, arguments, monkeypatch):
    if kind == 'SABLHead':
        widths = ('cls_in', 'reg_in', 'reg_offset_out', 'reg_cls_out')
        stock = build(kind, num_classes=CLASSES, **{f'{name}_channels': 4 for name in widths})
    else:
        stock = box_head(kind, **arguments)
    boxes = rois()
    scores, codes = stock(torch.randn(len(boxes), 4, 7, 7))
    inputs = [boxes], [scores], [codes], METAS[1:], nms_config(), True
    expected = stock.predict_by_feat(*inputs)
    ours = twin(stock, 'nms' if kind == 'SABLHead' else 'whole')
    forbid_mmcv(monkeypatch)
    assert_same(ours.predict_by_feat(*inputs), expected)


def detections():
    labels = torch.randint(CLASSES, (100,))
    return InstanceData(bboxes=rois()[:, 1:], scores=torch.rand(100), labels=labels)


def test_trident_merge_equals_stock(monkeypatch):
    stock = build('TridentRoIHead', num_branch=2, test_branch_idx=-1, test_cfg=nms_config())
    branches = [detections(), detections()]
    expected = stock.merge_trident_bboxes(branches)
    forbid_mmcv(monkeypatch)
    assert_same([twin(stock, 'nms').merge_trident_bboxes(branches)], [expected])


def test_tta_merge_equals_stock(monkeypatch):
    module = torch.nn.Module()
    module.test_step = None
    stock = build('DetTTAModel', module=module, tta_cfg=ConfigDict(nms_config()))
    metas = [dict(ori_shape=SIZE, flip=flip, flip_direction='horizontal') for flip in (False, True)]
    views = [DetDataSample(metainfo=meta, pred_instances=detections()) for meta in metas]
    (expected,) = stock.merge_preds([copy.deepcopy(views)])
    forbid_mmcv(monkeypatch)
    (merged,) = twin(stock, 'nms').merge_preds([views])
    assert_same([merged.pred_instances], [expected.pred_instances])


def test_every_kind_of_head_is_compared():
    apart = {'BBoxHead', 'SABLHead', 'StageCascadeRPNHead', 'TridentRoIHead', 'DetTTAModel'}
    by_subclass = {'BaseDenseHead', 'GuidedAnchorHead', 'RTMDetInsHead'}
    taken = {stock.__name__ for stock, entry in HEADS.items() if isinstance(entry, type)}
    assert taken <= {*WHOLE, *NMS_ONLY, *apart, *by_subclass}


def test_swapping_ops_leaves_mmdet_alone():
    stock = dense_head('FoveaHead', **POINTS)
    ours = twin(stock, 'nms')
    assert base_dense_head.batched_nms is mmcv.ops.batched_nms
    assert stock._bbox_post_process.__globals__ is vars(base_dense_head)
    assert (
        ours._bbox_post_process.__wrapped__.__globals__['batched_nms'] is not mmcv.ops.batched_nms
    )


def test_a_head_in_which_nothing_can_be_swapped_is_not_called_accelerated(monkeypatch):
    monkeypatch.setattr(own_code, '_OURS', {})
    head = dense_head('FoveaHead', **POINTS)
    head.__class__ = type('Mine', (type(head),), {})
    (outcome,) = accelerate_stages(head)
    assert extent_of(outcome) == 'stock' and 'calls no NMS or top-k' in outcome.reason
    assert type(head).__name__ == 'Mine'


@pytest.mark.filterwarnings('ignore:.*slower code')
@pytest.mark.parametrize('kind', ['RetinaHead', 'GFLHead', 'YOLOXHead', 'FoveaHead', 'RPNHead'])
@pytest.mark.parametrize('later', [False, True])
@pytest.mark.parametrize(
    'changes',
    [
        dict(nms=dict(type='nms', iou_threshold=1.1)),
        dict(nms=dict(type='nms', iou_threshold=-1)),
        dict(score_thr=torch.linspace(0.005, 0.5, CLASSES)),
        dict(nms_pre=0),
        dict(nms_pre=np.int64(20), max_per_img=np.int32(9), score_thr=np.float32(0.005)),
    ],
    ids=['IoU 1.1', 'IoU -1', 'a threshold a class', 'nms_pre=0', 'numpy'],
)
@torch.no_grad()
def test_any_config_that_stock_runs_gives_its_result(kind, later, changes):
    if kind == 'YOLOXHead' and torch.is_tensor(changes.get('score_thr')):
        changes = dict(score_thr=torch.tensor([0.005]))  # stock compares one score a cell
    arguments = {**WHOLE, **NMS_ONLY}[kind]
    stock = dense_head(kind, **arguments, test_cfg=nms_config(**{} if later else changes))
    ours = accelerate(copy.deepcopy(stock))
    maps = stock(pyramid())
    for head in (ours, stock):
        head.test_cfg.update(changes)
    results = [head.predict_by_feat(*maps, batch_img_metas=METAS) for head in (ours, stock)]
    assert_same(*results, at_least=int(changes.get('nms_pre') != 0))


def shifted(method):
    return lambda *arguments, **options: method(*arguments, **options) + 3


def max_pool_3x3_s2(method):
    return lambda *arguments, **options: method(*arguments, **options)[::2]


EDITS = {
    'anchors replaced': lambda head: setattr(
        head.prior_generator, 'base_anchors', [2 * a for a in head.prior_generator.base_anchors]
    ),
    'anchors scaled in place': lambda head: head.prior_generator.base_anchors[0].data.mul_(2),
    'a stride': lambda head: head.prior_generator.strides.__setitem__(0, (6, 6)),
    'the grid': lambda head: setattr(
        head.prior_generator,
        'single_level_grid_priors',
        shifted(head.prior_generator.single_level_grid_priors),
    ),
    'the decoding': lambda head: setattr(
        head.bbox_coder, 'decode', shifted(head.bbox_coder.decode)
    ),
    'the clipping': lambda head: setattr(head.bbox_coder, 'clip_border', False),
    'the last step': lambda head: setattr(
        head, '_bbox_post_process', max_pool_3x3_s2(head._bbox_post_process)
    ),
}


@pytest.mark.filterwarnings('ignore:.*slower code')
@pytest.mark.parametrize('kind', ['RetinaHead', 'RPNHead'])
@pytest.mark.parametrize('edit', EDITS)
@torch.no_grad()
def test_a_change_to_a_head_that_has_run_takes_effect(kind, edit):
    stock = dense_head(kind, **WHOLE[kind])
    ours, features = twin(stock), pyramid()
    before = ours.predict(features, samples())
    for head in (ours, stock):
        EDITS[edit](head)
    after = ours.predict(features, samples())
    assert_same(after, stock.predict(features, samples()))
    assert not torch.equal(before[0].bboxes, after[0].bboxes)


@torch.no_grad()
def test_a_patch_to_mmdetection_itself_takes_effect(monkeypatch):
    stock = dense_head()
    ours, features = twin(stock), pyramid()
    owner = base_dense_head.BaseDenseHead
    monkeypatch.setattr(owner, '_bbox_post_process', max_pool_3x3_s2(owner._bbox_post_process))
    with pytest.warns(UserWarning, match='was patched'):
        assert_same(*(head.predict(features, samples()) for head in (ours, stock)))


@pytest.mark.parametrize('kind', ['RetinaHead', 'RPNHead'])
@torch.no_grad()
def test_running_adds_nothing_to_a_pickle_and_a_result_holds_only_its_rows(kind):
    head = twin(dense_head(kind, **WHOLE[kind]))
    before = len(pickle.dumps(head)), set(vars(head))
    result = head.predict(pyramid(), samples())[0]
    assert (len(pickle.dumps(head)), set(vars(head))) == before
    assert result.bboxes.untyped_storage().nbytes() <= 3 * 16 * len(result)


@pytest.mark.filterwarnings('ignore')
@pytest.mark.parametrize('kind', ['RetinaHead', 'RPNHead'])
@torch.no_grad()
def test_a_trace_follows_the_number_of_boxes(kind):
    stock = dense_head(kind, **WHOLE[kind], test_cfg=nms_config(max_per_img=1000))
    ours = accelerate(copy.deepcopy(stock), gamma=0)

    def boxes(logits, deltas):
        return ours.predict_by_feat(logits, deltas, batch_img_metas=METAS)[0].bboxes

    first, second = (tuple(stock(pyramid())) for _ in range(2))
    traced = torch.jit.trace(boxes, first, check_trace=False)
    assert len(boxes(*first)) != len(boxes(*second))
    torch.testing.assert_close(traced(*second), boxes(*second))


def test_init_cfg_still_finds_mmcvs_layers():
    stock = dense_head('GARetinaHead', **GUIDED)
    ours = accelerate(copy.deepcopy(stock))
    assert type(ours.retina_reg) is not type(stock.retina_reg)
    for head in (stock, ours):
        torch.manual_seed(0)
        head.init_weights()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
