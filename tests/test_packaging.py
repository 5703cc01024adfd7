"""The wheel, a project that uses it from outside the checkout, and the Makefile's steps."""

import os
import shlex
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

import mmdet_asap
from mmdet_asap.engine.checkpoints import read_checkpoint
from mmdet_asap.ops.runtime import toolchain
from tests.runs import ROOT, metrics, run

CACHES = shutil.ignore_patterns('__pycache__', 'data', 'work_dirs')
BUILD_FILES = ('LICENSE', 'pyproject.toml', 'setup.cfg', 'setup.py')


def files(folder):
    found = (path for path in folder.rglob('*') if '__pycache__' not in path.parts)
    return {path.relative_to(folder).as_posix() for path in found if path.is_file()}


@pytest.fixture(scope='module')
def site(tmp_path_factory):
    """A folder in which pip has installed the project."""
    source, site = tmp_path_factory.mktemp('source'), tmp_path_factory.mktemp('site')
    for name in ('mmdet_asap', 'configs'):
        shutil.copytree(ROOT / name, source / name, ignore=CACHES)
    for name in BUILD_FILES:
        shutil.copy(ROOT / name, source)
    flags = ['--no-index', '--no-build-isolation', '--target', site]
    run(sys.executable, '-m', 'pip', 'install', *flags, source)
    return site


def test_the_wheel_is_pure_whole_and_requires_nothing(site):
    configs = {f'configs/{name}' for name in files(ROOT / 'configs')}
    assert files(site / 'mmdet_asap') == files(ROOT / 'mmdet_asap') | configs
    (wheel,) = metadata.distributions(path=[str(site)])
    assert 'Tag: py3-none-any' in wheel.read_text('WHEEL')
    assert all('extra ==' in requirement for requirement in wheel.requires)


def test_the_wheels_ops_build_and_the_stages_run_with_torch_alone(site, tmp_path):
    needed = [Requirement(line) for line in metadata.requires('torch')]
    # Old releases of torch import setuptools without asking for it.
    names = ['torch', 'mpmath', 'setuptools']
    names += [r.name for r in needed if not r.marker or r.marker.evaluate()]
    for package in map(metadata.distribution, names):
        for top in {path.parts[0] for path in package.files} - {'..', '__pycache__'}:
            if not (tmp_path / top).exists():
                (tmp_path / top).symlink_to(package.locate_file(top))
    script = """
import importlib.util, torch
from mmdet_asap import ops, stages
from mmdet_asap.cli.main import main
assert not any(map(importlib.util.find_spec, ['mmcv', 'mmengine', 'mmdet', 'numpy']))
main(['setup', '--ops-only'])
rois = torch.tensor([[0, 8, 8, 24, 24], [0, 8, 8, 24, 25.0]])
pooled = stages.pool([torch.full((1, 2, 8, 8), 3.0)], rois, stages.PoolingSettings((4,)))
settings = stages.BoxSettings(stages.read_rule(dict(type='nms', iou_threshold=0.5)))
found = stages.final_boxes([rois[:, 1:]], [pooled.mean((2, 3))], [None], [(32, 32)], settings)
((box, score, label),) = stages.per_image(found.counts, *found[:3])
masks = stages.final_masks(pooled[:1], box, label, (32, 32), stages.MaskSettings())
print(found.counts.tolist(), score.tolist(), masks.sum().item())
"""
    env = {**os.environ, 'PYTHONPATH': os.pathsep.join(map(str, (site, tmp_path)))}
    # Optimising would take most of this test's time, so the library gets a cache of its own.
    env['CXX'] = shlex.join(['sh', '-c', '"$@" -O0', 'sh', *toolchain.compiler()])
    env['MMDET_ASAP_CACHE'] = str(tmp_path / 'cache')
    log = run(sys.executable, '-S', '-c', script, cwd=tmp_path, env=env)
    assert '[1] [0.5] 252' in log  # the mask fills its box, but for the four corners


def test_the_example_trains_resumes_and_tests_on_the_wheel(site, tmp_path):
    project = shutil.copytree(ROOT / 'examples/workshop', tmp_path / 'my project', ignore=CACHES)
    there = dict(cwd=project, env={**os.environ, 'PYTHONPATH': str(site)})
    assert mmdet_asap.__version__ in run(site / 'bin/mmdet-asap', '--version', **there)
    # The README's commands share a process, because each takes longer to import than to run.
    script = """
import runpy, sys, mmdet_asap
from mmdet_asap.cli.main import main
print(mmdet_asap.config('asap_faster_rcnn.py'))
sys.argv[1:] = ['--images', '8']
runpy.run_path('workshop_dataset.py', run_name='__main__')
from mmdet.registry import DATASETS
del DATASETS.module_dict['WorkshopDataset']  # The config must register it.
main('train config.py --cfg-options train_cfg.max_epochs=1'.split())
main('train config.py --resume'.split())
main('test config.py work_dirs/config/epoch_4.pth --work-dir tested'.split())
"""
    log = run(sys.executable, '-c', script, **there)
    assert log.startswith(str(site / 'mmdet_asap/configs'))
    assert 'resumed epoch: 1, iter: 2' in log
    last = read_checkpoint(project / 'work_dirs/config/epoch_4.pth')
    assert last['meta']['dataset_meta']['classes'] == ('washer', 'rod')
    assert 'coco/bbox_mAP' in metrics(project / 'tested')


def test_make_resumes_and_then_skips_the_set_up(tmp_path):
    def plan(*arguments):
        return run('make', '--dry-run', 'demo', *arguments, cwd=tmp_path, env=env)

    env = {'PATH': os.environ['PATH']}  # An outer make's variables stay out.
    for name in ('Makefile', *BUILD_FILES):
        shutil.copy2(ROOT / name, tmp_path)
    assert "torch==2.13.0 --index-url 'cpu-index'" in plan('TORCH_INDEX=cpu-index')
    (tmp_path / '.venv').mkdir()
    for done, stamp in enumerate(('.created', '.torch', '.packages', '.ready')):
        assert plan().count('/4]') == 4 - done
        (tmp_path / '.venv' / stamp).touch()
    assert plan().split() == ['.venv/bin/python', '-m', 'mmdet_asap', 'demo']
    other = subprocess.run(
        ['make', '-n', 'TORCH_INDEX=x'], cwd=tmp_path, env=env, capture_output=True
    )
    assert other.returncode and b'Delete .venv' in other.stderr
