import sys
import zipfile

import pytest
import torch

from mmdet_asap.errors import BuildError
from mmdet_asap.stack import mmcv_build

# Stands in for mmcv's: it reports as ninja does, and fails half-way the first time.
SETUP = """
import os, pathlib, sys, setuptools
if 'bdist_wheel' in sys.argv:
    assert '-O2' in os.environ['CFLAGS'] and not pathlib.Path('build/lib.cut').exists()
    done = pathlib.Path('build/temp/first.o')
    if not done.exists():
        done.parent.mkdir(parents=True)
        done.touch()
        pathlib.Path('build/lib.cut').mkdir()
        sys.exit('nms.cpp:1: fatal error: out of memory')
    print('[1/1] c++ -c second.cpp')
setuptools.setup(name='mmcv', version='2.1.0', packages=[])
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv('MMDET_ASAP_CACHE', str(tmp_path / 'my cache'))


def test_a_failed_build_names_its_cause_and_resumes(capsys, monkeypatch):
    installed = []

    def pip(*arguments):
        if arguments[-1].endswith('.whl'):
            assert mmcv_build.mmcv_is_missing()  # It would be, if pip were cut off here.
            installed.extend(zipfile.ZipFile(arguments[-1]).namelist())

    monkeypatch.setattr(mmcv_build, 'pip', pip)
    folder = mmcv_build._workspace()
    (folder / 'source').mkdir(parents=True)
    (folder / 'source/setup.py').write_text(SETUP)
    (folder / 'torch.h.gch').touch()
    with pytest.raises(BuildError, match='out of memory.*build.log'):
        mmcv_build.build_mmcv()
    mmcv_build.build_mmcv()
    assert 'mmcv-2.1.0.dist-info/METADATA' in installed
    assert '1 of 1 files' in capsys.readouterr().out
    assert not folder.exists() and not mmcv_build.mmcv_is_missing()


def test_mmcv_lite_counts_as_missing(tmp_path, monkeypatch):
    (tmp_path / 'mmcv').mkdir()
    (tmp_path / 'mmcv/__init__.py').touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, 'mmcv', raising=False)
    assert mmcv_build.mmcv_is_missing()


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv('CXX', 'no-such-compiler')
    with pytest.raises(BuildError, match='CXX names no-such-compiler, which was not found'):
        mmcv_build.build_mmcv()


@pytest.mark.parametrize(
    ('gpu', 'nvcc', 'why_no_twin'),
    [
        (True, '12.4', None),
        (True, '11.8', 'no nvcc'),
        (True, None, 'no nvcc'),
        (False, '12.6', 'no GPU'),
    ],
)
def test_cuda_kernels_need_a_gpu_and_torchs_nvcc(tmp_path, monkeypatch, gpu, nvcc, why_no_twin):
    monkeypatch.setattr('torch.utils.cpp_extension.CUDA_HOME', nvcc and str(tmp_path))
    monkeypatch.setattr(torch.version, 'cuda', '12.6')
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: gpu)
    monkeypatch.delenv('FORCE_CUDA', raising=False)
    (tmp_path / 'bin').mkdir()
    (tmp_path / 'bin/nvcc').write_text(f'#!/bin/sh\necho "tools, release {nvcc}, V{nvcc}.0"\n')
    (tmp_path / 'bin/nvcc').chmod(0o755)
    found = mmcv_build.cuda_obstacle()
    assert found.startswith(why_no_twin) if why_no_twin else found is None


def test_onedls_mmengine_gets_onedls_mmcv(tmp_path, monkeypatch):
    (tmp_path / 'onedl_mmengine-1.dist-info').mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert mmcv_build._release()[0] == 'onedl-mmcv'
