"""Compiles the CPU and CUDA libraries against the installed torch, into a cache, and loads them."""

import contextlib
import functools
import hashlib
import logging
import os
import platform
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ...errors import BuildError, InputError
from ...files import cache_folder, replacing, scratch_folder
from . import nvcc, toolchain
from .toolchain import SOURCES, Recipe

# Each op's fake kernel, which gives its results' shapes. `dispatch.declare` adds them.
FAKES: dict[str, Callable[..., Any]] = {}

_CHECKSUM_BYTES = hashlib.sha256().digest_size

_log = logging.getLogger(__name__)
_lock = threading.Lock()
_loaded: Path | None = None


def library_path() -> Path:
    """Where the CPU library for these sources, this torch and this instruction set is cached."""
    digest = _digest('cpu', toolchain.kernel_flags())
    return cache_folder() / f'ops-{toolchain.instruction_set()}-{digest}.so'


def cuda_library_path(codes: Sequence[str]) -> Path:
    """A cached CUDA library that has these architectures, or else where to cache one."""
    prefix = f'cuda-{_digest("cuda", nvcc.KERNEL_FLAGS)}'
    with contextlib.suppress(OSError):
        for library in sorted(cache_folder().glob(f'{prefix}-*.so')):
            if set(codes) <= set(library.stem.split('-')):
                return library
    return cache_folder() / f'{"-".join([prefix, *codes])}.so'


def load() -> Path:
    """Makes `torch.ops.mmdet_asap` available, compiling it first if it is not cached."""
    global _loaded
    with _lock:
        if _loaded is None:
            library = library_path()
            open_library(library, toolchain.recipe)
            if hasattr(torch.library, 'register_fake'):  # from torch 2.4
                for name in FAKES:
                    fake = functools.partial(_call_fake, name)
                    torch.library.register_fake(f'mmdet_asap::{name}', fake)
            _loaded = library
    return _loaded


def argument_names(name: str) -> tuple[str, ...]:
    """An op's arguments, in the order of its schema."""
    load()
    schema = getattr(torch.ops.mmdet_asap, name).default._schema
    return tuple(argument.name for argument in schema.arguments)


def _call_fake(name: str, *values: Any) -> Any:
    # torch leaves out the last arguments where they have their defaults.
    return FAKES[name](**dict(zip(argument_names(name), values, strict=False)))


def describe() -> dict[str, str]:
    """What `mmdet-asap setup` reports about the ops."""
    return {
        'compiler': toolchain.compiler_version(),
        'instruction set': toolchain.instruction_set(),
        'library': str(library_path()),
    }


def open_library(library: Path, recipe: Callable[[], Recipe]) -> None:
    """Loads a library. It asks for the recipe, which needs a compiler, only if it must build.

    Processes that start together each build their own copy. A lock would save that work, but could
    outlive a killed build.
    """
    if _is_whole(library):
        return _open(library)
    steps = recipe()
    _log.warning('mmdet_asap: compiling %s, once (up to a minute).', steps.subject)
    try:
        with scratch_folder(tempfile.gettempdir()) as folder:
            built = compile_library(folder, steps)
            _open(library if _store(built, library, steps.subject) else built)
    except OSError as error:
        raise BuildError(
            f'Cannot compile {steps.subject} in a temporary folder ({error.strerror}): set TMPDIR '
            'to a writable folder with free space.'
        ) from error


def compile_library(folder: Path, recipe: Recipe) -> Path:
    def run(command: Sequence[str], output: Path) -> None:
        toolchain.run(command, output, recipe)

    objects = [folder / f'{number}.o' for number in range(len(recipe.compiles))]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        list(pool.map(run, recipe.compiles, objects))
    run([*recipe.link, *map(str, objects), *recipe.libraries], folder / 'ops.so')
    return folder / 'ops.so'


def _store(built: Path, library: Path, subject: str) -> bool:
    """Caches a library with its checksum after it, where the loader does not look."""
    if _is_whole(library):  # on NFS, replacing it would break the hosts that have it open
        return True
    content = built.read_bytes()
    try:
        with replacing(library) as scratch:
            scratch.write_bytes(content + hashlib.sha256(content).digest())
    except InputError as error:
        _log.warning(
            'mmdet_asap: Cannot write to %s (%s), so each run compiles %s again: set '
            'MMDET_ASAP_CACHE to a writable folder with free space.',
            library.parent,
            getattr(error.__cause__, 'strerror', error),
            subject,
        )
        return False
    return True


def _is_whole(library: Path) -> bool:
    """Whether a cached library is intact. Loading a truncated one would kill the process."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def _open(library: Path) -> None:
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        raise BuildError(
            f'The compiled ops do not load ({error.__cause__ or error}): delete {library} or set '
            'MMDET_ASAP_CACHE to another folder, then run `mmdet-asap setup`.'
        ) from error


def _digest(device: str, kernel_flags: Sequence[str]) -> str:
    """A hash of all that a library depends on, except the compiler, which loading does not need."""
    digest = hashlib.sha256()
    patterns = 'core/*', f'{device}/*', 'binding/*.h', f'binding/{device}.cpp'
    sources = [path for pattern in patterns for path in sorted(SOURCES.glob(pattern))]
    for path in (*sources, *toolchain.op_bindings(device)):
        if path.suffix in ('.h', '.cpp', '.cuh', '.cu'):
            digest.update(path.relative_to(SOURCES).as_posix().encode() + path.read_bytes())
    target = (
        torch.__version__,
        torch.version.git_version,
        torch.version.cuda,
        sys.platform,
        platform.machine(),
        platform.libc_ver(),
        kernel_flags,
        toolchain.binding_flags(),
    )
    digest.update(repr(target).encode())
    return digest.hexdigest()[:16]
