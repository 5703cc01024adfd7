import json
import shutil

import pytest
import torch
from mmdet.models.roi_heads import StandardRoIHead
from mmdet.structures.bbox import bbox_overlaps

from mmdet_asap import demo as weights
from mmdet_asap.measure.proposals import Setting
from mmdet_asap.measure.sweep import second_stage
from mmdet_asap.measure.sweep.curves import gamma_curves
from mmdet_asap.measure.sweep.pairs import Pairs
from mmdet_asap.measure.sweep.run import Sweep
from tests.measure.benchmarks import benchmark, child_config, demo, saved

SMALL = ['--max-iter', 2, '--gammas', 0.7, '--kept', 30, '--alphas']
FEWER = ['--cfg-options', 'model.test_cfg.rpn.max_per_img=100']


def settings(result):
    return {(row['setting'], row['kept']): row for row in result['tables']['settings']['rows']}


@pytest.mark.parametrize(
    'parent, text',
    [
        ('greedy_faster_rcnn', "custom_hooks = [dict(type='mmdet_asap.ASAPHook', gamma=0.1)]"),
        ('asap_cascade_rcnn', 'model = dict(gamma=0.1)'),
    ],
)
def test_the_advised_line_gives_the_swept_map_in_a_whole_run(tmp_path, monkeypatch, parent, text):
    # Which setting is best depends on the machine's times.
    chosen = Setting('ASAP', 30, 0.7)
    monkeypatch.setattr('mmdet_asap.measure.advice.choose', lambda *_: (chosen, []))
    config = child_config(tmp_path, parent, text)
    result = benchmark('sweep', tmp_path, config, *SMALL, *FEWER)
    rows = settings(result)
    for kept in (30, 100):
        assert rows['exact', kept]['agreement'] == 100
        assert rows['exact', kept]['ap'] == pytest.approx(rows['stock', kept]['ap'])
        assert rows['ASAP gamma=0.7', kept]['iou_tests'] < rows['exact', kept]['iou_tests']
    swept = rows['ASAP gamma=0.7', 30]
    assert swept['ap'] < rows['stock', 30]['ap']
    rest = [row['model_ms'] - row['ms'] for row in (swept, rows['exact', 30], rows['exact', 100])]
    assert 0 < rest[0] == pytest.approx(rest[1]) != rest[2]
    (tmp_path / 'advised.py').write_text(f"_base_ = 'child.py'\n{result['advice'][-1]}\n")
    whole = benchmark('fps', tmp_path, tmp_path / 'advised.py', '--max-iter', 2, '--num-warmup', 0)
    assert whole['tables']['fps']['rows'][0]['ap'] == pytest.approx(swept['ap'])


def test_the_roi_head_sees_each_proposal_once_and_other_heads_agree(tmp_path, monkeypatch):
    seen, forward = [], StandardRoIHead._bbox_forward

    def spy(head, features, rois):
        seen.append(rois)
        return forward(head, features, rois)

    monkeypatch.setattr(StandardRoIHead, '_bbox_forward', spy)
    flags = [*SMALL, 0.25, '--max-iter', 1, *FEWER]
    pooled = settings(benchmark('sweep', tmp_path, *flags))
    *timed, rois = seen[2:]  # Two runs warm up.
    assert [len(own) for own in timed] == [100, 30, 100, 30]
    assert 100 < len(rois) == len(rois.unique(dim=0)) <= 200
    monkeypatch.setattr(second_stage, 'is_separable', lambda heads: False)
    seen.clear()
    alone = settings(benchmark('sweep', tmp_path, *flags))
    assert len(seen) == 2 + len(alone)
    assert [r['ap'] for r in pooled.values()] == pytest.approx([r['ap'] for r in alone.values()])


def test_pictures_without_labels_give_agreement(tmp_path, few_scenes, capsys):
    (tmp_path / 'pictures').mkdir()
    shutil.copy(min((few_scenes / 'val2017').iterdir()), tmp_path / 'pictures')
    flags = ['--images', tmp_path / 'pictures', *SMALL, *FEWER]
    result = benchmark('sweep', tmp_path, demo('greedy_faster_rcnn'), *flags)
    row = settings(result)['ASAP gamma=0.7', 100]
    assert 0 < row['agreement'] < 95 and not {'ap', 'ar'} & set(row)
    advice = ' '.join(result['advice'])
    assert 'The choice is exact, with 100 kept' in advice and 'too few images (1)' in advice
    assert capsys.readouterr().out.splitlines()[-1] == result['advice'][-1]
    for plot in ('gamma', 'pairs'):
        assert (tmp_path / f'sweep_{plot}.png').read_bytes().startswith(b'\x89PNG')


def test_a_voc_config_is_scored_by_vocs_rules(tmp_path):
    config = child_config(
        tmp_path, 'greedy_faster_rcnn', "test_evaluator = dict(_delete_=True, type='VOCMetric')"
    )
    result = benchmark('sweep', tmp_path, config, *SMALL, '--kept', '--max-iter', 1, *FEWER)
    assert "VOC's rules" in json.dumps(result)
    row = settings(result)['exact', 100]
    assert row['ap'] > 50 and 'ap50' not in row


def test_an_rpn_alone_gets_recall_and_strided_placement(tmp_path):
    state = torch.load(weights.checkpoint('faster_rcnn'))['state_dict']
    torch.save({k.replace('rpn_head.', 'bbox_head.'): v for k, v in state.items()}, tmp_path / 'w')
    text = "model = dict(type='RPN')\n_base_.model.pop('roi_head')"
    config = child_config(tmp_path, 'greedy_faster_rcnn', text)
    flags = ['--checkpoint', tmp_path / 'w', '--strided-above', 4, *SMALL, *FEWER]
    result = benchmark('sweep', tmp_path, config, *flags)
    dense, strided = (settings(result)[f'ASAP gamma=0.7{s}', 100] for s in ('', ' strided'))
    assert 'ap' not in dense and dense['recall50'] > 50
    assert strided['agreement'] != dense['agreement']
    assert f"for stock's {settings(result)['stock', 100]['ar']:.1f}." in ' '.join(result['advice'])


def test_an_interrupted_sweep_scores_its_finished_images(tmp_path, monkeypatch):
    step = Sweep.step

    def interrupted(sweep, index):
        if index == 1:
            raise KeyboardInterrupt
        step(sweep, index)

    monkeypatch.setattr(Sweep, 'step', interrupted)
    with pytest.raises(SystemExit, match='130'):
        benchmark('sweep', tmp_path, *SMALL, *FEWER)
    result = saved('sweep', tmp_path)
    assert (result['complete'], result['environment']['images']) == (False, '1')
    assert settings(result)['stock', 100]['ap'] > 30


def test_the_curves_have_stocks_line_and_a_mark_on_the_choice():
    stock, exact, loose = (
        dict(vars(own), setting=own.label, ap=ap)
        for own, ap in {
            Setting('stock', 300): 40,
            Setting('exact', 300): 40,
            Setting('ASAP', 300, 0.8): 39.9,
        }.items()
    )
    *_, line, mark = gamma_curves([stock, exact, loose], stock, loose).axes[0].lines
    assert list(line.get_ydata()) == [40, 40] and mark.get_xydata().tolist() == [[0.8, 39.9]]


def test_the_prior_counts_every_pair_of_a_small_level():
    random = torch.Generator().manual_seed(0)
    corners = 30 * torch.rand(60, 2, generator=random)
    anchors = torch.cat([corners, corners + 40], 1)
    boxes = anchors + 3 * torch.randn(60, 4, generator=random)
    pairs = Pairs(0.7, 0.3)
    pairs.add([(boxes, -torch.arange(60.0), anchors, torch.arange(60))], {})
    prior, own = (bbox_overlaps(b, b)[~torch.eye(60, dtype=bool)] for b in (anchors, boxes))
    rows = {row['anchor_iou']: row for row in pairs.table().rows}
    inside = (prior >= 0.6) & (prior < 0.7)
    assert rows['0.6 to 0.7'] == dict(
        anchor_iou='0.6 to 0.7',
        overlapping=pytest.approx(100 * (own[inside] > 0.7).float().mean()),
        skipped=pytest.approx(100 * (prior < 0.7).float().mean()),
        missed=pytest.approx(100 * (prior[own > 0.7] < 0.7).float().mean()),
    )
