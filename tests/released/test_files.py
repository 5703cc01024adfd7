"""Files that the releases wrote open today, and give the results that they gave."""

import json
import lzma
import pkgutil
import re
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

import mmdet_asap
from mmdet_asap.errors import InputError
from mmdet_asap.rescoring import attach_rescorer, attach_thresholds
from tests.released.recorded import (
    LATEST,
    STORED,
    Ops,
    assert_same,
    check_pickle,
    load,
    read,
    runs_stock,
)
from tests.released.runs import chosen_thresholds, detections, exported_detections, rescored

RESULTS = {folder: read('models', folder) for folder in (STORED, LATEST)}
MODELS = [(folder, name) for folder, results in RESULTS.items() for name in results]
SCORES, EXPORTED = read('rescorers', STORED), read('exported')
RUNTIMES = {'pt2': ['torch'], 'onnx': ['onnxruntime', 'openvino']}


def short(value):
    return getattr(value, 'name', None)


@pytest.mark.parametrize(('folder', 'name'), MODELS, ids=short)
def test_a_pickle_and_its_copies_give_the_released_results(folder, name, monkeypatch):
    if not runs_stock(name):  # A fall back to stock code would give the same results, slowly.
        monkeypatch.setattr(import_module('mmcv.ops.nms'), 'ext_module', None)
    check_pickle(name, adopting if 'around' in name else detections, RESULTS[folder][name], folder)


def adopting(model):
    return detections(attach_thresholds(model, model.module.asap_final_scores.thresholds))


def test_a_tta_model_that_was_built_around_a_rescorer_says_what_it_needs():
    model = load('tta_around_stock')
    with pytest.raises(InputError, match='flipped view .* call mmdet_asap.accelerate'):
        detections(model)
    assert_same(detections(mmdet_asap.accelerate(model)), RESULTS[LATEST]['tta_around_stock'])


def test_a_stored_cache_does_not_outlive_its_gamma():
    head, results = load('nms_class', STORED), RESULTS[STORED]
    head.test_cfg.nms.update(iou_threshold=0.3, gamma=0)  # as in 'rpn', which has these weights
    assert_same(detections(head), results['rpn'])
    assert results['rpn'] != results['nms_class']


@pytest.mark.parametrize(
    ('folder', 'name', 'rescorer', 'sort'),
    [
        (STORED, 'faster_rcnn', 'pairwise', False),
        (STORED, 'two_scale', 'bigru_attention', False),
        (STORED, 'tta', 'pairwise', False),
        (LATEST, 'mask_rcnn_fp32', 'pairwise', True),
        (LATEST, 'stock_rescored', 'attention', False),
        (LATEST, 'two_scale_fp32', 'bigru_attention', True),
        (LATEST, 'tta_around_stock', 'pairwise', False),
    ],
    ids=short,
)
def test_a_stored_rescorer_replaces_the_one_in_a_stored_model(folder, name, rescorer, sort):
    model = attach_rescorer(load(name, folder), STORED / 'no_gain.pth')
    with pytest.raises(AssertionError):
        assert_same(detections(model), RESULTS[folder][name])
    model = attach_rescorer(model, STORED / f'{rescorer}.pth', sort=sort)
    assert_same(detections(model), RESULTS[folder][name])


@pytest.mark.parametrize('name', ['thresholds', 'stock_sorted', 'tta_fp32', 'two_scale_fp32'])
def test_stored_thresholds_can_be_removed(name):
    images = detections(attach_thresholds(load(name), None))
    assert sum(map(len, images)) > sum(map(len, RESULTS[LATEST][name]))


@pytest.mark.parametrize('name', SCORES)
def test_a_rescorer_gives_the_released_scores(name, tmp_path):
    assert rescored(name, tmp_path) == pytest.approx(SCORES[name], abs=1e-5)


@pytest.mark.parametrize(
    ('name', 'runtime'), [(name, own) for name in EXPORTED for own in RUNTIMES[name.split('.')[1]]]
)
def test_an_exported_file_gives_the_released_results(name, runtime, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, 'openvino_telemetry', None)
    monkeypatch.setenv('ORT_DISABLE_TELEMETRY', '1')
    # A .pt2 needs a torch no older than the one that wrote it.
    pytest.importorskip(runtime, minversion='2.13' if runtime == 'torch' else None)
    (tmp_path / name).write_bytes(lzma.decompress((LATEST / f'{name}.xz').read_bytes()))
    detector = mmdet_asap.export.load(tmp_path / name, runtime=runtime)
    assert list(detector.classes) == ['cat', 'dog', 'bird']
    assert_same(exported_detections(detector), EXPORTED[name])


def test_a_file_of_thresholds_has_the_released_keys_and_values(tmp_path):
    def assert_holds(new, old):
        if isinstance(old, dict):
            new, old = [new[key] for key in old], list(old.values())
        if isinstance(old, list):
            for pair in zip(new, old, strict=True):
                assert_holds(*pair)
        else:
            assert new == pytest.approx(old)

    released = json.loads((LATEST / 'thresholds.json').read_text())
    assert_holds(json.loads(chosen_thresholds(tmp_path)), released)


@pytest.mark.parametrize('folder', RESULTS, ids=short)
def test_pickled_names_and_instances_open(folder):
    objects, documented = load('objects', folder), read('interface')['names']
    for path, value in objects['public'].items():
        assert path not in documented or value is pkgutil.resolve_name(path)
    for path, (instance, values) in objects['instances'].items():
        assert path not in documented or type(instance) is pkgutil.resolve_name(path)
        assert {name: getattr(instance, name) for name in values} == values


def test_pickled_results_keep_their_fields():
    objects = load('objects')
    found, padded = objects['found'], objects['padded']
    assert [found.boxes, found.scores, found.labels, found.masks] == [0, 1, 2, 3]
    assert torch.stack([padded.boxes, padded.scores, padded.labels]).tolist() == [0, 1, 2]


def test_a_pickled_hook_keeps_its_options(monkeypatch):
    monkeypatch.chdir(STORED)
    options = dict(network='fp32', rescorer='pairwise.pth', sort_rescored=True, final_score_thr=0.1)
    models = load('stock_rescored'), load('stock_rescored')
    hooks = load('objects')['hook'], mmdet_asap.ASAPHook(**options)
    for hook, model in zip(hooks, models, strict=True):
        hook.before_run(SimpleNamespace(model=model))
    assert not Ops(detections, models[0]).has('batch_norm')
    assert_same(*map(detections, models))


def test_no_stored_file_holds_a_local_path():
    path = re.compile(rb'/(home|root|tmp|usr|opt|work|Users|var)/|site-packages|\w/\w+\.py", line')
    for file in filter(lambda file: file.is_file(), STORED.rglob('*')):
        data = file.read_bytes()
        assert not path.search(lzma.decompress(data) if file.suffix == '.xz' else data), file
