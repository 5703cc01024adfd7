"""What `on_gpu` makes of its steps. A shell script stands for compute-sanitizer."""

import pytest
import torch

from tests.cuda import on_gpu

FAULTY = 'case "$*" in *racecheck*has_kernel*) exit 1;; esac'


@pytest.mark.parametrize(
    ('sanitizer', 'line', 'fails'),
    [
        (None, 'compute-sanitizer skipped: it was not found', False),
        ('exit 1', 'compute-sanitizer skipped: it fails here even without our kernels', False),
        ('exit 0', 'memcheck ok racecheck ok synccheck ok', False),
        (FAULTY, 'memcheck ok racecheck FAILED synccheck ok', True),
    ],
)
def test_only_a_sanitizers_finding_fails(monkeypatch, tmp_path, capsys, sanitizer, line, fails):
    if sanitizer:
        (tmp_path / 'compute-sanitizer').write_text(f'#!/bin/sh\n{sanitizer}\n')
        (tmp_path / 'compute-sanitizer').chmod(0o755)
    monkeypatch.setenv('PATH', '')
    monkeypatch.setattr(on_gpu.nvcc, 'USUAL_HOME', tmp_path)
    monkeypatch.setattr(on_gpu.nvcc, 'find', lambda: tmp_path / 'nvcc')
    monkeypatch.setattr(on_gpu.cuda, 'load', lambda: None)
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: True)
    monkeypatch.setattr('sys.executable', '/bin/true')
    with pytest.raises(SystemExit) as ended:
        on_gpu.main()
    assert line in ' '.join(capsys.readouterr().out.split()) and ended.value.code == fails
