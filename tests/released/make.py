"""Writes the latest release's folder in stored/. Its files are never remade to let a change pass.

git worktree add ../released 31329ec
cd tests && PYTHONPATH=../../released python -m released.make

The files of the release before it came from this script as it was in 31329ec.
"""

import io
import json
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import cv2
import numpy as np
import onnx
import torch
from mmcv.transforms import Compose
from mmengine import Config
from mmengine.registry import init_default_scope

import mmdet_asap
from mmdet_asap import stages

from . import interface, runs, subjects
from .recorded import LATEST, as_rows, assert_same
from .recording import (
    compress,
    save,
    settled,
    start,
    store_pickles,
    thresholds_for,
    write,
    write_results,
)


def store_models(folder):
    store_pickles(subjects.subjects(), runs.detections, 'models')


def store_exported(folder):
    for number, picture in enumerate(runs.pictures()):
        cv2.imwrite(str(folder / f'{number}.png'), picture)
    resize = dict(type='Resize', scale=(96, 64), keep_ratio=True)
    pad = dict(type='Pad', size=(96, 96), pad_val=dict(img=114))
    kinds = {
        'masks': (
            subjects.mask_rcnn(),
            dict(gamma=0.6, rescorer='pairwise.pth', sort_rescored=True),
            [resize],
        ),
        'padded_unsorted': (
            subjects.one_stage(),
            dict(rescorer='bigru_attention.pth'),
            [resize, pad],
        ),
    }
    results = {}
    for name, (model, options, steps) in kinds.items():
        scaling = dict(model['data_preprocessor'], mean=[128] * 3, std=[64] * 3, bgr_to_rgb=True)
        model = subjects.accelerated(dict(model, data_preprocessor=scaling), **options)
        steps = [*steps, dict(type='PackDetInputs')]
        inputs = _export_inputs(model, steps, folder)
        for suffix in ('pt2', 'onnx'):
            path = folder / f'{name}.{suffix}'
            runs.run_command('export', *inputs, '--images', folder, '--out', path)
            results[path.name] = runs.exported_detections(mmdet_asap.export.load(path))
            path.write_bytes(_blank_pt2(path) if suffix == 'pt2' else _blank_onnx(path))
            assert_same(runs.exported_detections(mmdet_asap.export.load(path)), results[path.name])
            compress(path.name, path.read_bytes())
    write_results('exported', results)


def _export_inputs(model, steps, folder):
    """The files of a config and of its checkpoint."""
    built, images = settled(
        lambda: subjects.build(model), lambda own, jitter=0.0: _piped(own, steps, jitter)
    )
    meta = dict(dataset_meta=dict(classes=tuple(subjects.CATEGORIES.values())))
    torch.save(dict(state_dict=built.state_dict(), meta=meta), folder / 'weights.pth')
    dataset = dict(type='CocoDataset', pipeline=[dict(type='LoadImageFromFile'), *steps])
    # Behind a Pad the release rescores by the padded size, and its check would notice thresholds.
    if all(step['type'] != 'Pad' for step in steps):
        model = dict(model, final_score_thr=thresholds_for(images))
    cfg = dict(default_scope='mmdet', model=model, test_dataloader=dict(dataset=dataset))
    Config(cfg).dump(folder / 'config.py')
    return folder / 'config.py', folder / 'weights.pth'


@torch.no_grad()
def _piped(model, steps, jitter):
    images = []
    for picture in runs.pictures():
        data = Compose(steps)(dict(img=picture, ori_shape=picture.shape[:2]))
        pixels = data['inputs'].float()
        batch = dict(
            inputs=[pixels + 64 * jitter * pixels.sin()], data_samples=[data['data_samples']]
        )
        own = model.test_step(batch)[0].pred_instances
        images.append(as_rows(own.bboxes, own.scores, own.labels, own.get('masks')))
    return images


def _blank_onnx(path):
    """The nodes inside its loops keep their stack traces."""

    def blank(graph):
        for node in graph.node:
            del node.metadata_props[:]
            for attribute in node.attribute:
                blank(attribute.g)

    model = onnx.load(path)
    blank(model.graph)
    return model.SerializeToString()


def _blank_pt2(path):
    """A program's stack traces name the files of the machine that exported it."""
    stream = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(stream, 'w') as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith('.json'):
                data = re.sub(rb'("stack_trace": ?)"(?:[^"\\]|\\.)*"', rb'\1""', data)
            new.writestr(name, data)
    return stream.getvalue()


def store_thresholds(folder):
    coco = json.loads(Path('annotations.json').read_text())
    found = json.loads(Path('detections.json').read_text())
    for number in (0, 1, 2, 4, 6, 9, 11):
        entry = {key: found[number][key] for key in ('image_id', 'category_id', 'bbox')}
        area = entry['bbox'][2] * entry['bbox'][3]
        coco['annotations'].append(dict(entry, id=number + 1, area=area, iscrowd=0))
    (LATEST / 'objects.json').write_text(json.dumps(coco) + '\n')
    (LATEST / 'thresholds.json').write_text(runs.chosen_thresholds(folder))


def store_objects(folder):
    """What a user's own pickle may hold: a config or partial names classes and functions."""
    public = interface.public_objects()
    arguments = {
        'mmdet_asap.ASAPNMS': dict(iou_threshold=0.6, gamma=0.4, strided_above=3),
        'mmdet_asap.MaxPoolNMS': dict(alpha=0.5, multi_scale=True),
        'mmdet_asap.stages.DeltaCoder': dict(stds=(0.1, 0.1, 0.2, 0.2)),
        'mmdet_asap.stages.DistributionCoder': dict(steps=torch.ones(1)),
        'mmdet_asap.stages.CornerCoder': {},
        'mmdet_asap.stages.CellCoder': {},
        'mmdet_asap.stages.HostCoder': dict(function=torch.addcmul),
    }
    made = {path: (public[path](**values), values) for path, values in arguments.items()}
    hook = mmdet_asap.ASAPHook(
        network='fp32', rescorer='pairwise.pth', sort_rescored=True, final_score_thr=0.1
    )
    found = mmdet_asap.export.Found(*np.arange(4.0)[:, None])
    padded = stages.Detections(*torch.arange(len(stages.Detections._fields)))
    save('objects', dict(public=public, instances=made, hook=hook, found=found, padded=padded))


def store_interface(folder):
    facts = interface.in_manual({name: part() for name, part in interface.PARTS.items()})
    write('interface', json.loads(json.dumps(facts)))  # without shared parts, so without aliases
    sections = {name: interface.model_section(name) for name in interface.config_names()}
    write('configs', _shared(sections, {}))


def _shared(value, seen):
    """Makes equal dicts one object, which YAML then writes once."""
    if isinstance(value, list):
        return [_shared(item, seen) for item in value]
    if not isinstance(value, dict):
        return value
    return seen.setdefault(repr(value), {key: _shared(item, seen) for key, item in value.items()})


if __name__ == '__main__':
    start()
    init_default_scope('mmdet')
    for part in sys.argv[1:] or ('models', 'exported', 'thresholds', 'objects', 'interface'):
        with tempfile.TemporaryDirectory() as scratch:
            globals()[f'store_{part}'](Path(scratch))
