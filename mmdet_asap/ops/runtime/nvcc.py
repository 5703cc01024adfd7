"""Finds nvcc and the architectures to build for, and gives the commands for the CUDA library."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from ...errors import BuildError
from . import toolchain
from .toolchain import SOURCES

# A fused multiply-add would make results differ from the CPU's.
KERNEL_FLAGS = ['-std=c++17', '-O2', '--fmad=false', '-Xcompiler=-fPIC,-fvisibility=hidden']
USUAL_HOME = '/usr/local/cuda'


def find() -> str | None:
    """The path of nvcc. pip's comes before the system's, which may not match torch's CUDA."""
    chosen = os.environ.get('CUDA_HOME') or os.environ.get('CUDA_PATH')
    from_pip = [Path(folder, 'nvidia', f'cu{_major()}').absolute() for folder in sys.path]
    places = [f'{home}/bin/nvcc' for home in [chosen, *from_pip] if home]
    return next(filter(None, map(shutil.which, [*places, 'nvcc', f'{USUAL_HOME}/bin/nvcc'])), None)


def version() -> str:
    nvcc = find()
    text = (
        subprocess.run([nvcc, '--version'], capture_output=True, text=True).stdout if nvcc else ''
    )
    found = re.search(r'\bV(\d[\d.]*)', text)
    return found[1] if found else 'none'


def _major() -> int:
    return int((torch.version.cuda or '0').partition('.')[0])


def architectures() -> list[str]:
    """nvcc's codes for the numbers in TORCH_CUDA_ARCH_LIST, or else for the visible cards."""
    listed = re.findall(r'(\d+)\.(\d)[af]?(\+PTX)?', os.environ.get('TORCH_CUDA_ARCH_LIST', ''))
    cards = listed or [
        (*torch.cuda.get_device_capability(i), '') for i in range(torch.cuda.device_count())
    ]
    # 6.0 is the first that can synchronise a grid, and CUDA 13 compiles for nothing below 7.5.
    oldest = 75 if _major() >= 13 else 60
    codes = {
        f'{kind}_{major}{minor}'
        for major, minor, ptx in cards
        for kind in (['sm', 'compute'] if ptx else ['sm'])
        if int(f'{major}{minor}') >= oldest
    }
    if not codes:
        raise BuildError(
            f'No GPU of compute capability {oldest / 10} or later is '
            f'{"listed" if listed else "visible"}: to build for one, set TORCH_CUDA_ARCH_LIST '
            '(such as "8.6 9.0").'
        )
    return sorted(codes)


def command() -> list[str]:
    nvcc = find()
    if nvcc is None:
        hint = (
            f"run `pip install 'cuda-toolkit[nvcc,nvvm,crt,cccl]=={torch.version.cuda}.*'`"
            if _major() >= 13  # pip's earlier toolkits have no nvcc
            else f'install the CUDA {torch.version.cuda} toolkit and set CUDA_HOME to it'
        )
        raise BuildError(f'nvcc was not found: {hint}, then run `mmdet-asap setup`.')
    host = toolchain.compiler()
    # nvcc takes one word, so it cannot follow a CXX such as "ccache g++".
    chosen = ['-ccbin', host[0]] if os.environ.get('CXX') and len(host) == 1 else []
    return [nvcc, *chosen]


def targets(codes: Sequence[str]) -> list[str]:
    return [f'-gencode=arch=compute_{code.partition("_")[2]},code={code}' for code in codes]


def compile_kernel(source: Path, codes: Sequence[str]) -> list[str]:
    return [*command(), *KERNEL_FLAGS, *targets(codes), f'-I{SOURCES}', '-c', str(source)]


def compile_binding() -> list[str]:
    """The command for the binding. nvcc passes it to g++, with the toolkit's headers."""
    standard, *others = toolchain.binding_flags()
    flags = [standard, f'-Xcompiler={",".join(others)}', *toolchain.binding_sources('cuda')]
    return [*command(), *flags]


def recipe(codes: Sequence[str]) -> toolchain.Recipe:
    kernels = [compile_kernel(source, codes) for source in sorted(SOURCES.glob('cuda/*.cu'))]
    # CUDA's runtime is linked in and hidden: the library then loads where no toolkit is.
    link = [*command(), '-shared', '--cudart=static', '-Xlinker=--exclude-libs,ALL']
    # nvcc looks in lib64, which pip's toolkit calls lib.
    libraries = Path(link[0]).resolve().parent.parent / 'lib'
    if (libraries / 'libcudart_static.a').exists():
        link.append(f'-L{libraries}')
    return toolchain.Recipe(
        'the CUDA kernels',
        [compile_binding(), *kernels],
        [*link, *targets(codes)],
        [*toolchain.torch_libraries(), '-lc10_cuda'],
        f'set CUDA_HOME to a CUDA {torch.version.cuda} toolkit and CXX to a g++ that it supports',
    )
