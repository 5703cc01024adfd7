"""The CUDA library, built to run on the CPU under the address sanitizer.

`mmdet_asap_cuda::*` then takes CPU tensors. The sanitizer must be the first library of its
process, so the tests that use it run in a pytest of their own, which test_emulation.py starts.
"""

import ctypes
import functools
import os
import subprocess
from pathlib import Path

import torch

from mmdet_asap.ops.runtime import build, toolchain
from mmdet_asap.ops.runtime.toolchain import SOURCES

HERE = Path(__file__).parent
LIBRARY = os.environ.get('EMULATED_CUDA_LIBRARY')  # set in that pytest
SANITIZER_OFF = [
    'detect_leaks',  # Python has its own
    'detect_stack_use_after_return',  # knows nothing of coroutines
    'malloc_context_size',  # slow
    'quarantine_size_mb',  # slow, and no memory is freed while a kernel runs
]


def recipe():
    compiler = ['g++', f'-I{HERE}', f'-I{SOURCES}', '-c']
    kernel = [*compiler, *toolchain.kernel_flags(), '-O2', '-fno-strict-aliasing']
    checks = ['-g1', '-fsanitize=address,shift', '-fno-sanitize-recover=all']
    binding = [
        *compiler,
        *toolchain.binding_flags(),
        *('-O0', '-Wall', '-Werror'),
        '-include',
        str(HERE / 'cpu_as_cuda.h'),
    ]
    return toolchain.Recipe(
        'the emulated kernels',
        [
            [*binding, *toolchain.binding_sources('cuda')],
            [*kernel, '-fcf-protection=none', str(HERE / 'scheduler.cpp')],  # it switches stacks
            *([*kernel, *checks, '-xc++', str(path)] for path in SOURCES.glob('cuda/*.cu')),
        ],
        ['g++', '-shared', *checks],
        toolchain.torch_libraries(),
        'install g++ and libasan',
    )


def environment(library):
    # The sanitizer looks for libstdc++ as it starts, and Python does not link it.
    commands = (['g++', f'-print-file-name={name}'] for name in ('libasan.so', 'libstdc++.so'))
    return {
        **os.environ,
        'EMULATED_CUDA_LIBRARY': str(library),
        'CUDA_VISIBLE_DEVICES': '',
        'LD_PRELOAD': ' '.join(subprocess.check_output(c, text=True).strip() for c in commands),
        'ASAN_OPTIONS': ':'.join(f'{option}=0' for option in SANITIZER_OFF),
        'OMP_NUM_THREADS': '1',  # some tests fork
    }


@functools.cache
def load():
    build.load()
    torch.ops.load_library(LIBRARY)
    return ctypes.CDLL(LIBRARY)


def configure(seed, multiprocessors, removed_barrier=''):
    load().configure_emulation(seed, multiprocessors, removed_barrier.encode())


def stops(place=''):
    return load().emulated_stops(place.encode())


def variable(name):
    return ctypes.c_int64.in_dll(load(), f'emulated_{name}')


def usage():
    """Launches and bytes of scratch memory so far."""
    return [variable(name).value for name in ('launches', 'scratch_bytes')]
