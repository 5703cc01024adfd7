"""Builds mmcv with its ops from source, against the installed torch.

The build folder outlives an interruption, so the next run compiles only what is left.
"""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch
from filelock import FileLock

from mmdet_asap.errors import BuildError
from mmdet_asap.files import cache_folder, make_folder, scratch_folder
from mmdet_asap.ops.runtime import toolchain
from mmdet_asap.stack.packages import PIP, SETUPTOOLS, pip

# GCC uses a precompiled header only under the flags that made it. The last two are torch's.
_FLAGS = (
    *('-std=c++17', '-O2', '-g0', '-fPIC', '-fwrapv', '-DNDEBUG', '-w'),
    *('-DTORCH_API_INCLUDE_EXTENSION_H', '-DTORCH_EXTENSION_NAME=_ext'),
)
_MAX_JOBS = 8  # Each compiler can take a gigabyte.


def mmcv_is_missing() -> bool:
    """Whether mmcv is absent, has no ops (mmcv-lite), or was cut off while it was installed."""
    spec = find_spec('mmcv')
    has_ops = bool(spec and spec.origin and any(Path(spec.origin).parent.glob('_ext*')))
    return not has_ops or (_workspace() / 'installing').exists()


def build_mmcv() -> None:
    """Compiles mmcv, and installs it in place of any other."""
    compiler = toolchain.compiler()
    _check_python_headers()
    # In containers and under some launchers, ninja's folder is not on PATH.
    path = os.pathsep.join([sysconfig.get_path('scripts'), os.environ.get('PATH', os.defpath)])
    cores = len(os.sched_getaffinity(0)) if sys.platform == 'linux' else os.cpu_count() or 1
    env = {'MAX_JOBS': str(min(cores, _MAX_JOBS)), **os.environ, 'PATH': path, 'MMCV_WITH_OPS': '1'}
    env['CXX'] = shlex.join(compiler)
    why_no_twin = cuda_obstacle()
    if why_no_twin:
        print(f'mmcv will run on the CPU only: {why_no_twin}.')
        env.update(CUDA_VISIBLE_DEVICES='', FORCE_CUDA='0')

    folder = _workspace()
    make_folder(folder.parent, 'MMDET_ASAP_CACHE')
    with FileLock(f'{folder}.lock'):
        folder.mkdir(exist_ok=True)  # Under the lock: a build that ends removes it.
        pip('install', SETUPTOOLS, 'wheel', 'ninja', 'psutil')
        source = _fetch_source(folder, env)
        flags = [*_FLAGS, *_precompile_torch(folder, compiler, env)]
        # mmcv's build reads CFLAGS for its C++ files, and ignores CXXFLAGS.
        env['CFLAGS'] = f'{shlex.join(flags)} {env.get("CFLAGS", "")}'
        _install(_compile(source, folder, env), folder)
        # Half-removed sources would pass for whole ones in the next build.
        with scratch_folder(folder.parent) as trash:
            folder.rename(trash / folder.name)


def cuda_obstacle() -> str | None:
    """Why CUDA kernels cannot be built for a CUDA torch. None if they can, or torch has no CUDA."""
    if not torch.version.cuda:
        return None
    if not torch.cuda.is_available() and os.environ.get('FORCE_CUDA') != '1':
        return 'no GPU is visible (to build for one anyway, set FORCE_CUDA=1)'
    from torch.utils.cpp_extension import CUDA_HOME  # it builds mmcv, and never uses pip's nvcc

    nvcc = CUDA_HOME and shutil.which(os.path.join(CUDA_HOME, 'bin', 'nvcc'))
    report = subprocess.run([nvcc, '-V'], capture_output=True, text=True).stdout if nvcc else ''
    major = torch.version.cuda.partition('.')[0]
    if f'release {major}.' in report:
        return None
    return (
        f'no nvcc of CUDA {major}, which torch was built with, was found (install that toolkit, '
        'set CUDA_HOME, and run `mmdet-asap setup --rebuild-mmcv`)'
    )


def _release() -> tuple[str, str]:
    """The mmcv that goes with the installed mmengine. mmdet 3.3.0 refuses any after 2.1.0."""
    if any(metadata.distributions(name='onedl-mmengine')):
        return 'onedl-mmcv', '2.3.6'
    return 'mmcv', '2.1.0'


def _workspace() -> Path:
    """Returns the build folder. Each environment and torch has its own, as objects cannot mix."""
    key = hashlib.sha256(f'{sys.prefix} {sys.version} {torch.__version__}'.encode()).hexdigest()
    return cache_folder() / f'{_release()[0]}-{key[:12]}'


def _check_python_headers() -> None:
    if not Path(sysconfig.get_path('include'), 'Python.h').is_file():
        raise BuildError(
            "Python's headers were not found, and mmcv needs them. "
            'Install them (`apt install python3-dev`).'
        )


def _fetch_source(folder: Path, env: dict[str, str]) -> Path:
    source = folder / 'source'
    if not source.is_dir():
        download = folder / 'download'
        shutil.rmtree(download, ignore_errors=True)
        name, version = _release()
        options = ['--no-deps', '--no-build-isolation', f'--no-binary={name}', f'--dest={download}']
        command = [*PIP, 'download', *options, f'{name}=={version}']
        _run(f'Downloading {name} {version}', command, folder, env)
        (archive,) = download.iterdir()
        shutil.unpack_archive(archive, download / 'unpacked')
        (unpacked,) = (download / 'unpacked').iterdir()
        unpacked.rename(source)
    return source


def _precompile_torch(folder: Path, compiler: list[str], env: dict[str, str]) -> list[str]:
    """Parses torch's headers once for all of mmcv's files, and returns the flags that use that."""
    from torch.utils.cpp_extension import include_paths

    if b'clang' in subprocess.run([*compiler, '--version'], capture_output=True).stdout:
        return []  # Where GCC skips a header that does not match, clang stops.
    header, compiled, partial = (folder / f'torch.h{end}' for end in ('', '.gch', '.partial'))
    if not compiled.exists():
        header.write_text('#include <torch/types.h>\n')
        flags = [*_FLAGS, *(f'-I{path}' for path in include_paths())]
        command = [*compiler, *flags, '-x', 'c++-header', str(header), '-o', str(partial)]
        _run("Precompiling torch's headers", command, folder, env)
        partial.rename(compiled)
    return ['-include', str(header)]


def _compile(source: Path, folder: Path, env: dict[str, str]) -> Path:
    # ninja knows which objects are whole, but a half-linked library would pass for a finished one.
    wheels = folder / 'wheels'
    for stale in [*source.glob('build/lib.*'), *source.glob('build/bdist.*'), wheels]:
        shutil.rmtree(stale, ignore_errors=True)
    # pip's cache would hand this wheel to an environment with another torch.
    options = ['-v', '--no-deps', '--no-build-isolation', '--no-cache-dir', f'--wheel-dir={wheels}']
    title = f'Compiling mmcv, {env["MAX_JOBS"]} files at a time (this takes minutes, and resumes)'
    _run(title, [*PIP, 'wheel', *options, str(source)], folder, env)
    (wheel,) = wheels.glob('*.whl')
    return wheel


def _install(wheel: Path, folder: Path) -> None:
    (folder / 'installing').touch()
    # mmcv-lite and forks own the same files under other names.
    others = set(metadata.packages_distributions().get('mmcv', [])) - {_release()[0]}
    if others:
        pip('uninstall', '--yes', *sorted(others))
    pip('install', '--force-reinstall', '--no-deps', str(wheel))


def _run(title: str, command: Sequence[str], folder: Path, env: dict[str, str]) -> None:
    """Runs one step. Its output goes to a log, and ninja's count of files to the screen."""
    print(title, flush=True)
    log = folder / 'build.log'
    faults = []
    with (
        log.open('w', buffering=1, encoding='utf-8') as record,
        subprocess.Popen(
            command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors='replace'
        ) as process,
    ):
        for line in process.stdout or ():
            record.write(line)
            if step := re.match(r'\s*\[(\d+)/(\d+)\]', line):
                _show_progress(int(step[1]), int(step[2]))
            elif re.search(r'error:', line, re.IGNORECASE):
                faults.append(line.strip()[-200:])
    if process.returncode:
        cause = faults[0] if faults else f'exit status {process.returncode}'
        raise BuildError(f'{title}: failed with "{cause}". See {log}, then run set-up again.')


def _show_progress(done: int, total: int) -> None:
    if sys.stdout.isatty():
        print(f'\r  {done} of {total} files', end='\n' if done == total else '', flush=True)
    elif done % 5 == 0 or done == total:
        print(f'  {done} of {total} files', flush=True)
