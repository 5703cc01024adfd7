"""Gives the compiler commands for the CPU library, and runs such commands.

torch's own builder is not used: it needs ninja on the PATH, and gives every file the same flags.
"""

import errno
import importlib.util
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ...errors import BuildError

SOURCES = Path(__file__).parents[1] / 'csrc'
_BUILD_BYTES = 64 << 20  # more than the temporary files of a build take
_COMMON = ['-fPIC', '-fvisibility=hidden', '-DNDEBUG']
_AVX2 = ['-mavx2', '-mbmi', '-mbmi2', '-mfma']
INSTRUCTION_SETS = {
    'portable': [],
    'avx2': _AVX2,
    'avx512': [*_AVX2, '-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl'],
}


class Recipe(NamedTuple):
    """How to build one library. The commands lack their outputs, and `link` its inputs."""

    subject: str
    compiles: list[list[str]]
    link: list[str]
    libraries: list[str]
    hint: str


def instruction_set() -> str:
    """The set that torch uses, which ATEN_CPU_CAPABILITY can lower."""
    name = torch.backends.cpu.get_cpu_capability().lower()
    return name if name in INSTRUCTION_SETS else 'portable'


def kernel_flags(instructions: str | None = None) -> list[str]:
    # The compiler's own fused multiply-adds would make results depend on the instruction set.
    arithmetic = ['-ffp-contract=off', '-fno-trapping-math', '-fno-math-errno']
    vectors = INSTRUCTION_SETS[instructions or instruction_set()]
    return ['-std=c++17', '-O3', *_COMMON, *arithmetic, *vectors]


def binding_flags() -> list[str]:
    standard = 'c++20' if torch.__version__ >= '2.13' else 'c++17'
    abi = int(torch.compiled_with_cxx11_abi())
    registry = ['-DASAP_WITH_MMCV'] if mmcv_headers() else []
    return [f'-std={standard}', '-O1', *_COMMON, f'-D_GLIBCXX_USE_CXX11_ABI={abi}', *registry]


def compiler() -> list[str]:
    chosen = os.environ.get('CXX')
    for command in [shlex.split(chosen)] if chosen else [['c++'], ['g++'], ['clang++']]:
        if command and shutil.which(command[0]):
            return command
    cause = f'CXX names {chosen}, which was not found' if chosen else 'No C++ compiler was found'
    raise BuildError(f'{cause}: install g++ or clang++ (`apt install g++`), or set CXX to one.')


def compiler_version() -> str:
    try:
        command = [*compiler(), '--version']
    except BuildError:
        return 'none'
    return subprocess.run(command, capture_output=True, text=True).stdout.partition('\n')[0]


def mmcv_headers() -> Path | None:
    """The folder of mmcv's C++ headers, if any. It does not import mmcv, which may lack ops."""
    spec = importlib.util.find_spec('mmcv')
    for package in (spec and spec.submodule_search_locations) or ():
        headers = Path(package, 'ops', 'csrc', 'common')
        if (headers / 'pytorch_device_registry.hpp').exists():
            return headers
    return None


def op_bindings(device: str) -> list[Path]:
    """The files that each bind an op of the 'cpu' or the 'cuda' library."""
    folders = ['any_device', 'cpu_only'] if device == 'cpu' else ['any_device']
    return [path for name in folders for path in sorted(SOURCES.glob(f'binding/{name}/*.h'))]


def binding_sources(device: str) -> list[str]:
    """The arguments that compile a library's binding, with all its ops, as one file."""
    from torch.utils.cpp_extension import include_paths  # slow to import

    headers = filter(None, [mmcv_headers(), *include_paths()])
    return [
        f'-DASAP_{device.upper()}_LIBRARY',
        f'-I{SOURCES}',
        *(word for path in headers for word in ('-isystem', str(path))),
        *(word for path in op_bindings(device) for word in ('-include', str(path))),
        '-c',
        str(SOURCES / f'binding/{device}.cpp'),
    ]


def torch_libraries() -> list[str]:
    from torch.utils.cpp_extension import library_paths

    return [*(f'-L{path}' for path in library_paths()), '-lc10', '-ltorch_cpu']


def compile_kernel(source: Path) -> list[str]:
    return [*compiler(), *kernel_flags(), f'-I{SOURCES}', '-c', str(source)]


def recipe() -> Recipe:
    binding = [*binding_flags(), *binding_sources('cpu')]
    return Recipe(
        'the ops',
        [[*compiler(), *binding], *map(compile_kernel, sorted(SOURCES.glob('cpu/*.cpp')))],
        [*compiler(), '-shared'],
        torch_libraries(),
        'set CXX to a newer g++ or clang++',
    )


def run(command: Sequence[str], output: Path, recipe: Recipe) -> None:
    """Runs a compiler. A failure is one line; all that it printed goes to a log."""
    command = [*command, '-o', str(output)]
    try:
        done = subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors='replace',
        )
    except OSError as error:
        raise BuildError(f'{command[0]} does not run ({error.strerror}): {recipe.hint}.') from error
    if done.returncode == 0:
        return
    if shutil.disk_usage(output.parent).free < _BUILD_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    handle, log = tempfile.mkstemp(prefix='mmdet_asap-', suffix='.log')
    with open(handle, 'w', encoding='utf-8') as file:
        file.write(f'{shlex.join(command)}\n{done.stdout}')
    raise BuildError(
        f'{command[0]} could not compile {recipe.subject}: see {log}, or {recipe.hint}.'
    )
