import json
import shutil
import signal
from pathlib import Path

import pytest
import torch

from mmdet_asap.cli.main import main
from mmdet_asap.errors import InputError
from mmdet_asap.measure.detectors import ConfigSubject
from mmdet_asap.measure.fps import run as fps
from mmdet_asap.measure.fps.run import apply_gamma
from mmdet_asap.measure.subjects import STAGES, Inputs, Subject
from tests.measure.benchmarks import benchmark, changed, child_config, demo, saved
from tests.runs import metrics, refusal

QUICK = ['--num-warmup', 0]
ONE = ['--max-iter', 1, *QUICK]
HOOK = dict(type='mmdet_asap.ASAPHook')
# The keys that the first release wrote. They too add up to the total.
COARSE = [
    f'{name}_ms' for name in 'backbone convolutions proposals roi_head final_nms other'.split()
]


def load(name, **options):
    return ConfigSubject(changed(name, **options), Inputs())


def test_with_no_config_it_gives_tables_and_pictures_of_the_demos_detectors(tmp_path, capsys):
    result = benchmark('fps', tmp_path, '--max-iter', 2, *QUICK)
    rows = {row['config']: row for row in result['tables']['fps']['rows']}
    pairs = [f'{nms}_{kind}_rcnn' for kind in ('faster', 'cascade') for nms in ('greedy', 'asap')]
    assert list(rows) == [*pairs, 'retinanet']
    for name, row in rows.items():
        two_stage = {'proposals_ms', 'roi_head_ms', 'pooling_ms', 'roi_layers_ms'}
        absent = {*STAGES, *COARSE} - set(row)
        assert absent == {'masks_ms'} | (two_stage if name == 'retinanet' else set())
        for keys in (STAGES, COARSE):
            times = [row[key] for key in keys if key in row]
            assert min(times) > 0
            assert sum(times) == pytest.approx(row['ms']) == 1000 / row['fps']
        layers = row['backbone_ms'] + row['convolutions_ms'] + row.get('roi_layers_ms', 0)
        assert row['outside_layers'] == pytest.approx(100 - 100 * layers / row['ms'])
        assert row['ap'] > 20
    assert result['complete'] and {'processor', 'threads', 'torch'} < set(result['environment'])
    assert 'asap_faster_rcnn against greedy_faster_rcnn' in capsys.readouterr().out
    markdown = (tmp_path / 'fps.md').read_text()
    for plot in ('fps_map.png', 'fps_stages.png'):
        assert plot in markdown and (tmp_path / plot).read_bytes().startswith(b'\x89PNG')


def test_its_map_is_that_of_the_test_command(tmp_path, few_scenes, scratch):
    shared = [demo('asap_faster_rcnn'), '--data-root', str(few_scenes)]
    gamma = ['--cfg-options', 'model.test_cfg.rpn.nms.gamma=1']
    main(['test', *shared, '--work-dir', str(tmp_path / 'test'), *gamma])
    result = benchmark('fps', tmp_path, *shared, '--gamma', 1, '--fuse-conv-bn', *QUICK)
    (row,) = result['tables']['fps']['rows']
    assert row['ap'] == pytest.approx(100 * metrics(tmp_path / 'test')['coco/bbox_mAP'], abs=0.051)


def test_a_stopped_run_keeps_the_images_that_all_finished(tmp_path, monkeypatch):
    order, run = [], Subject.run

    def stopped(rival, index):
        order.append(rival.name[0])
        if len(order) == 6:
            assert callable(signal.getsignal(signal.SIGTERM))  # or the signal would end pytest
            signal.raise_signal(signal.SIGTERM)
        return run(rival, index)

    monkeypatch.setattr(Subject, 'run', stopped)
    with pytest.raises(SystemExit, match='130'):
        benchmark('fps', tmp_path, demo('asap_faster_rcnn'), demo('greedy_faster_rcnn'), *QUICK)
    result = saved('fps', tmp_path)
    assert ''.join(order) == 'aggaag'
    assert (result['complete'], result['environment']['images']) == (False, '2')
    assert len(result['tables']['fps']['rows']) == 2


def test_the_hooks_line_times_the_accelerated_model(tmp_path, monkeypatch):
    monkeypatch.setattr('mmdet.models.dense_heads.rpn_head.batched_nms', None)
    config = child_config(tmp_path, 'greedy_faster_rcnn', f'default_hooks = dict(asap={HOOK})')
    (row,) = benchmark('fps', tmp_path, config, *ONE)['tables']['fps']['rows']
    assert row['ap'] > 20 and row['gamma'] is None


@pytest.mark.parametrize(
    'name, options, own',
    [
        ('asap', dict(model__test_cfg__rpn__nms=dict(_delete_=True, type='ASAPNMS')), 0.3),
        ('asap', dict(model__gamma=0.5), 0.5),
        ('greedy', dict(default_hooks__asap=HOOK), None),
        ('greedy', dict(custom_hooks=[dict(HOOK, gamma=0.5, priority='LOW')]), 0.5),
    ],
)
def test_gamma_replaces_the_configs_wherever_that_is(name, options, own):
    detector, stock = load(f'{name}_faster_rcnn', **options), load('greedy_faster_rcnn')
    assert detector.gamma == own
    assert apply_gamma([stock, detector], 0.8) == f'--gamma 0.8 applies to {detector.name}.'
    assert detector.model.rpn_head.test_cfg.nms == dict(
        type='ASAPNMS', iou_threshold=0.7, gamma=0.8
    )
    assert stock.model.rpn_head.test_cfg.nms.type == 'nms'


def test_gamma_changes_nothing_else_and_says_when_it_has_no_effect():
    rpn_only = load('greedy_faster_rcnn', model__rpn_head__type='mmdet_asap.ASAPRPNHead')
    exact, box_head = rpn_only.copy('exact'), type(rpn_only.model.roi_head.bbox_head)
    apply_gamma([rpn_only], 0.5)
    apply_gamma([exact, rpn_only], 0.8)
    assert (exact.gamma, rpn_only.gamma) == (None, 0.8)
    assert type(rpn_only.model.roi_head.bbox_head) is box_head
    pooled = load(
        'asap_faster_rcnn', model__test_cfg__rpn__nms=dict(_delete_=True, type='MaxPoolNMS')
    )
    assert 'has no effect' in apply_gamma([pooled, load('fast_retinanet')], 0.8)


def test_the_runs_settings_are_followed_or_named(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(
        'mmdet.models.RetinaNet.predict',
        lambda _, inputs, samples: seen.append(torch.ones(1, 1) @ torch.ones(1, 1)) or samples,
    )
    flags = ['--cfg-options', 'test_cfg.fp16=True', 'test_dataloader.batch_size=4', '--gamma', 1]
    notes = benchmark('fps', tmp_path, demo('retinanet'), *ONE, *flags)['tables']['fps']['notes']
    assert [product.dtype for product in seen] == [torch.bfloat16]
    assert "leave out the config's batch_size" in notes[-1] and 'no effect' in notes[-2]
    stock = load('greedy_faster_rcnn')
    stock.fp16 = True
    with pytest.raises(InputError, match='test_cfg.fp16=False'):
        stock.run(0)


@pytest.mark.parametrize('command', ['fps', 'sweep', 'nms'])
def test_no_output_takes_the_place_of_the_annotations(command, tmp_path, few_scenes, capsys):
    file = shutil.copy(
        few_scenes / 'annotations/instances_val2017.json', tmp_path / f'{command}.json'
    )
    flags = ['--work-dir', tmp_path, '--cfg-options', f'test_dataloader.dataset.ann_file={file}']
    assert 'so it stays' in refusal(
        capsys, 'benchmark', command, demo('greedy_faster_rcnn'), *flags
    )
    assert 'annotations' in json.loads(Path(file).read_text())


def test_a_folders_own_images_are_kept_and_earlier_plots_are_not_among_them(
    tmp_path, few_scenes, capsys
):
    scene = shutil.copy(min((few_scenes / 'val2017').iterdir()), tmp_path / 'fps_stages.png')
    flags = [demo('retinanet'), '--images', tmp_path, *QUICK]
    assert 'so it stays' in refusal(capsys, 'benchmark', 'fps', *flags, '--work-dir', tmp_path)
    scene.rename(tmp_path / 'scene.png')
    for _ in range(2):
        assert benchmark('fps', tmp_path, *flags)['environment']['images'] == '1'


@pytest.mark.parametrize(
    'option, cause',
    [
        ('model.backbone.type=ResNett', "Did you mean 'ResNet'"),
        ('model.test_cfg.nms.type=nmss', "no NMS of the type 'nmss'"),
        ('default_hooks.asap.type=mmdet_asap.ASAPHok', "no hook 'mmdet_asap.ASAPHok'"),
        ('test_dataloader.dataset.type=Coco', "'Coco' is in no registry"),
    ],
)
def test_a_configs_mistake_gets_one_line(option, cause, tmp_path, capsys):
    flags = [demo('retinanet'), *ONE, '--work-dir', tmp_path, '--cfg-options', option]
    assert cause in refusal(capsys, 'benchmark', 'fps', *flags)


def test_a_difference_within_the_noise_is_called_so():
    noisy, _ = fps._change([100, 200, 300], [110, 195, 304])
    assert noisy == '3.00 ms more, which is within the noise'
    assert fps._change([100, 200, 300], [97, 197, 297]) == ('3.00 ms less', False)


def test_final_score_thr_does_not_lower_map(tmp_path, few_scenes):
    config = child_config(tmp_path, 'fast_retinanet', 'model = dict(final_score_thr=0.9)')
    flags = [demo('fast_retinanet'), config, '--data-root', few_scenes, *QUICK]
    (table,) = benchmark('fps', tmp_path, *flags)['tables'].values()
    assert table['rows'][0]['ap'] == table['rows'][1]['ap'] > 30
    assert "child: These figures leave out the config's final_score_thr." in table['notes']
