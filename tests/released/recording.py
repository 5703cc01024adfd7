"""What the two makers share: small weights, and saving a subject with its results."""

import copy
import io
import lzma
import os
import subprocess
from pathlib import Path

import torch
import yaml

import mmdet_asap

from .recorded import LATEST, STORED, assert_same, share_near


def start():
    """Refuses any other code than the release's."""
    describe = ['git', 'describe', '--always', '--dirty', '--abbrev=7', '--exclude=*']
    commit = subprocess.check_output(describe, cwd=Path(mmdet_asap.__file__).parent, text=True)
    if commit.strip() != LATEST.name:
        raise SystemExit(f'{mmdet_asap.__file__} is another commit: use {LATEST.name}.')
    LATEST.mkdir(exist_ok=True)
    os.chdir(STORED)  # a model keeps its rescorer's path


@torch.no_grad()
def filled(module):
    """Weights that spread the scores, and have few digits, so that they compress."""
    for name, weight in module.state_dict().items():
        if name.endswith('weight') and weight.ndim > 1:
            weight.copy_((torch.randn_like(weight) * weight[0].numel() ** -0.5 * 32).round() / 32)
        elif name.endswith(('bias', 'running_mean')):
            weight.copy_(torch.randint_like(weight, -1, 3) / 16)
        elif name.endswith('running_var'):
            weight.copy_(torch.randint_like(weight, 3, 7) / 4)
    return module.eval()


def thresholds_for(images):
    """One for each of three classes, which between them drop some of these detections."""
    scores = torch.cat(images)[:, 4].sort().values
    places = (len(scores) // part for part in (3, 4, 5))
    return [round(float(scores[place : place + 2].mean()), 6) for place in places]


def settled(make, detect, is_bf16=False):
    """The first subject of `make`, and its results, in which no close call decides."""
    for seed in range(60):
        torch.manual_seed(seed)
        subject = twin = make()
        if is_bf16:
            twin = mmdet_asap.accelerate(copy.deepcopy(subject), network='fp32')
        images = detect(twin)
        try:
            assert_same(detect(twin, jitter=2e-5), images)
            assert all(len(rows[:, 4].unique()) == len(rows) > 3 for rows in images)
            assert all(rows.shape[1] == 6 or rows[:, 6].max() > 30 for rows in images)
            assert share_near(detect(subject), images) >= 0.9
        except AssertionError:
            continue
        return subject, images
    raise SystemExit('No seed gives clear results.')


def store_pickles(makers, detect, results_name):
    results = {}
    for name, make in makers.items():
        print('Storing', name, flush=True)
        subject, results[name] = settled(make, detect, 'bf16' in name)
        save(name, subject)
    write_results(results_name, results)


def save(name, subject):
    stream = io.BytesIO()
    torch.save(subject, stream)
    compress(f'{name}.pt', stream.getvalue())


def compress(name, data):
    (LATEST / f'{name}.xz').write_bytes(lzma.compress(data))


def write_results(name, results):
    def plain(images):
        return [rows.double().round(decimals=5).tolist() for rows in images]

    write(name, {key: plain(images) for key, images in results.items()})


def write(name, content):
    text = yaml.safe_dump(content, default_flow_style=None, sort_keys=False, width=100)
    (LATEST / f'{name}.yaml').write_text(f'# Written with commit {LATEST.name}.\n{text}')
