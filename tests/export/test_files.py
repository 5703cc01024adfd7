"""`mmdet-asap export`, and its files. Each trace takes seconds, so most tests share two."""

import copy
import functools
import json
import lzma
import os
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import mmdet_asap
from mmdet_asap.cli.main import main
from mmdet_asap.errors import InputError
from mmdet_asap.export import graph
from mmdet_asap.export.check import find_difference, rows_of
from mmdet_asap.export.scoring import ExportedFile, load_for_scoring
from mmdet_asap.export.writing import prefer_runtime
from mmdet_asap.layers.bf16 import has_bf16
from mmdet_asap.measure.agreement import shared_detections
from mmdet_asap.measure.exported import build_exporter
from mmdet_asap.predict import metadata, runtimes
from tests.export import models
from tests.hosts.small_models import Calls, config
from tests.measure.benchmarks import benchmark
from tests.runs import DEMO, ROOT, cut, full_disk, metrics, refusal, run

pytestmark = [
    pytest.mark.skipif(torch.__version__ < '2.10', reason='export needs torch 2.10'),
    pytest.mark.skipif(not find_spec('onnxscript'), reason='needs the export extra'),
    pytest.mark.usefixtures('scratch'),
]
each_runtime = pytest.mark.parametrize('runtime', models.RUNTIMES)
each_format = pytest.mark.parametrize('runtime', ['torch', 'onnxruntime'])  # one for each format
RETINANET = mmdet_asap.config('demo/retinanet.py')
BLANK = np.full((192, 256, 3), 128, np.uint8)
EARLIER = f'an earlier export, with its {metadata.KEY}'


class Exported:
    """A config's model, and its files in both formats, from one trace."""

    def __init__(self, cfg, folder):
        self.exporter = own = models.exporter_of(cfg)
        self.cfg, self.model, self.folder = cfg, own.graph.model, folder
        self.config, self.weights = models.save(cfg, self.model, folder)
        self.pictures = models.scene_files(folder)
        assert cv2.imwrite(blank := folder / 'blank.png', BLANK)
        for suffix in ('.pt2', '.onnx'):
            own.write(self.path(suffix), 'fp32', [blank])  # so the check must pass with no object
        self.on = functools.cache(lambda name: mmdet_asap.export.load(self.path(name), name))

    def path(self, runtime_or_suffix):
        return self.folder / f'model{runtimes.RUNTIMES.get(runtime_or_suffix, runtime_or_suffix)}'


@pytest.fixture(scope='module')
def cascade(tmp_path_factory):
    """With gamma, fewer proposals than their limit, Soft-NMS, masks, a rescorer and thresholds."""
    folder = tmp_path_factory.mktemp('export')
    cfg = models.add_rescorer(models.with_masks('asap_cascade_rcnn'), 'pairwise', folder / 'r.pth')
    cfg.model.roi_head.update(num_stages=2, stage_loss_weights=[1, 1])
    del cfg.model.roi_head.bbox_head[2], cfg.model.train_cfg.rcnn[2]
    cfg.model.test_cfg.rpn.nms.gamma, cfg.model.test_cfg.rpn.nms_pre = 0.6, 30
    nms = dict(type='soft_nms', min_score=0.3, iou_threshold=[0.3, 0.5, 0.3, 0.2, 0.4])
    cfg.model.test_cfg.rcnn.update(score_thr=[0.3, 0.4, 0.3, 0.5, 0.3], nms=nms)
    cfg.model.update(sort_rescored=True, final_score_thr=[0, 0, 1, 0, 0])
    return Exported(cfg, folder)


@pytest.fixture(scope='module')
def padded(tmp_path_factory):
    """A RetinaNet with a rescorer. Its pipeline pads to one size, which is quick to trace."""
    folder = tmp_path_factory.mktemp('export')
    cfg = models.add_rescorer(config('retinanet'), 'linear', folder / 'r.pth')
    cfg.model.test_cfg.update(score_thr=0.45, max_per_img=30)
    cfg.test_dataloader.dataset.pipeline.insert(2, dict(type='Pad', size=(256, 256), pad_val=128))
    return Exported(cfg, folder)


@each_runtime
def test_a_file_gives_the_models_results_at_any_size_and_batch(cascade, runtime):
    detector, scenes = cascade.on(runtime), models.scenes()
    assert detector.classes == list(cascade.cfg.metainfo.classes)
    assert (
        detector.final_score_thr == [0, 0, 1, 0, 0]
        and len(detector.backend.inputs(scenes[:1])) == 3
    )
    assert (np.diff(detector(scenes[0]).scores) <= 0).all()
    models.assert_same(detector, cascade.cfg, cascade.model, [*scenes, BLANK])  # 3 are one batch
    shapes = [part.shape for part in detector(BLANK)]
    assert shapes == [(0, 4), (0,), (0,), (0, 192, 256)] and detector([]) == []
    if runtime == 'torch':
        with Calls() as calls:
            detector(scenes[0])
        assert calls.inputs('roi_align') and not calls.inputs('batch_norm')


@each_runtime
def test_a_rescorer_behind_padding_gets_the_original_size(padded, runtime):
    detector = padded.on(runtime)
    assert detector.final_score_thr is None and detector.backend.inputs([BLANK])[3].tolist() == [
        [192, 256]
    ]
    models.assert_same(detector, padded.cfg, padded.model, [*models.scenes(), BLANK])


def near(found, expected):
    """The share of the confident detections that have a partner in `found`."""
    confident = rows_of(expected)[expected.scores >= np.median(expected.scores)]
    return shared_detections(confident, rows_of(found)) / len(confident)


@pytest.mark.skipif(not has_bf16('cpu'), reason='needs bf16')
def test_a_pt2_in_bf16_runs_as_the_model_does_in_place(cascade):
    cascade.exporter.write('bf16.pt2', 'bf16', cascade.pictures)
    model = mmdet_asap.accelerate(copy.deepcopy(cascade.model), network='bf16')
    model.cfg, scene, types = cascade.cfg, models.scenes()[0], []
    for detector in map(mmdet_asap.Detector, ('bf16.pt2', model)):
        with Calls() as calls:
            found = detector(scene)
        assert near(found, cascade.on('torch')(scene)) > 0.7
        names = 'pointwise', 'roi_align', 'rpn_proposals', 'box_detections'
        types.append([{own.dtype for own in calls.inputs(name)} for name in names])
    assert types[0] == types[1] and types[0][1:] == [{torch.bfloat16}, *[{torch.float32}] * 2]


def types_on_openvino(detector):
    """The types in which its convolutions run, and the float types of its stages."""
    convolutions, stages = set(), set()
    for node in detector.backend.runtime.request.get_compiled_model().get_runtime_model().get_ops():
        kind = node.get_rt_info()['layerType'].astype(str)
        if kind == 'Convolution':
            convolutions.add(node.get_input_element_type(0).get_type_name())
        elif node.get_friendly_name().startswith(metadata.OUTSIDE) and kind != 'Reorder':
            stages.update(own.get_element_type() for own in node.outputs())
    return convolutions, {own.get_type_name() for own in stages if own.is_real()}


@pytest.mark.skipif(not find_spec('openvino'), reason='needs openvino')
def test_an_onnx_in_bf16_lowers_only_its_layers_and_only_on_openvino(padded, monkeypatch):
    padded.exporter.write('bf16.onnx', 'bf16', padded.pictures)
    scene = models.scenes()[0]
    detector, expected = mmdet_asap.Detector('bf16.onnx'), padded.on('onnxruntime')(scene)
    can = 'BF16' in runtimes.openvino_core().get_property('CPU', 'OPTIMIZATION_CAPABILITIES')
    assert types_on_openvino(detector) == ({'f32', 'bf16'} if can else {'f32'}, {'f32'})
    assert near(detector(scene), expected) > 0.8
    monkeypatch.setattr(runtimes, 'find_spec', lambda name: name != 'openvino')
    assert np.array_equal(mmdet_asap.Detector('bf16.onnx')(scene).boxes, expected.boxes)


@pytest.mark.skipif(not (find_spec('nncf') and find_spec('openvino')), reason='needs both')
def test_an_onnx_in_int8_is_a_standard_graph_whose_sums_never_saturate(padded, monkeypatch):
    import onnx

    padded.exporter.write('int8.onnx', 'int8', padded.pictures[:2])
    assert sys.modules['openvino_telemetry'] is None
    onnx.checker.check_model(model := onnx.load('int8.onnx'))
    rounded = {node.output[0] for node in model.graph.node if node.op_type == 'DequantizeLinear'}
    readers = {
        node.op_type for node in model.graph.node if node.input[:1] and node.input[0] in rounded
    }
    assert 'Conv' in readers and {node.domain for node in model.graph.node} == {''}
    assert os.path.getsize('int8.onnx') < 0.8 * padded.path('.onnx').stat().st_size
    scene = models.scenes()[0]
    expected = padded.on('onnxruntime')(scene)
    for saturates in {runtimes.sums_saturate(), True}:
        monkeypatch.setattr(runtimes, 'sums_saturate', lambda own=saturates: own)
        detector = mmdet_asap.Detector('int8.onnx')
        convolutions, stages = types_on_openvino(detector)
        assert ('u8' in convolutions) != saturates and stages == {'f32'}
        for own in (detector, mmdet_asap.Detector('int8.onnx', runtime='onnxruntime')):
            assert near(own(scene), expected) > 0.7


@pytest.mark.skipif(not find_spec('openvino'), reason='needs openvino')
def test_a_file_names_its_runtime(padded):
    (path := Path('model.onnx')).write_bytes(padded.path('.onnx').read_bytes())
    assert mmdet_asap.Detector(path).backend.runtime.name == 'onnxruntime'
    prefer_runtime(path, 'openvino')
    assert mmdet_asap.Detector(path).backend.runtime.name == 'openvino'


@each_runtime
def test_threads_share_a_file_and_results_last(cascade, runtime):
    detector, scene = cascade.on(runtime), models.scenes()[0]
    inputs = [detector.backend.inputs([np.roll(scene, 30 * number, 1)]) for number in range(4)]
    alone = [copy.deepcopy(detector.backend.runtime.run(*own)) for own in inputs]
    assert len({outputs[0].tobytes() for outputs in alone}) == 4
    with ThreadPoolExecutor(4) as threads:
        shared = list(threads.map(lambda own: detector.backend.runtime.run(*own), inputs * 3))
    for outputs, expected in zip(shared, alone * 3, strict=True):
        for output, own in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(output, own, atol=1e-3)


@pytest.mark.skipif(not find_spec('openvino'), reason='needs openvino')
def test_a_signal_is_handled_after_files_are_closed(padded):
    script = (
        'import signal, sys; from mmdet_asap.export import load\n'
        "first, second = (load(sys.argv[1], 'openvino') for _ in 'ab'); del first, second\n"
        "signal.signal(signal.SIGTERM, lambda *_: print('handled'))\n"
        'signal.raise_signal(signal.SIGTERM)'
    )
    assert run(sys.executable, '-c', script, padded.path('.onnx')) == 'handled\n'


@each_runtime
@pytest.mark.parametrize('dtype', [torch.float64, torch.bfloat16], ids=str)
def test_the_callers_torch_settings_change_nothing(cascade, runtime, dtype):
    detector, scene = cascade.on(runtime), models.scenes()[0]
    expected = detector(scene)
    torch.set_default_dtype(dtype)
    try:
        with torch.autocast('cpu'), torch.enable_grad():
            found = detector(scene)
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in zip(found, expected))  # noqa: B905


@pytest.mark.parametrize('name', ['cascade', 'padded'])
def test_no_value_in_an_onnx_graph_is_nan(name, request):
    """Not even in padded rows, since the runtimes compare NaN differently."""
    import onnx
    import onnxruntime

    exported = request.getfixturevalue(name)
    model, detector = onnx.load(exported.path('.onnx')), exported.on('onnxruntime')
    del model.graph.output[:]
    for value in (value for node in model.graph.node for value in node.output if value):
        model.graph.output.add(name=value)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    inputs = detector.backend.inputs([BLANK, models.scenes()[0]])
    assert detector.backend.runtime.run(*inputs)[3][0] == 0
    values = session.run(None, dict(zip(metadata.INPUTS, inputs, strict=False)))
    pairs = zip(model.graph.output, values, strict=True)
    assert [own.name for own, value in pairs if np.isnan(value).any()] == []


@pytest.mark.parametrize('suffix', ['.pt2', '.onnx'])
def test_a_file_holds_no_local_path(cascade, suffix):
    content = cascade.path(suffix).read_bytes()  # a .pt2 is not compressed
    assert metadata.KEY.encode() in content
    for trace in (sys.prefix, Path(mmdet_asap.__file__).parent, cascade.folder, '.py"', '.py\\"'):
        assert str(trace).encode() not in content


@each_runtime
def test_running_a_file_imports_no_framework_and_reports_no_use(padded, runtime):
    np.save('scene.npy', scene := models.scenes()[0])
    absent = {'torch', 'mmdet', 'mmcv', 'mmengine', 'cv2', 'onnx', 'openvino_telemetry'} - {runtime}
    script = f"""
import os, sys, mmdet_asap, numpy
print(mmdet_asap.export.load(*sys.argv[1:])(numpy.load('scene.npy')).scores.tolist())
assert not any(map(sys.modules.get, {absent})) and os.environ['ORT_DISABLE_TELEMETRY'] == '1'
"""
    env = {name: value for name, value in os.environ.items() if 'TELEMETRY' not in name}
    if runtime != 'torch':  # whose compiled ops lie there
        env.update(HOME=os.getcwd(), XDG_CACHE_HOME=os.getcwd())
    scores = json.loads(run(sys.executable, '-c', script, padded.path(runtime), runtime, env=env))
    expected = models.predict(padded.cfg, padded.model, scene).scores
    assert scores and scores == pytest.approx(expected, abs=1e-4)
    assert os.listdir() == ['scene.npy']  # Reports come with a stored identifier.


def test_the_test_command_scores_a_file(padded, few_scenes):
    for name in ('w.pth', 'model.onnx'):
        inputs = padded.config, str(padded.folder / name)
        main(['test', *inputs, '--data-root', str(few_scenes), '--work-dir', name])
    assert metrics('model.onnx')['coco/bbox_mAP'] == metrics('w.pth')['coco/bbox_mAP'] > 0.3


def test_the_test_command_refuses_what_would_lower_the_map(cascade, few_scenes, capsys):
    flags = '--data-root', few_scenes, '--work-dir', 'out'
    line = refusal(capsys, 'test', cascade.config, cascade.path('.onnx'), *flags)
    assert 'holds final_score_thr' in line


@each_format
def test_final_thresholds_are_seen_in_a_file_of_format_1(runtime):
    # A .pt2 needs a torch no older than the one that wrote it.
    pytest.importorskip('torch', minversion='2.13' if runtime == 'torch' else None)
    stored, suffix = ROOT / 'tests/released/stored/31329ec', runtimes.RUNTIMES[runtime]
    for name in ('masks', 'padded_unsorted'):
        Path(name + suffix).write_bytes(
            lzma.decompress((stored / f'{name}{suffix}.xz').read_bytes())
        )
    assert load_for_scoring(f'padded_unsorted{suffix}', runtime, None).metadata.format_version == 1
    with pytest.raises(InputError, match='holds final_score_thr'):
        load_for_scoring(f'masks{suffix}', runtime, None)


def test_a_file_with_the_classes_in_another_order_is_not_scored(padded):
    model = ExportedFile(str(padded.path('.onnx')), None)
    model.dataset_meta = dict(classes=padded.cfg.metainfo.classes[::-1])
    with pytest.raises(InputError, match='in another order'):
        model(None, [])


def test_the_benchmark_times_files_beside_the_model(padded):
    files = '--exported', padded.path('.pt2'), padded.path('.onnx')
    flags = '--checkpoint', padded.weights, '--max-iter', 1, '--num-warmup', 0
    flags += '--cfg-options', 'model.network=fp32'
    tables = benchmark('fps', Path('out'), padded.config, *flags, *files)['tables']
    stock, _, packed, *rows = tables['exported']['rows']
    assert packed['model'] == "network='fp32'" and packed['agreement'] == 100
    assert [row['model'] for row in rows[:2]] == ['model.pt2, torch', 'model.onnx, ONNX Runtime']
    for row in rows:
        assert row['agreement'] == 100 > stock['agreement'] and 0 < row['outside_layers'] < 100


@each_runtime
def test_a_damaged_file_and_a_newer_one_are_told_apart(padded, runtime, monkeypatch):
    whole = padded.path(runtime)
    content, path = whole.read_bytes(), Path(whole.name)
    for start in np.linspace(0, len(content) - 4096, 10).astype(int):
        path.write_bytes(content[:start] + bytes(4096) + content[start + 4096 :])
        with pytest.raises(InputError, match='damaged'):
            mmdet_asap.export.load(path, runtime)
    path.write_bytes(content)
    cut(path)
    with pytest.raises(InputError, match='cut short'):
        mmdet_asap.export.load(path, runtime)
    monkeypatch.setattr(metadata, 'FORMAT_VERSION', 1)
    with pytest.raises(InputError, match='format version 2, and this release reads 1. Upgrade'):
        mmdet_asap.export.load(whole, runtime)


def scale_weights(path, factor):
    return lambda model: model.get_submodule(path).weight.data.mul_(factor)


def move_every_tenth_box(model):
    def move(module, inputs, samples):
        for sample in samples:
            sample.pred_instances.bboxes[9::10] += 2

    model.register_forward_hook(move)


@each_format
@pytest.mark.parametrize(
    ('name', 'change', 'difference'),
    [
        ('cascade', scale_weights('neck.lateral_convs.0.conv', 1.02), 'raw maps'),
        ('padded', scale_weights('bbox_head.retina_cls', 1.02), 'raw maps'),
        ('cascade', scale_weights('roi_head.bbox_head.1.fc_cls', 1.1), 'detections differ'),
        ('cascade', scale_weights('roi_head.mask_head.1.conv_logits', -1), 'detections differ'),
        ('padded', move_every_tenth_box, 'detections differ'),
    ],
    ids=['neck', 'dense scores', 'RoI scores', 'masks', 'boxes'],
)
def test_the_check_sees_a_difference_with_no_object(name, change, difference, runtime, request):
    exported = request.getfixturevalue(name)
    model = copy.deepcopy(exported.model)
    change(model)
    assert not len(models.predict(exported.cfg, model, BLANK))
    assert difference in find_difference(model, exported.on(runtime).backend, BLANK)


def test_the_check_names_nan_weights(padded):
    model = copy.deepcopy(padded.model)
    model.bbox_head.retina_cls.bias.data[0] = torch.nan
    with pytest.raises(InputError, match='RetinaHead gives NaN'):
        find_difference(model, padded.on('onnxruntime').backend, BLANK)


def test_what_is_no_file_of_ours_or_no_picture_is_refused(cascade):
    ours = cascade.path('.onnx')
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
    for wrong in (None, scene / 255, scene[:, :, 0], scene[:0], scene[None], [scene, 1]):
        with pytest.raises(InputError, match='uint8 array in BGR'):
            detector(wrong)


@pytest.fixture
def export_small(monkeypatch, capsys):
    """Exports a RetinaNet whose backbone is `features(images)`, which is far quicker to trace."""

    def export(features, *flags):
        def extract_feat(self, images):
            planes = features(images)[:, :1].repeat(1, self.bbox_head.in_channels, 1, 1)
            steps = self.bbox_head.prior_generator.strides
            return [torch.nn.functional.avg_pool2d(planes, step) for step, _ in steps]

        def forward_single(self, maps):
            return self.retina_cls(maps), self.retina_reg(maps)

        monkeypatch.setattr('mmdet.models.RetinaHead.forward_single', forward_single)
        monkeypatch.setattr('mmdet.models.SingleStageDetector.extract_feat', extract_feat)
        capsys.readouterr()
        try:
            main(['export', RETINANET, *flags, '--cfg-options', 'model.test_cfg.score_thr=0.0'])
        except SystemExit as stop:
            assert stop.code == 1
            return capsys.readouterr().err.splitlines()[-1]
        return capsys.readouterr().out

    return export


def test_a_failed_write_leaves_the_earlier_file(export_small):
    (path := Path('model.pt2')).write_text(EARLIER)
    with full_disk(30_000):
        line = export_small(lambda images: images, '--out', path.name, '--size', '32', '32')
    assert line.startswith(f'mmdet-asap: error: Cannot write {path}: File too large')
    assert path.read_text() == EARLIER and os.listdir() == [path.name]


def test_a_wrong_file_is_not_saved(export_small, monkeypatch):
    padded_to = graph._padded_to
    monkeypatch.setattr(
        graph,
        '_padded_to',
        lambda own, limit: padded_to(own._replace(scores=own.scores * 0.99), limit),
    )
    Path('model.pt2').write_text(EARLIER)
    line = export_small(lambda images: images, '--out', 'model.pt2')
    assert 'was not saved, as' in line and 'detections differ' in line
    assert Path('model.pt2').read_text() == EARLIER and os.listdir() == ['model.pt2']


def test_a_file_whose_scores_all_tie_and_that_openvino_fails_on_is_saved(export_small, monkeypatch):
    def fail(*inputs):
        raise RuntimeError('no such operator')

    monkeypatch.setattr(runtimes.OpenVINOSession, 'run', fail)
    out = export_small(lambda images: images * 0, '--out', 'm.onnx', '--size', '64', '64')
    assert 'Saved' in out and ('no such operator' in out) == bool(find_spec('openvino'))
    assert mmdet_asap.export.load('m.onnx').classes == list(config('retinanet').metainfo.classes)


def test_layers_that_fix_the_size_and_the_batch_get_advice_that_works(export_small):
    def features(images):  # as in Swin
        batch, height, width = int(images.shape[0] / 1.0), *map(int, images.shape[2:])
        return images.reshape(batch, -1, height, width) + torch.zeros(1) + torch.arange(width) / 300

    line = export_small(features, '--out', 'model.pt2')
    assert line.endswith('Give one, such as --size 192 256.')
    assert 'one image at 192 x 256' in export_small(
        features, '--out', 'model.pt2', '--size', '192', '256'
    )
    detector, scenes = mmdet_asap.export.load('model.pt2'), models.scenes()
    alone = [detector(scene).scores for scene in scenes]
    torch.set_default_dtype(torch.float64)  # which the zeros and the quotient would follow
    try:
        together = [found.scores for found in detector(scenes)]
    finally:
        torch.set_default_dtype(torch.float32)
    assert len(alone[0]) and all(map(np.array_equal, together, alone))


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


@pytest.mark.skipif(not find_spec('nncf'), reason='needs nncf')
def test_int8_is_not_calibrated_on_the_demos_scenes(capsys):
    config = mmdet_asap.config('fast_faster_rcnn_int8.py')  # whose own network is the default
    assert 'Give --images' in refusal(capsys, 'export', config, 'missing.pth', '--out', 'm.onnx')


def test_layers_that_fix_only_the_batch_give_a_file_for_one_image(export_small):
    out = export_small(
        lambda images: images[: len(images)] / len(images) * len(images), '--out', 'm.pt2'
    )
    assert 'one image at any size' in out
    assert len(mmdet_asap.Detector('m.pt2')(models.scenes())) == 4


def test_exact_nms_replaces_a_method_that_onnx_lacks():
    cfg = config('asap_faster_rcnn')
    cfg.model.test_cfg.rpn.nms = dict(type='MaxPoolNMS')
    with pytest.raises(InputError, match='MaxPoolNMS has no ONNX form. Give --exact-nms'):
        build_exporter(cfg).check_format('model.onnx', 'fp32')
    (exporter := build_exporter(cfg, exact_nms=True)).check_format('model.onnx', 'fp32')
    assert exporter.graph.heads.proposals.iou_threshold == 0.7
