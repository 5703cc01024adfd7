import json
from pathlib import Path
from types import SimpleNamespace

import mmdet
import numpy as np
import pytest
import torch

from mmdet_asap import Detector
from mmdet_asap import demo as scenes
from mmdet_asap.cli.main import main
from mmdet_asap.engine.configs import load_config
from mmdet_asap.measure.tune import run, search
from mmdet_asap.measure.tune.settings import Setting, config_text
from tests.measure.benchmarks import child_config, demo
from tests.runs import refusal

STOCK = Path(mmdet.__file__).parent / '.mim/configs'
SCENES = Path(scenes.data_root(), 'val2017')


def tune(*flags):
    main(['tune', *map(str, flags), '--device', 'cpu', '--work-dir', 'out'])
    result = json.loads(Path('out/tune.json').read_text())
    return result, {row['setting']: row for row in result['tables']['settings']['rows']}


@pytest.fixture
def made_up_times(monkeypatch):
    """Fewer proposals and pixels are faster, and nothing else is. Returns each run's results."""
    real, runs = search.Candidate.run, {}

    def timed(self, index):
        _, runs[self.name, self.path(index)] = real(self, index)
        ms = (self.setting.proposals or 1000) * (self.setting.scale or 1)
        return dict(ms=ms * (2 if self.name == 'stock' else 1)), runs[self.name, self.path(index)]

    monkeypatch.setattr(search.Candidate, 'run', timed)
    monkeypatch.setattr(search, '_TURNS', (2, 2))
    monkeypatch.setattr(search, 'LEAST_PICTURES', 2)
    monkeypatch.setattr(run, 'PRECISIONS', ['fp32'])
    return runs


def test_the_written_config_is_the_winner_that_was_measured(tmp_path, made_up_times, monkeypatch):
    monkeypatch.setattr(run, '_PROPOSALS', [20, 1])
    monkeypatch.setattr(run, '_GAMMAS', [0.3])
    hook = "custom_hooks = [dict(type='mmdet_asap.ASAPHook', gamma=0.9, network='bf16')]"
    config = child_config(tmp_path, 'greedy_faster_rcnn', f'{hook}\ntest_checkpoint = None')
    options = (
        '--cfg-options',
        'model.test_cfg.rpn.max_per_img=50',
        'model.test_cfg.rcnn.max_per_img=9',
    )
    flags = '--max-iter', 4, '--max-ap-loss', 12, '--scales', 0.9, '--formats'
    result, rows = tune(config, scenes.checkpoint('faster_rcnn'), *options, *flags)
    assert rows['proposals=1']['verdict'] == 'loses too much'
    assert rows['proposals=20, gamma=0.3']['verdict'] == 'no clear gain'
    winner = 'proposals=20, scale=0.9'
    assert rows[winner]['output'] == 'tuned.py' and result['complete']
    assert rows[winner]['speed_up'] == pytest.approx(2000 / 18)
    assert f'_base_ = {str(config)!r}' in Path('out/tuned.py').read_text()
    (_, path), found = next(item for item in made_up_times.items() if item[0][0] == winner)
    assert np.array_equal(Detector('out/tuned.py')(path).boxes, found.rows[:, :4])
    shared = made_up_times['proposals=20', path].rows  # whose backbone another candidate ran
    alone = Detector(
        Setting(proposals=20).apply(load_config(config)), scenes.checkpoint('faster_rcnn')
    )
    assert len(shared) == 9 and np.array_equal(alone(path).boxes[:9], shared[:, :4])


def test_candidates_that_share_a_backbone_run_it_once(made_up_times, monkeypatch):
    monkeypatch.setattr(run, '_PROPOSALS', [30, 20])
    monkeypatch.setattr(run, '_GAMMAS', [])
    monkeypatch.setattr(search, 'LEAST_PICTURES', 9)
    calls, forward = [], mmdet.models.FPN.forward
    monkeypatch.setattr(mmdet.models.FPN, 'forward', lambda *a: calls.append(1) or forward(*a))
    monkeypatch.setattr(run, 'network_steps', lambda *_: ([], []))
    _, rows = tune(demo('greedy_faster_rcnn'), '--max-iter', 9, '--formats')
    assert rows['proposals=20']['verdict'] == 'too few pictures to tell'
    assert len(calls) == 3 * 3  # stock, accelerated, and then three together, on three pictures


@pytest.mark.skipif(torch.__version__ < '2.8', reason='export needs a newer torch')
def test_it_leaves_one_file_with_the_models_detections(made_up_times, capsys):
    Path('out').mkdir()
    Path('out/tuned.onnx').write_text(f'an earlier run: {run.KEY}')
    text = '--cfg-options', 'model.final_score_thr=0.6'
    _, rows = tune(
        demo('fast_retinanet'), *text, '--images', SCENES, '--minutes', 0, '--formats', 'pt2'
    )
    assert rows[".pt2 on torch, network='fp32'"]['output'] == 'tuned.pt2'
    assert not Path('out/tuned.onnx').exists() and not list(Path('out').glob('.*'))
    file, model = (Detector(f'out/tuned.{own}')(min(SCENES.iterdir())) for own in ('pt2', 'py'))
    assert file.scores.min() > 0.6 and file.boxes == pytest.approx(model.boxes, abs=0.01)
    assert "stock's detections" in capsys.readouterr().out


@pytest.mark.parametrize(
    ('winner', 'first_holds', 'spent', 'order'),
    [
        ('int8', True, 0, 'int8.pt2 int8.onnx bf16.onnx fp32.onnx bf16.pt2 fp32.pt2'),
        ('bf16', True, 0, 'bf16.pt2 bf16.onnx int8.onnx fp32.onnx int8.pt2 fp32.pt2'),
        ('bf16', True, 1, 'bf16.pt2'),
        ('bf16', False, 1, 'bf16.pt2 fp32.onnx'),
        (None, True, 1, 'fp32.onnx'),
    ],
)
def test_a_safe_file_comes_first_and_then_the_most_promising(
    winner, first_holds, spent, order, monkeypatch
):
    for backend in run.PRECISIONS.values():
        monkeypatch.setattr(backend, 'runs_on', lambda _: True)
    monkeypatch.setattr('mmdet_asap.layers.fp32._IS_SOUND', True)
    args, clock = SimpleNamespace(formats=['onnx', 'pt2']), SimpleNamespace(spent=lambda: spent)
    tuner, tried = SimpleNamespace(args=args, search=clock, best_file=None, notes=[]), []
    for form in run.Tuner._forms(tuner, winner):
        tuner.best_file = first_holds or bool(tried)
        tried.append(''.join(form))
    assert tried == order.split() and bool(tuner.notes) == bool(spent)


def test_a_model_that_cannot_be_exported_gets_its_config_and_the_reason(made_up_times):
    Path('out').mkdir()
    (served := Path('out/tuned.onnx')).write_text(f'an earlier run: {run.KEY}')
    options = 'model.type=mmdet_asap.two_scale', 'model.detector_type=RetinaNet'
    result, _ = tune(demo('retinanet'), '--max-iter', 1, '--cfg-options', *options)
    assert any('cannot be exported: ' in line for line in result['advice'])
    assert served.exists() and f'{served} is still that of an earlier run.' in result['advice']
    assert load_config('out/tuned.py').model.detector_type == 'mmdet_asap.accelerated'


def test_a_stopped_run_keeps_its_best_so_far(made_up_times, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(search.Search, 'pick', stop)
    with pytest.raises(SystemExit, match='130'):
        tune(demo('asap_faster_rcnn'), '--max-iter', 1)
    assert not json.loads(Path('out/tune.json').read_text())['complete']
    assert load_config('out/tuned.py').model.test_cfg.rpn.nms.type == 'nms'


@pytest.mark.parametrize('name', ['tuned.py', 'tuned.onnx', 'tune.md'])
def test_a_users_own_file_stays(name, capsys):
    Path(name).write_text('mine')
    flags = demo('retinanet'), '--max-iter', 1, '--work-dir', '.'
    with pytest.raises(SystemExit, match='1'):
        main(['tune', *map(str, flags)])
    assert 'so it stays' in capsys.readouterr().err and Path(name).read_text() == 'mine'


def test_scales_need_a_resize(capsys):
    pipeline = '--cfg-options', 'test_dataloader.dataset.pipeline.1.type=Flip'
    assert 'Leave out --scales' in refusal(
        capsys, 'tune', demo('retinanet'), *pipeline, '--scales', 0.5
    )


LAZY = """
from mmdet.datasets.transforms import Resize
from mmdet.models import YOLOX
model = dict(type=YOLOX, test_cfg=dict(score_thr=0.01))
test_dataloader = dict(dataset=dict(pipeline=[{}, dict(type=Resize, scale=(640, 640))]))
"""


@pytest.mark.parametrize('parent', ['lazy.py', STOCK / 'yolox/yolox_s_8xb8-300e_coco.py'])
def test_the_text_gives_the_config_in_both_of_mmengines_styles(parent):
    Path('lazy.py').write_text(LAZY)
    parent = load_config(parent, splits=())
    Path('tuned.py').write_text(config_text(parent, Setting('bf16', scale=0.5).apply(parent)))
    cfg = load_config('tuned.py', splits=())
    assert (cfg.model.type, cfg.model.network) == ('mmdet_asap.accelerated', 'bf16')
    assert cfg.test_dataloader.dataset.pipeline[1].scale == (320, 320)
    assert cfg.model.test_cfg.score_thr == 0.01
    assert mmdet.registry.MODELS.get(cfg.model.base_type) is mmdet.models.YOLOX
