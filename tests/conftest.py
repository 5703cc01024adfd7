"""Imports neither mmdet nor mmcv at the top: the ops' tests run without them."""

import functools
import gc
import json
import logging
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

_GPU_PROBE = "from mmdet_asap.stack.packages import mmcv_fault; print(bool(mmcv_fault('cuda')))"


def pytest_configure():
    # By default, Python would spend a tenth of a trace on searching torch's objects for cycles.
    gc.set_threshold(50_000)
    # mmengine's logger keeps the stdout of the test that made it, which pytest has since closed.
    logging.raiseExceptions = False
    # If two threads make torch's first call of exp, one of them can be off by 1e-4.
    torch.ones(1).exp()
    # An older torch would otherwise keep `network` off. See docs/network.md.
    if torch.__version__ < '2.4':
        os.environ['LRU_CACHE_CAPACITY'] = '1'
    # With a GPU that mmcv was not built for, mmengine would still run there. The probe has its own
    # process because a GPU can only be hidden before CUDA starts.
    if torch.version.cuda and find_spec('mmdet'):
        probe = subprocess.run([sys.executable, '-c', _GPU_PROBE], capture_output=True, text=True)
        if probe.stdout.split()[-1:] == ['True']:
            os.environ['CUDA_VISIBLE_DEVICES'] = ''


@pytest.fixture(scope='session', autouse=True)
def _quick_config_bases():
    """mmengine scans every installed package to find each `mmdet::` base of each config."""
    if find_spec('mmdet'):
        from mmengine import Config

        Config._get_cfg_path = staticmethod(functools.cache(Config._get_cfg_path))


@pytest.fixture(scope='session', autouse=True)
def _quick_data_sets():
    """mmengine collects all garbage for each data set, which takes a third of a short run."""
    if find_spec('mmdet'):
        from mmengine.dataset import base_dataset

        base_dataset.gc = SimpleNamespace(collect=lambda: 0)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Runs commands in tmp_path, and without yapf, which takes half of a short run's time."""
    monkeypatch.chdir(tmp_path)
    # Runs of one name and second would share a logger and a visualizer, and so their files.
    for kind in ('logging.MMLogger', 'visualization.Visualizer'):
        monkeypatch.setattr(f'mmengine.{kind}._instance_dict', {})
    for home in ('mmengine.config.config', 'yapf.yapflib.yapf_api'):  # OneDL imports it late.
        monkeypatch.setattr(f'{home}.FormatCode', lambda text, **_: (text, False), raising=False)


@pytest.fixture(scope='session')
def few_scenes(tmp_path_factory):
    """A data root with the first five of the demo's test scenes."""
    from mmdet_asap.demo import data_root

    root, name = tmp_path_factory.mktemp('few'), 'annotations/instances_val2017.json'
    coco = json.loads(Path(data_root(), name).read_text())
    coco['images'] = coco['images'][:5]
    ids = {image['id'] for image in coco['images']}
    coco['annotations'] = [box for box in coco['annotations'] if box['image_id'] in ids]
    (root / 'annotations').mkdir()
    (root / name).write_text(json.dumps(coco))
    (root / 'val2017').symlink_to(Path(data_root(), 'val2017'))
    return root


@pytest.fixture(scope='session')
def trained_checkpoint(tmp_path_factory):
    """The demo's Faster R-CNN after two more steps of `mmdet-asap train`, with training state."""
    from mmdet_asap.cli.main import main
    from mmdet_asap.demo import checkpoint
    from tests.runs import DEMO, SHORT_TRAINING

    folder = tmp_path_factory.mktemp('trained')
    start = f'load_from={checkpoint("faster_rcnn")}'
    main(['train', DEMO, '--work-dir', str(folder), '--cfg-options', start, *SHORT_TRAINING])
    return folder / 'epoch_1.pth'


@pytest.fixture(scope='session')
def lazy():
    """A real device that is not the CPU."""
    pytest.importorskip('torch._lazy.ts_backend').init()
    return torch.device('lazy:0')
