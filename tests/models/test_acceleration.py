import copy
import functools
import io
import logging
from importlib import import_module

import pytest
import torch
from mmdet.apis import init_detector
from mmdet.models import FasterRCNN, RetinaHead
from mmdet.models.task_modules import AnchorGenerator
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import Config, ConfigDict, DefaultScope
from mmengine.logging import MMLogger
from mmengine.structures import InstanceData
from torch import nn

import mmdet_asap
from mmdet_asap import accelerate
from mmdet_asap.errors import BuildError, InputError, Unsupported
from mmdet_asap.hosts.mmdet.table import settings_of
from mmdet_asap.ops.runtime import build as ops_build
from tests.models.stock_heads import (
    METAS,
    SIZE,
    STRIDES,
    assert_same,
    build,
    dense_head,
    nms_config,
    pyramid,
    twin,
)

CUSTOM_NMS = dict(type='lambda *a, **k: nms(*a, **k)', iou_threshold=0.4)
STOCK = mmdet_asap.config('demo/greedy_faster_rcnn.py')


@pytest.fixture(autouse=True)
def scope():
    with DefaultScope.overwrite_default_scope('mmdet'):
        yield


@pytest.fixture
def log(caplog):
    logger = MMLogger.get_current_instance()
    logger.addHandler(caplog.handler)
    level = logger.level
    logger.setLevel(logging.INFO)
    yield caplog
    logger.setLevel(level)
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope='module')
def parsed():
    return Config.fromfile(STOCK).model


@pytest.fixture
def cfg(parsed):
    return copy.deepcopy(parsed)


def detector(cfg, **changes):
    torch.manual_seed(0)
    return MODELS.build(ConfigDict({**cfg, **changes})).eval()


def images():
    batch = torch.randn(2, 3, *SIZE, generator=torch.Generator().manual_seed(0))
    return batch, [DetDataSample(metainfo=meta) for meta in METAS]


@torch.no_grad()
def predict(model):
    return [sample.pred_instances for sample in model.predict(*images())]


@torch.no_grad()
def propose(model):
    batch, samples = images()
    return model.rpn_head.predict(model.extract_feat(batch), samples)


def rpn_head(**changes):
    anchors = dict(type='AnchorGenerator', ratios=[1.0], scales=[4], strides=STRIDES)
    return dense_head('RPNHead', num_classes=1, anchor_generator=anchors, **changes)


def test_detections_keys_and_types_stay(cfg, log):
    stock, model = detector(cfg), detector(cfg)
    assert accelerate(model) is model
    assert 'accelerated rpn_head (RPNHead)' in log.text
    assert 'accelerated roi_head.bbox_head (Shared2FCBBoxHead)' in log.text
    assert_same(predict(model), predict(stock))
    assert list(model.state_dict()) == list(stock.state_dict())
    assert type(model) is FasterRCNN
    assert type(stock.rpn_head) in type(model.rpn_head).__bases__


def test_channels_last_model_gives_stock_detections(cfg, log):
    stock = detector(cfg)
    model = accelerate(detector(cfg)).to(memory_format=torch.channels_last)
    assert 'accelerated roi_head.bbox_roi_extractor (SingleRoIExtractor)' in log.text
    assert_same(predict(model), predict(stock))


def test_second_call_is_harmless(cfg):
    model = accelerate(detector(cfg), gamma=0.6)
    kinds, proposals = [type(module) for module in model.modules()], propose(model)
    accelerate(model)
    assert [type(module) for module in model.modules()] == kinds
    assert_same(propose(model), proposals)
    assert accelerate(model, gamma=0.1).rpn_head.test_cfg.nms.gamma == 0.1


def test_copies_and_pickles(cfg):
    model = accelerate(detector(cfg), gamma=0.6)
    expected = predict(model)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert type(other.rpn_head) is type(model.rpn_head)
        assert other.rpn_head.test_cfg is other.test_cfg.rpn
        assert_same(predict(other), expected)


def test_gamma_gives_asap_proposals_and_spares_the_config(cfg):
    before = copy.deepcopy(cfg.test_cfg)
    stock, model = detector(cfg), accelerate(detector(cfg), gamma=0.8)
    assert cfg.test_cfg == before and model.train_cfg == stock.train_cfg
    greedy = propose(stock)

    cfg.rpn_head.type = 'mmdet_asap.ASAPRPNHead'
    cfg.test_cfg.rpn.nms.update(type='ASAPNMS', gamma=0.8)
    assert_same(propose(model), propose(detector(cfg)))
    assert not torch.equal(propose(model)[0].bboxes, greedy[0].bboxes)


def test_gamma_keeps_strided_placement(cfg):
    cfg.rpn_head.type = 'mmdet_asap.ASAPRPNHead'
    cfg.test_cfg.rpn.nms = dict(type='ASAPNMS', iou_threshold=0.6, strided_above=3)
    model = accelerate(detector(cfg), gamma=0.5)
    assert model.test_cfg.rpn.nms == {**cfg.test_cfg.rpn.nms, 'gamma': 0.5}


def test_training_is_unchanged_by_gamma(cfg):
    losses = []
    for model in (detector(cfg), accelerate(detector(cfg), gamma=0.9)):
        batch, samples = images()
        for sample in samples:
            boxes = torch.tensor([[10.0, 10, 60, 70]])
            sample.gt_instances = InstanceData(bboxes=boxes, labels=torch.tensor([1]))
        torch.manual_seed(0)
        losses.append(model.loss(batch, samples))
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize('gamma', [None, 0.3])
def test_later_edits_take_effect(cfg, gamma):
    model = accelerate(detector(cfg), gamma)
    predict(model)
    model.test_cfg.rpn.max_per_img, model.test_cfg.rcnn.max_per_img = 9, 3
    assert (len(propose(model)[0]), len(predict(model)[0])) == (9, 3)


def test_test_cfg_may_be_a_config(cfg):
    model = detector(cfg)
    model.test_cfg = Config(dict(model.test_cfg))
    model.test_cfg.rpn = Config(dict(model.test_cfg.rpn))
    model.rpn_head.test_cfg = model.test_cfg.rpn
    accelerate(model, gamma=0.8)
    assert model.rpn_head.test_cfg is model.test_cfg.rpn
    assert_same(propose(model), propose(accelerate(detector(cfg), gamma=0.8)))


def test_nested_and_wrapped_models(cfg, log):
    model = MODELS.build(ConfigDict(type='SoftTeacher', detector=cfg, semi_train_cfg={}))
    accelerate(nn.DataParallel(model), gamma=0.3)
    for name in ('student', 'teacher'):
        assert f'accelerated module.{name}.rpn_head' in log.text
        assert getattr(model, name).test_cfg.rpn.nms.gamma == 0.3


class OwnPostProcessing(RetinaHead):
    def _bbox_post_process(self, results, **arguments):
        return results[:1]


class OwnLoss(RetinaHead):
    def loss_by_feat(self, *arguments):
        return {}


def test_subclass_with_its_own_post_processing_is_left(log):
    head = accelerate(OwnPostProcessing(3, 8, feat_channels=8, test_cfg=nms_config()))
    assert type(head) is OwnPostProcessing
    assert 'left OwnPostProcessing: OwnPostProcessing overrides _bbox_post_process' in log.text
    assert log.records[-1].levelno == logging.WARNING


def test_other_subclasses_are_accelerated(log):
    head = accelerate(OwnLoss(3, 8, feat_channels=8))
    assert 'accelerated OwnLoss' in log.text and head.loss_by_feat() == {}


def test_patched_instance_is_left(log):
    head = dense_head()
    head._bbox_post_process = print
    assert type(accelerate(head)) is RetinaHead and 'replaced on the instance' in log.text


@pytest.mark.parametrize('make', [dense_head, rpn_head])
def test_unsupported_nms_is_left(make, log):
    head = make(test_cfg=nms_config(nms=CUSTOM_NMS))
    assert type(accelerate(copy.deepcopy(head))) is type(head) and 'is not supported' in log.text


@pytest.mark.parametrize(('make', 'kind'), [(rpn_head, 'nms'), (dense_head, 'soft_nms')])
@torch.no_grad()
def test_nms_that_a_python_config_imports(make, kind, log, tmp_path):
    path = tmp_path / 'imports.py'
    path.write_text(f'from mmcv.ops import {kind}\nrule = dict(type={kind}, iou_threshold=0.4)')
    stock, features = make(test_cfg=nms_config(nms=Config.fromfile(path).rule)), pyramid()
    ours = accelerate(copy.deepcopy(stock))
    assert f'accelerated {type(stock).__name__}' in log.text
    assert_same(*(head.predict(features, images()[1]) for head in (ours, stock)))


class Shifted(AnchorGenerator):
    def single_level_grid_priors(self, *arguments, **options):
        return super().single_level_grid_priors(*arguments, **options) + 3


def shifted_retina():
    head = dense_head()
    head.prior_generator.__class__ = Shifted
    return head


@pytest.mark.parametrize(
    ('make', 'reason'),
    [
        (shifted_retina, 'Shifted overrides single_level_grid_priors'),
        (lambda: rpn_head(test_cfg=nms_config(nms=dict(type='soft_nms'))), "'soft_nms' is not"),
    ],
)
@torch.no_grad()
def test_head_that_keeps_its_own_decoding(make, reason, log):
    stock, features = make(), pyramid()
    ours = accelerate(copy.deepcopy(stock))
    assert 'accelerated the NMS of' in log.text and reason in log.text
    assert_same(*(head.predict(features, images()[1]) for head in (ours, stock)))


@torch.no_grad()
def test_rpn_goes_on_running_what_only_stock_supports():
    stock = rpn_head()
    ours, maps = twin(stock), stock(pyramid())
    options = dict(batch_img_metas=METAS, cfg=nms_config(nms=dict(type='soft_nms')))
    with pytest.warns(UserWarning, match='slower code'):
        assert_same(*(head.predict_by_feat(*maps, **options) for head in (ours, stock)))
    with pytest.raises(InputError, match='gamma'):
        ours.predict_by_feat(*maps, None, METAS, nms_config(nms=dict(type='ASAPNMS', gamma=2)))


def fewer(function):
    """Wraps a function of MMDetection so that its results show it."""

    @functools.wraps(function)
    def patched(*args, **kwargs):
        result = function(*args, **kwargs)
        return result / 2 if torch.is_tensor(result) else tuple(part[:2] for part in result)

    return patched


@pytest.mark.filterwarnings('ignore:.*slower code')
@pytest.mark.parametrize('is_later', [False, True])
@pytest.mark.parametrize(
    ('kind', 'module', 'name'),
    [
        ('RetinaHead', 'mmdet.models.dense_heads.base_dense_head', 'batched_nms'),
        ('RetinaHead', 'mmcv.ops.nms', 'nms'),
        ('RetinaHead', 'mmdet.models.task_modules.coders.delta_xywh_bbox_coder', 'delta2bbox'),
        ('FoveaHead', 'mmdet.models.dense_heads.base_dense_head', 'batched_nms'),
    ],
)
@torch.no_grad()
def test_a_patched_function_is_not_skipped(kind, module, name, is_later, monkeypatch):
    points = dict(strides=STRIDES, base_edge_list=STRIDES) if kind == 'FoveaHead' else {}
    stock, features, module = dense_head(kind, **points), pyramid(), import_module(module)
    ours = accelerate(copy.deepcopy(stock)) if is_later else copy.deepcopy(stock)
    before = ours.predict(features, images()[1])[0]
    monkeypatch.setattr(module, name, fewer(getattr(module, name)))
    expected = stock.predict(features, images()[1])
    assert not torch.equal(expected[0].bboxes, before.bboxes)
    assert_same((ours if is_later else accelerate(ours)).predict(features, images()[1]), expected)


def test_nothing_to_do_is_said(log):
    accelerate(nn.Linear(1, 1), gamma=0.3)
    assert 'left Linear' in log.text and 'gamma=0.3 has no effect' in log.text
    accelerate(build('TridentRoIHead', num_branch=2, test_branch_idx=0, test_cfg=dict(top=1)))
    assert 'its test_cfg asks for no NMS' in log.text


def test_errors_change_nothing(cfg, monkeypatch):
    model = detector(cfg)
    kinds = [type(module) for module in model.modules()]
    with pytest.raises(InputError, match='gamma is 3'):
        accelerate(model, gamma=3)
    with pytest.raises(InputError, match='built model'):
        accelerate(cfg)

    def fail():
        raise BuildError('no compiler')

    monkeypatch.setattr(ops_build, 'load', fail)
    with pytest.raises(BuildError):
        accelerate(model)
    assert [type(module) for module in model.modules()] == kinds


def test_accelerated_type_under_init_detector(cfg):
    options = {'type': 'mmdet_asap.accelerated', 'base_type': 'FasterRCNN', 'gamma': 0.5}
    options = {f'model.{key}': value for key, value in options.items()}
    with pytest.warns(UserWarning, match='checkpoint is None'):
        model = init_detector(STOCK, palette='random', device='cpu', cfg_options=options)
    expected = accelerate(detector(cfg), gamma=0.5)
    model.load_state_dict(expected.state_dict())
    assert_same(predict(model), predict(expected))
    assert_same(propose(model), propose(expected))


def test_accelerated_type_needs_a_base(cfg):
    with pytest.raises(InputError, match='base_type'):
        detector(cfg, type='mmdet_asap.accelerated')


def test_both_names_of_the_threshold_are_refused_as_in_stock(log):
    head = accelerate(dense_head(test_cfg=nms_config(nms=dict(iou_threshold=0.5, iou_thr=0.9))))
    assert 'left RetinaHead: Got both iou_threshold=0.5 and its older name' in log.text
    with pytest.raises(AssertionError, match='iou_thr'):
        head.predict(pyramid(), images()[1])


def test_settings_or_their_absence_come_from_one_function():
    stock = rpn_head(test_cfg=nms_config(nms_pre=7))
    for head in (stock, twin(stock)):
        settings = settings_of(head, head.test_cfg)
        assert (settings.candidates, settings.limit, settings.iou_threshold) == (7, 50, 0.47)
    with pytest.raises(Unsupported, match='Shifted overrides single_level_grid_priors'):
        settings_of(shifted_retina(), nms_config())
    with pytest.raises(Unsupported, match='overrides _bbox_post_process'):
        settings_of(OwnPostProcessing(3, 8), nms_config())


def test_accelerating_an_accelerated_config_again_names_the_cause():
    with pytest.raises(InputError, match='already accelerated'):
        mmdet_asap.accelerated(base_type='mmdet_asap.accelerated')
