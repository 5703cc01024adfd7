import sys

import pytest
import torch

from mmdet_asap.cli.main import main
from mmdet_asap.ops.runtime import build
from tests.runs import refusal


def test_a_whole_stack_is_reported_and_left_alone(capsys, monkeypatch):
    monkeypatch.setattr('mmdet_asap.stack.packages.pip', None)
    monkeypatch.setattr('mmdet_asap.stack.mmcv_build.build_mmcv', None)
    main(['setup'])
    report = capsys.readouterr().out
    for fact in (
        torch.__version__,
        'mmcv',
        'compiler',
        'instruction set',
        'CUDA kernels',
        *build.describe().values(),
    ):
        assert fact in report


def test_a_missing_framework_is_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, 'mmdet', None)
    line = refusal(capsys, 'setup')
    assert '`pip install mmdet==3.3.0`' in line and '`mmdet-asap setup --ops-only`' in line
    main(['setup', '--ops-only'])
    assert str(build.library_path()) in capsys.readouterr().out


def test_an_interrupted_build_says_that_it_resumes(capsys, monkeypatch):
    def build_mmcv():
        raise KeyboardInterrupt

    monkeypatch.setattr('mmdet_asap.stack.mmcv_build.build_mmcv', build_mmcv)
    with pytest.raises(SystemExit, match='130'):
        main(['setup', '--rebuild-mmcv'])
    assert 'it resumes' in capsys.readouterr().err
