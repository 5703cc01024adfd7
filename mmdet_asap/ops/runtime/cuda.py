"""Decides, once for each op and process, whether CUDA tensors get its CUDA kernel."""

import os
import threading
import warnings
from pathlib import Path

import torch

from ...errors import BuildError, InputError
from . import build, nvcc, self_check

_lock = threading.RLock()
_library: Path | BuildError | None = None
_obstacles: dict[str, str | None] = {}  # of the ops that are decided
_warned: set[str | None] = set()


def has_kernel(name: str, device: torch.device) -> bool:
    """Whether the op has a usable kernel. The first call builds and checks it, or warns."""
    if name in _obstacles and not _obstacles[name]:
        return True
    if torch.cuda.is_current_stream_capturing():
        raise InputError(
            f'A CUDA graph cannot capture {name} without its kernel. {_obstacles[name]}'
            if name in _obstacles
            else f'The first CUDA call of {name} checks its kernel, which a CUDA graph cannot '
            'capture: call the op once before the capture.'
        )
    with _lock:
        cause = why_no_twin(name, device)
        is_news = cause not in _warned
        _warned.add(cause)
    if cause and is_news and not _switched_off():
        message = f'mmdet_asap: CUDA tensors take a slower path. {cause}'
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return not cause


def why_no_twin(name: str, device: torch.device) -> str | None:
    """Why the op's kernel is not used. None if it has passed its check, and is now in use."""
    with _lock:
        if name not in _obstacles:
            _obstacles[name] = _enable(name, device)
    return _obstacles[name]


def status() -> str:
    """Builds the kernels, checks them if there is a GPU, and says how that went."""
    try:
        library = load()
    except BuildError as error:
        return f'none. {error}'
    if not torch.cuda.is_available():
        return f'built, but not checked, as no GPU is visible ({library})'
    device, names = torch.device('cuda', torch.cuda.current_device()), self_check.cuda_ops()
    failed = {name: cause for name in names if (cause := why_no_twin(name, device))}
    checked = f'checked on {torch.cuda.get_device_name()}'
    if not failed:
        return checked
    outcome = 'none' if len(failed) == len(names) else f'{checked}, but for {", ".join(failed)}'
    return f'{outcome}. {next(iter(failed.values()))}'


def load() -> Path:
    """Makes `torch.ops.mmdet_asap_cuda` available, unchecked. A failed build is not tried again."""
    global _library
    if torch.version.cuda is None:
        raise BuildError('This torch was not built for CUDA.')
    if _switched_off():
        raise BuildError('MMDET_ASAP_CUDA is 0: unset it to use the CUDA kernels.')
    with _lock:
        if _library is None:
            try:
                codes = nvcc.architectures()
                path = build.cuda_library_path(codes)
                build.open_library(path, lambda: nvcc.recipe(codes))
                _library = path
            except BuildError as error:
                _library = error
    if isinstance(_library, BuildError):
        raise _library
    return _library


def _switched_off() -> bool:
    return os.environ.get('MMDET_ASAP_CUDA') == '0'


def _enable(name: str, device: torch.device) -> str | None:
    """Checks the kernel and registers it for CUDA tensors, or returns why it cannot be used."""
    build.load()
    try:
        library = load()
    except BuildError as error:
        return str(error)
    try:
        agrees = self_check.agrees(name, device)
    except torch.cuda.OutOfMemoryError:  # says nothing about the kernel
        raise
    except RuntimeError as error:
        cause = ' '.join(str(error).split())
        hint = (
            f'delete {library}, and run `mmdet-asap setup` with the CUDA {torch.version.cuda} '
            'toolkit and with this card in TORCH_CUDA_ARCH_LIST'
        )
        return f'The CUDA kernel of {name} does not run ({cause}): {hint}.'
    if not agrees:
        return f'The CUDA kernel of {name} disagrees with the CPU op: please report this.'
    torch.ops.mmdet_asap_cuda.enable(name)
    return None
