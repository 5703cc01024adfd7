import os

import pytest
import torch
from mmdet.models import BBoxHead, SingleRoIExtractor
from mmdet.registry import MODELS

from mmdet_asap import demo as weights
from mmdet_asap import ops
from mmdet_asap.cli import benchmark as command
from mmdet_asap.measure import timing
from mmdet_asap.measure.agreement import agreement
from mmdet_asap.measure.nms import generated, peers, real_boxes, recording, stages
from mmdet_asap.measure.nms.bench import PARTS
from mmdet_asap.measure.nms.cases import seeded, untied_scores
from mmdet_asap.models import ProposalNMS
from mmdet_asap.stages import PoolingSettings, pool
from tests.measure.benchmarks import benchmark, child_config, demo, saved
from tests.runs import refusal

SMALL = ['--max-iter', 2, '--repeat-num', 1, '--sizes', 10, 400, '--classes', 7]


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(timing, 'TURN', 0)
    monkeypatch.setattr(stages, '_PICTURE_SIZES', [(60, 80)])
    monkeypatch.setattr(generated, '_LEVELS', [(6, 8)])


def test_every_part_runs_on_the_demo_and_gives_stocks_results(tmp_path):
    result = benchmark('nms', tmp_path, *SMALL, '--no-peers', '--parts', *command._PARTS)
    assert set(result['tables']) == set(PARTS)
    assert result['environment']['threads'] == '1'
    for name, table in result['tables'].items():
        assert table['rows'] and (tmp_path / f'nms_{name}.png').exists()
        for row in table['rows']:
            if row['method'].startswith(('ours', 'exact', '2 threads')) and 'speed_up' in row:
                assert row['agreement'] > 99, row
    stock, exact, asap, floor = result['tables']['proposals']['rows'][:4]
    assert exact['speed_up'] == stock['ms'] / exact['ms']
    assert asap['over_floor'] == asap['ms'] / floor['ms']
    names = {row['case'] for row in result['tables']['detections']['rows']}
    assert names == {'greedy_faster_rcnn', 'retinanet'}


def test_a_wrong_rival_shows_and_an_interrupt_keeps_the_finished_cases(tmp_path, monkeypatch):
    def keeps_all(peer, boxes, scores, iou, limit):
        if limit == 300:
            raise KeyboardInterrupt
        return lambda: torch.arange(len(boxes))

    monkeypatch.setattr(peers, 'installed', lambda: {'OpenVINO': '1'})
    monkeypatch.setattr(peers, 'nms', keeps_all)
    with pytest.raises(SystemExit, match='130'):
        benchmark('nms', tmp_path, demo('greedy_faster_rcnn'), *SMALL, '--parts', 'boxes')
    last = saved('nms', tmp_path)['tables']['boxes']['rows'][-1]
    assert (last['case'], last['method']) == ('400 boxes, no limit', 'OpenVINO')
    assert last['agreement'] < 70


def test_recordings_serve_while_they_are_whole_and_the_weights_the_same(tmp_path, monkeypatch):
    heard, listen = [], recording._listen
    monkeypatch.setattr(recording, '_listen', lambda *args: heard.append(1) or listen(*args))
    state, checkpoint = torch.load(weights.checkpoint('retinanet')), tmp_path / 'weights.pth'
    flags = [demo('retinanet'), '--checkpoint', checkpoint, *SMALL, '--parts', 'proposals']

    def recorded():
        torch.save(state, checkpoint)
        os.utime(checkpoint, (0, 0))  # as from `cp -p`, or in a container's image
        heard.clear()
        notes = benchmark('nms', tmp_path, *flags)['tables']['proposals']['notes']
        assert 'needs a detector with an RPNHead' in notes[0]
        return len(heard)

    assert (recorded(), recorded()) == (2, 0)
    cut, flipped = (tmp_path / 'recordings').iterdir()
    os.truncate(cut, 1000)
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    assert recorded() == 2
    state['state_dict']['bbox_head.retina_cls.bias'] += 1
    (mine := tmp_path / 'recordings/mine.pt').touch()
    assert recorded() == 2
    assert mine.exists() and not cut.exists() and len(list(mine.parent.iterdir())) == 3


def test_recordings_past_the_memory_are_refused_at_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(recording, '_MAX_BYTES', 1_000_000)
    monkeypatch.setattr(recording, 'progress', lambda _: None)
    line = refusal(capsys, 'benchmark', 'nms', demo('retinanet'), '--work-dir', tmp_path)
    assert 'Give --max-iter 3 or less' in line
    assert len(list((tmp_path / 'recordings').iterdir())) == 1


class PeakNMS(ProposalNMS):
    def prefilter(self, base_anchors, stride):
        return lambda x: x.masked_fill(x < torch.max_pool2d(x, 3, 1, 1), torch.nan)


@pytest.mark.parametrize('command', ['nms', 'sweep'])
def test_a_users_own_method_gets_a_row_beside_stock(command, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS.module_dict, 'PeakNMS', PeakNMS)
    text = "model = dict(test_cfg=dict(rpn=dict(nms=dict(_delete_=True, type='PeakNMS'))))"
    flags = dict(
        nms=[*SMALL, '--parts', 'proposals'], sweep=['--gammas', 0.3, '--kept', '--alphas']
    )
    config = child_config(tmp_path, 'asap_faster_rcnn', text)
    tables = benchmark(command, tmp_path, config, *flags[command], '--max-iter', 1)['tables']
    rows = tables['proposals' if command == 'nms' else 'settings']['rows']
    same = {row.get('setting', row['method']): row.get('agreement') for row in rows}
    assert same['exact'] > 99 and 0 < same["the config's PeakNMS"] < 90


def test_heads_that_stay_stock_are_not_timed_as_ours(tmp_path, monkeypatch):
    monkeypatch.setattr(
        'mmdet.models.Shared2FCBBoxHead.predict_by_feat',
        lambda self, **arguments: BBoxHead.predict_by_feat(self, **arguments),
    )
    flags = ['--parts', 'proposals', 'detections', '--max-iter', 1, '--cfg-options']
    flags += ['model.test_cfg.rpn.nms.type=soft_nms', 'model.test_cfg.rpn.nms_pre=50']
    tables = benchmark('nms', tmp_path, demo('greedy_faster_rcnn'), *flags)['tables']
    assert not tables['proposals']['rows'] and 'soft_nms' in tables['proposals']['notes'][-1]
    assert not tables['detections']['rows'] and 'leaves' in tables['detections']['notes'][-1]


def needs(peer):
    if not peers.installed()[peer]:
        pytest.skip(f'{peer} is not installed')


@pytest.mark.parametrize('peer', peers._MODULES)
def test_a_peer_is_asked_for_the_same_nms(peer):
    needs(peer)
    boxes, scores = generated._awkward_boxes(500)['a tenth far away'].abs(), untied_scores(500, 0)
    boxes = torch.cat([boxes[:, :2], boxes[:, :2] + 30], 1)
    for limit in (20, 500):
        kept = ops.nms(boxes, scores, 0.2, max_num=limit)[1].tolist()
        assert len(kept) < 450 and peers.nms(peer, boxes, scores, 0.2, limit)().tolist() == kept
    if peer in peers.RUNTIMES:
        scores = torch.rand(500, 4, generator=seeded(0))
        rule = dict(type='nms', iou_threshold=0.2)
        kept = ops.multiclass_nms(boxes, scores, 0.5, rule, 300, return_inds=True)[2]
        rows = peers.multiclass_nms(peer, boxes, scores[:, :3], 0.2, 0.5, 300)()
        assert (3 * rows[:, 2] + rows[:, 1]).tolist() == kept.tolist()


@pytest.mark.parametrize('peer', ['torchvision', *peers.RUNTIMES])
@pytest.mark.parametrize(('ratio', 'aligned'), [(0, True), (2, False)])
def test_a_peer_is_asked_for_the_same_pooling_and_its_levels_are_merged(peer, ratio, aligned):
    needs(peer)
    settings = PoolingSettings((4, 8, 16, 32), (3, 5), ratio, aligned)
    stock = SingleRoIExtractor(dict(type='RoIAlign', output_size=7), 3, settings.strides)
    maps = [torch.rand(2, 3, 512 // s, 512 // s, generator=seeded(s)) for s in settings.strides]
    rois = torch.tensor([[side % 2, 3.5, 7, side, side] for side in (500, 21, 130, 30, 461)])
    found = stages._by_level(peer, stock, settings, maps, rois)()
    assert agreement(stages._sketch(found), stages._sketch(pool(maps, rois, settings))) == 100


def test_wrong_features_and_wrong_masks_show():
    features = torch.rand(50, 8, 7, 7, generator=seeded(0))
    for wrong in (features.roll(1, 0), features.mT, features + 1e-3):
        assert agreement(stages._sketch(wrong), stages._sketch(features)) < 10
    masks = torch.nn.functional.interpolate(features[:, :1], 60, mode='bilinear')[:, 0] > 0.5
    assert agreement(stages._edges(masks.roll(1, 0)), stages._edges(masks)) < 50


def test_tiled_images_do_not_overlap():
    images = [(torch.tensor([[0.0, 0, 50, 50]]), torch.ones(1), torch.zeros(1))] * 2
    boxes, scores, _ = real_boxes._inputs(images, 7)[1]
    assert len(ops.nms(boxes, scores, 0)[1]) == 7


def test_split_classes_share_their_parents_box_and_score():
    boxes, scores = torch.rand(6, 2, 4), torch.rand(6, 3)
    per_class, split = real_boxes._split_classes(boxes.flatten(1), scores, 5, 0)
    assert torch.equal(per_class.view(6, 5, 4)[:, 3], boxes[:, 1])
    torch.testing.assert_close(split[:, [0, 2, 4]].sum(1), scores[:, 0])
