"""Runs the op tests, and the kernels' own, on the CUDA sources compiled for the CPU."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mmdet_asap.ops.runtime import build
from tests.cuda import emulation


@pytest.mark.skipif(not shutil.which('g++'), reason='the emulation needs g++')
def test_the_emulated_kernels_pass(tmp_path):
    build.load()
    library = build.compile_library(tmp_path, emulation.recipe())
    tests = ['tests/ops', 'tests/cuda/test_kernels.py', 'tests/cuda/emulation/checks.py']
    # With only Python's output captured, a sanitizer's report is not lost with the process.
    flags = ['-q', '--capture=sys', '-p', 'no:cacheprovider', '-p', 'tests.cuda.against_cpu']
    done = subprocess.run(
        [sys.executable, '-m', 'pytest', *flags, *tests],
        cwd=Path(__file__).parents[2],
        env=emulation.environment(library),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[:6000]
    assert int(re.search(r'(\d+) passed', done.stdout)[1]) > 300
