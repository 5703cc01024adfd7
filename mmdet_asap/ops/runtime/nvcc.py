"""Finds nvcc and the architectures to build for, and gives the commands for the CUDA library."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from ...errors import BuildError
from . import toolchain
from .toolchain import SOURCES

# A fused multiply-add would make results differ from the CPU's.
KERNEL_FLAGS = ['-std=c++17', '-O2', '--fmad=false', '-Xcompiler=-fPIC,-fvisibility=hidden']
_OLDEST = 60  # the first that can synchronise a grid
_USUAL_HOME = '/usr/local/cuda'


def find() -> str | None:
    home = os.environ.get('CUDA_HOME') or os.environ.get('CUDA_PATH')
    places = [f'{home}/bin/nvcc'] if home else []
    return next(filter(None, map(shutil.which, [*places, 'nvcc', f'{_USUAL_HOME}/bin/nvcc'])), None)


def architectures() -> list[str]:
    """nvcc's codes for the numbers in TORCH_CUDA_ARCH_LIST, or else for the visible cards."""
    listed = re.findall(r'(\d+)\.(\d)[af]?(\+PTX)?', os.environ.get('TORCH_CUDA_ARCH_LIST', ''))
    cards = listed or [
        (*torch.cuda.get_device_capability(i), '') for i in range(torch.cuda.device_count())
    ]
    codes = {
        f'{kind}_{major}{minor}'
        for major, minor, ptx in cards
        for kind in (['sm', 'compute'] if ptx else ['sm'])
        if int(f'{major}{minor}') >= _OLDEST
    }
    if not codes:
        raise BuildError(
            'No GPU of compute capability 6.0 or later is visible: to build for one, set '
            'TORCH_CUDA_ARCH_LIST (such as "8.6 9.0").'
        )
    return sorted(codes)


def command() -> list[str]:
    nvcc = find()
    if nvcc is None:
        raise BuildError(
            f'nvcc was not found: install the CUDA {torch.version.cuda} toolkit, set CUDA_HOME to '
            'it, and run `mmdet-asap setup`.'
        )
    host = toolchain.compiler()
    # nvcc takes one word, so it cannot follow a CXX such as "ccache g++".
    chosen = ['-ccbin', host[0]] if os.environ.get('CXX') and len(host) == 1 else []
    return [nvcc, *chosen]


def targets(codes: Sequence[str]) -> list[str]:
    return [f'-gencode=arch=compute_{code.partition("_")[2]},code={code}' for code in codes]


def compile_kernel(source: Path, codes: Sequence[str]) -> list[str]:
    return [*command(), *KERNEL_FLAGS, *targets(codes), f'-I{SOURCES}', '-c', str(source)]


def compile_binding() -> list[str]:
    """nvcc hands it to the host's compiler, with the toolkit's headers."""
    standard, *others = toolchain.binding_flags()
    flags = [standard, f'-Xcompiler={",".join(others)}', *toolchain.binding_sources('cuda')]
    return [*command(), *flags]


def recipe(codes: Sequence[str]) -> toolchain.Recipe:
    kernels = [compile_kernel(source, codes) for source in sorted(SOURCES.glob('cuda/*.cu'))]
    # CUDA's runtime is linked in and hidden: the library then loads where no toolkit is.
    link = [*command(), '-shared', '--cudart=static', '-Xlinker=--exclude-libs,ALL']
    return toolchain.Recipe(
        'the CUDA kernels',
        [compile_binding(), *kernels],
        [*link, *targets(codes)],
        [*toolchain.torch_libraries(), '-lc10_cuda'],
        f'set CUDA_HOME to a CUDA {torch.version.cuda} toolkit and CXX to a g++ that it supports',
    )
