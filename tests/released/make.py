"""Writes stored/ with the released code. Its files are never remade to let a change pass.

git worktree add ../released 5bc62d6
cd tests && PYTHONPATH=../../released python -m released.make
"""

import io
import json
import lzma
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
import yaml
from mmengine.registry import init_default_scope

import mmdet_asap
from mmdet_asap import ops

from . import interface, runs, subjects
from .runs import STORED

RELEASE = '5bc62d6'


def main():
    describe = ['git', 'describe', '--always', '--dirty', '--abbrev=7', '--exclude=*']
    commit = subprocess.check_output(describe, cwd=interface.ROOT, text=True).strip()
    if commit != RELEASE:
        raise SystemExit(f'{mmdet_asap.__file__} is at {commit}: put {RELEASE} on PYTHONPATH.')
    os.chdir(STORED)  # a model keeps its rescorer's path
    init_default_scope('mmdet')
    with tempfile.TemporaryDirectory() as folder:
        store_rescorers(Path(folder))
    store_models()
    store_objects()
    store_interface()


def store_rescorers(folder):
    random, ids = np.random.RandomState(0), list(subjects.CATEGORIES)
    detections = [
        dict(
            image_id=1 + number % 2,
            category_id=ids[number % 3],
            bbox=random.randint(20, 50, 4).tolist(),
            score=round(random.rand(), 2),
        )
        for number in range(12)
    ]
    annotations = dict(
        images=[dict(id=key, file_name=f'{key}.jpg', width=150, height=100) for key in (1, 2)],
        categories=[dict(id=key, name=name) for key, name in subjects.CATEGORIES.items()],
        annotations=[],
    )
    Path('detections.json').write_text(json.dumps(detections) + '\n')
    Path('annotations.json').write_text(json.dumps(annotations) + '\n')
    for name in subjects.RESCORERS:
        subjects.save_rescorer(name)
    scores = {name: runs.rescored(name, folder) for name in subjects.RESCORERS}
    _write('rescorers', {name: np.round(own, 6).tolist() for name, own in scores.items()})


def store_models():
    results = {}
    for name, subject in subjects.subjects().items():
        images = runs.detections(subject)  # before it is saved, to fill its caches
        _save(name, subject)
        runs.assert_same(runs.detections(subject, jitter=2e-5), images)  # no close call decides
        results[name] = [rows.double().round(decimals=5).tolist() for rows in images]
    _write('models', results)


def store_objects():
    """What a user's own pickle may hold: a config or partial names classes and functions."""
    public = interface.public_objects()
    instances = {
        'mmdet_asap.ASAPHook': dict(gamma=0.4),
        'mmdet_asap.ASAPNMS': dict(iou_threshold=0.6, gamma=0.4, strided_above=3),
        'mmdet_asap.MaxPoolNMS': dict(alpha=0.5, multi_scale=True),
        'mmdet_asap.models.ProposalNMS': dict(iou_threshold=0.6),
    }
    for kind in (ops.Proposals, ops.Selection):
        fields = {name: torch.tensor(number) for number, name in enumerate(kind._fields)}
        instances[f'mmdet_asap.ops.{kind.__name__}'] = fields
    made = {path: (public[path](**values), values) for path, values in instances.items()}
    _save('objects', dict(public=public, instances=made))


def store_interface():
    facts = {name: part() for name, part in interface.PARTS.items()}
    facts['names'] = interface.names(inherited=False)
    _write('interface', json.loads(json.dumps(facts)))  # without shared parts, so without aliases
    seen = {}
    sections = {name: interface.model_section(name) for name in interface.config_names()}
    _write('configs', _shared(sections, seen))


def _shared(value, seen):
    """Makes equal dicts one object, which YAML then writes once."""
    if isinstance(value, list):
        return [_shared(item, seen) for item in value]
    if not isinstance(value, dict):
        return value
    return seen.setdefault(repr(value), {key: _shared(item, seen) for key, item in value.items()})


def _save(name, subject):
    stream = io.BytesIO()
    torch.save(subject, stream)
    Path(f'{name}.pt.xz').write_bytes(lzma.compress(stream.getvalue()))


def _write(name, content):
    text = yaml.safe_dump(content, default_flow_style=None, sort_keys=False, width=100)
    Path(f'{name}.yaml').write_text(f'# Written by ../make.py with commit {RELEASE}.\n{text}')


if __name__ == '__main__':
    main()
