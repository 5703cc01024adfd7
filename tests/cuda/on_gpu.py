"""Checks and times the CUDA kernels on a machine with a GPU: `python -m tests.cuda.on_gpu`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from mmdet_asap.ops.runtime import cuda, nvcc

ROOT = Path(__file__).parents[2]
SANITIZER_TOOLS = ['memcheck', 'racecheck', 'synccheck']
# The first CUDA call runs every kernel.
SELF_CHECK = (
    'import torch; from mmdet_asap.ops.runtime import cuda, declarations; '
    'exit(not all([cuda.has_kernel(name, torch.device(0)) for name in declarations.cuda_ops()]))'
)


def succeeds(*command, **variables):
    return subprocess.run(command, cwd=ROOT, env={**os.environ, **variables}).returncode == 0


def passes(folder, *arguments):
    # tests/conftest.py is left out, as it hides a GPU that mmcv was not built for.
    return succeeds(sys.executable, '-m', 'pytest', '-q', f'--confcutdir={folder}', *arguments)


def is_clean(tool):
    folders = [str(Path(nvcc.find()).resolve().parent), *os.get_exec_path()]
    sanitizer = shutil.which('compute-sanitizer', path=os.pathsep.join(folders))
    if sanitizer is None:
        print('compute-sanitizer was not found: it comes with the CUDA toolkit.')
        return False
    command = [sanitizer, '--tool', tool, '--error-exitcode', '1', sys.executable, '-c', SELF_CHECK]
    # Each tensor then has an allocation of its own, with bounds that the sanitizer knows.
    return succeeds(*command, PYTORCH_NO_CUDA_MEMORY_CACHING='1')


def steps():
    yield 'op tests', passes('tests/ops', '-p', 'tests.cuda.against_cpu', 'tests/ops')
    yield (
        'kernel tests',
        passes('tests/cuda', 'tests/cuda/test_kernels.py', 'tests/cuda/test_gpu.py'),
    )
    for tool in SANITIZER_TOOLS:
        yield tool, is_clean(tool)
    yield 'benchmark', succeeds(sys.executable, '-m', 'tests.cuda.benchmark')


def main():
    if not (torch.cuda.is_available() and nvcc.find()):
        sys.exit('This needs a GPU that torch sees, and nvcc: see docs/cuda.md.')
    print('CUDA kernels:', cuda.status(), flush=True)
    if not hasattr(torch.ops.mmdet_asap_cuda, 'enable'):  # they did not build
        sys.exit(1)
    results = dict(steps())
    for name, passed in results.items():
        print(f'{name:<14}{"ok" if passed else "FAILED"}')
    sys.exit(not all(results.values()))


if __name__ == '__main__':
    main()
