"""Short runs of the test and train commands."""

import json
import os
import resource
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

import mmdet_asap
from mmdet_asap.cli.main import main

ROOT = Path(__file__).parents[1]
DEMO = mmdet_asap.config('demo/asap_faster_rcnn.py')
SHORT_TRAINING = [
    'train_dataloader.dataset.indices=4',
    'train_dataloader.batch_size=2',
    'train_cfg.max_epochs=1',
    'optim_wrapper.optimizer.lr=1e-6',
    'default_hooks.checkpoint.interval=1',
    'default_hooks.checkpoint.save_optimizer=True',
    'val_cfg=None',
    'val_dataloader=None',
    'val_evaluator=None',
]


def metrics(work_dir):
    """What the one test run in `work_dir` measured."""
    (path,) = Path(work_dir).glob('*/*.json')
    return json.loads(path.read_text())


def refusal(capsys, *argv):
    """The one line with which the command fails."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in argv])
    assert stop.value.code == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith('mmdet-asap: error: ')
    return line


def run(*command, **options):
    """The output of a process, which must succeed."""
    done = subprocess.run(
        [str(part) for part in command], capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@contextmanager
def full_disk(size):
    """No file of this process can grow past `size` bytes. Python ignores the signal."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def cut(path):
    """Leaves the first half of a file, as a kill during its write would."""
    os.truncate(path, os.path.getsize(path) // 2)
