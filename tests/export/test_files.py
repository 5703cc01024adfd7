"""`mmdet-asap export`, and its files. Each export takes seconds, so most tests share two."""

import copy
import json
import os
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import mmdet_asap
from mmdet_asap.cli.main import main
from mmdet_asap.errors import InputError
from mmdet_asap.export import metadata, writing
from tests.analysis.benchmarks import benchmark
from tests.export import models
from tests.hosts.small_models import Calls, config
from tests.runs import DEMO, cut, metrics, refusal, run

pytestmark = [
    pytest.mark.skipif(torch.__version__ < '2.10', reason='export needs torch 2.10'),
    pytest.mark.skipif(not find_spec('onnxscript'), reason='needs the export extra'),
    pytest.mark.usefixtures('scratch'),
]
RETINANET = mmdet_asap.config('demo/retinanet.py')
RUNTIMES = [('.pt2', 'torch'), ('.onnx', 'onnxruntime'), ('.onnx', 'openvino')]


@pytest.fixture(scope='module')
def cascade(tmp_path_factory):
    """With gamma, Soft-NMS, masks, a rescorer and thresholds: its config, model and folder."""
    folder = tmp_path_factory.mktemp('export')
    cfg = models.add_rescorer(models.with_masks('asap_cascade_rcnn'), 'pairwise', folder / 'r.pth')
    cfg.model.test_cfg.rpn.nms.gamma = 0.6
    nms = dict(type='soft_nms', min_score=0.3, iou_threshold=[0.3, 0.5, 0.3, 0.2, 0.4])
    cfg.model.test_cfg.rcnn.update(score_thr=[0.3, 0.4, 0.3, 0.5, 0.3], nms=nms)
    cfg.model.update(sort_rescored=True, final_score_thr=[0, 0, 1, 0, 0])
    model = models.graph_of(cfg).model
    torch.save(dict(state_dict=model.state_dict()), folder / 'w.pth')
    (folder / 'cascade.py').write_text('\n'.join(f'{k} = {v!r}' for k, v in cfg.to_dict().items()))
    with pytest.MonkeyPatch.context() as patch:
        traced, trace = [], writing.trace
        patch.setattr(
            writing, 'trace', lambda *given: (traced or traced.append(trace(*given)) or traced)[0]
        )
        for suffix in ('.pt2', '.onnx'):
            inputs = [str(folder / name) for name in ('cascade.py', 'w.pth')]
            main(['export', *inputs, '--out', str(folder / f'model{suffix}')])
    return cfg, model, folder


@pytest.mark.parametrize(('suffix', 'runtime'), RUNTIMES)
def test_a_file_gives_the_models_results_at_any_size_and_batch(cascade, suffix, runtime):
    if not find_spec(runtime):
        pytest.skip(f'{runtime} is not installed')
    sys.modules.setdefault('openvino_telemetry', None)
    cfg, model, folder = cascade
    detector = mmdet_asap.export.load(folder / f'model{suffix}', runtime)
    assert detector.classes == list(cfg.metainfo.classes)
    assert (np.diff(detector(models.scenes()[0]).scores) <= 0).all()
    scenes, blank = models.scenes(), np.full((192, 256, 3), 128, np.uint8)
    models.assert_same(detector, cfg, model, [*scenes, blank])  # three of them are one batch
    shapes = [part.shape for part in detector(blank)]
    assert shapes == [(0, 4), (0,), (0,), (0, 192, 256)] and detector([]) == []
    if runtime == 'torch':
        with Calls() as calls:
            detector(scenes[0])
        assert calls.inputs('roi_align') and not calls.inputs('batch_norm')


@pytest.mark.parametrize(('suffix', 'absent'), [('.pt2', []), ('.onnx', ['torch'])])
def test_running_a_file_imports_no_framework(cascade, suffix, absent):
    cfg, model, folder = cascade
    np.save('scene.npy', scene := models.scenes()[0])
    script = f"""
import sys, mmdet_asap, numpy
print(mmdet_asap.export.load(sys.argv[1])(numpy.load('scene.npy')).scores.tolist())
assert not sys.modules.keys() & {[*absent, 'mmdet', 'mmcv', 'mmengine', 'cv2', 'onnx']}
"""
    scores = json.loads(run(sys.executable, '-c', script, folder / f'model{suffix}'))
    assert scores and scores == pytest.approx(models.predict(cfg, model, scene).scores, abs=1e-4)


def test_the_test_command_scores_a_file(cascade, few_scenes):
    for name in ('w.pth', 'model.onnx'):
        inputs = [str(cascade[2] / own) for own in ('cascade.py', name)]
        main(['test', *inputs, '--data-root', str(few_scenes), '--work-dir', name])
    assert metrics('model.onnx')['coco/bbox_mAP'] == metrics('w.pth')['coco/bbox_mAP'] > 0.3


def test_the_benchmark_times_files_beside_the_model(cascade):
    folder = cascade[2]
    files = '--exported', folder / 'model.pt2', folder / 'model.onnx'
    flags = '--checkpoint', folder / 'w.pth', '--max-iter', 1, '--num-warmup', 0
    tables = benchmark('fps', Path('out'), folder / 'cascade.py', *flags, *files)['tables']
    stock, _, *rows = tables['exported']['rows']
    assert [row['model'] for row in rows[:2]] == ['model.pt2, torch', 'model.onnx, ONNX Runtime']
    for row in rows:
        assert row['agreement'] == 100 > stock['agreement'] and 0 < row['outside_layers'] < 100


@pytest.mark.parametrize('suffix', ['.pt2', '.onnx'])
def test_a_cut_file_and_a_newer_one_are_told_apart(cascade, suffix, monkeypatch):
    whole, path = cascade[2] / f'model{suffix}', Path(f'copy{suffix}')
    path.write_bytes(whole.read_bytes())
    cut(path)
    with pytest.raises(InputError, match='cut short'):
        mmdet_asap.export.load(path)
    monkeypatch.setattr(metadata, 'FORMAT_VERSION', 0)
    with pytest.raises(InputError, match='format version 1, and this release reads 0. Upgrade'):
        mmdet_asap.export.load(whole)


def test_what_is_no_file_of_ours_or_no_picture_is_refused(cascade):
    ours = cascade[2] / 'model.onnx'
    with zipfile.ZipFile('other.pt2', 'w') as archive:
        archive.writestr('other/archive_format', 'pt2')
    for arguments, cause in [
        (['other.pt2'], 'no file of `mmdet-asap export`'),
        (['missing.onnx'], 'No such file'),
        (['weights.pth'], 'neither .pt2 nor .onnx'),
        ([ours, 'torch'], 'use onnxruntime or openvino'),
        ([ours, None, 0], 'threads is 0'),
    ]:
        with pytest.raises(InputError, match=cause):
            mmdet_asap.export.load(*arguments)
    detector, scene = mmdet_asap.export.load(ours), models.scenes()[0]
    for wrong in (None, 'a.jpg', scene / 255, scene[:, :, 0], scene[:0], scene[None], [scene, 1]):
        with pytest.raises(InputError, match='uint8 array in BGR'):
            detector(wrong)


def test_a_failed_export_leaves_the_earlier_file(cascade, capsys, monkeypatch):
    """The new file is whole, but it is another model's."""
    Path('model.onnx').write_text('earlier')
    other = cascade[2] / 'model.onnx'
    monkeypatch.setattr(writing, 'trace', lambda *_: None)
    monkeypatch.setattr(writing, 'write', lambda *given: given[-1].write_bytes(other.read_bytes()))
    with pytest.raises(SystemExit):
        main(['export', RETINANET, '--out', 'model.onnx'])
    assert 'was not saved' in capsys.readouterr().err
    assert Path('model.onnx').read_text() == 'earlier' and os.listdir() == ['model.onnx']


def test_a_network_that_fixes_the_size_says_so_and_takes_one(capsys, monkeypatch):
    def one_layer(self, images):  # far quicker to trace than the backbone
        size = map(int, images.shape[2:])
        planes = images[:, :1].expand(-1, self.bbox_head.in_channels, *size)
        return [planes[:, :, ::step, ::step] for step, _ in self.bbox_head.prior_generator.strides]

    monkeypatch.setattr('mmdet.models.SingleStageDetector.extract_feat', one_layer)
    with pytest.raises(SystemExit):
        main(['export', RETINANET, '--out', 'model.pt2'])
    assert 'Give one, such as --size' in capsys.readouterr().err
    main(['export', RETINANET, '--out', 'model.pt2', '--size', '64', '96'])
    assert 'any batch at 64 x 96' in capsys.readouterr().out


@pytest.mark.parametrize(
    ('flags', 'cause'),
    [
        (['--out', 'model.pt'], 'neither .pt2 nor .onnx'),
        (['--cfg-options', 'model.test_cfg.rpn.nms.strided_above=2'], 'strided_above has no ONNX'),
        (['--cfg-options', 'test_dataloader.dataset.pipeline.1.backend=pillow'], 'pillow'),
        (['--size', '100', '100'], 'multiples of 32'),
        (['--images', '.'], 'holds no pictures'),
    ],
)
def test_a_refusal_comes_before_the_checkpoint_is_opened(flags, cause, capsys):
    assert cause in refusal(capsys, 'export', DEMO, 'missing.pth', '--out', 'model.onnx', *flags)


def test_exact_nms_replaces_a_method_that_onnx_lacks():
    from mmdet_asap.cli.export import build_graph

    cfg = copy.deepcopy(config('asap_faster_rcnn'))
    cfg.model.test_cfg.rpn.nms = dict(type='MaxPoolNMS')
    with pytest.raises(InputError, match='MaxPoolNMS has no ONNX form. Give --exact-nms'):
        writing.check_format(build_graph(cfg, exact_nms=False), '.onnx')
    writing.check_format(graph := build_graph(cfg, exact_nms=True), '.onnx')
    assert graph.heads.proposals.iou_threshold == 0.7
