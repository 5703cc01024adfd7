"""Checks and times the CUDA kernels on a machine with a GPU: `python -m tests.cuda.on_gpu`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from mmdet_asap.errors import BuildError
from mmdet_asap.ops.runtime import cuda, nvcc

ROOT = Path(__file__).parents[2]
OK, FAILED = 'ok', 'FAILED'
SANITIZER_TOOLS = ['memcheck', 'racecheck', 'synccheck']
TORCH_ALONE = 'import torch; torch.ones(1, device=0).item()'
SELF_CHECK = (
    'import torch; from mmdet_asap.ops.runtime import cuda, self_check; '
    'exit(not all([cuda.has_kernel(name, torch.device(0)) for name in self_check.cuda_ops()]))'
)


def outcome(*command, **variables):
    done = subprocess.run(command, cwd=ROOT, env={**os.environ, **variables})
    return FAILED if done.returncode else OK


def pytest(folder, *arguments):
    # tests/conftest.py is left out, as it hides a GPU that mmcv was not built for.
    return outcome(sys.executable, '-m', 'pytest', '-q', f'--confcutdir={folder}', *arguments)


def find_sanitizer():
    folders = [Path(nvcc.find()).resolve().parent, *os.get_exec_path(), f'{nvcc.USUAL_HOME}/bin']
    return shutil.which('compute-sanitizer', path=os.pathsep.join(map(str, folders)))


def sanitized(sanitizer, tool, script):
    # A refused launch is no fault, and any other error of a call raises.
    flags = ['--tool', tool, '--error-exitcode', '1', '--report-api-errors', 'no']
    # Each tensor then has an allocation of its own, with bounds that the sanitizer knows.
    variables = dict(PYTORCH_NO_CUDA_MEMORY_CACHING='1')
    return outcome(sanitizer, *flags, sys.executable, '-c', script, **variables)


def sanitizer_steps():
    sanitizer = find_sanitizer()
    if sanitizer is None:
        yield 'compute-sanitizer', "skipped: it was not found. NVIDIA's full toolkit has it."
    elif sanitized(sanitizer, SANITIZER_TOOLS[0], TORCH_ALONE) == FAILED:
        yield 'compute-sanitizer', 'skipped: it fails here even without our kernels.'
    else:
        yield from ((tool, sanitized(sanitizer, tool, SELF_CHECK)) for tool in SANITIZER_TOOLS)


def steps():
    yield 'op tests', pytest('tests/ops', '-p', 'tests.cuda.against_cpu', 'tests/ops')
    own = 'tests/cuda/test_kernels.py', 'tests/cuda/test_gpu.py'
    yield 'kernel tests', pytest('tests/cuda', *own)
    yield from sanitizer_steps()
    yield 'report', outcome(sys.executable, '-m', 'mmdet_asap', 'kernels')


def main():
    if not (torch.cuda.is_available() and nvcc.find()):
        sys.exit('This needs a GPU that torch sees, and nvcc: see docs/cuda.md.')
    try:
        cuda.load()  # only the steps run kernels, so that a crash ends no more than one
    except BuildError as error:
        sys.exit(str(error))
    results = dict(steps())
    for name, result in results.items():
        print(f'{name:<19}{result}')
    sys.exit(FAILED in results.values())


if __name__ == '__main__':
    main()
