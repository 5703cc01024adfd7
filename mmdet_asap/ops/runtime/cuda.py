"""Decides, once a process, whether CUDA tensors get the CUDA kernels or go through the CPU."""

import os
import threading
import warnings
from pathlib import Path

import torch

from ...errors import BuildError, InputError
from . import build, nvcc, self_check

_lock = threading.Lock()
_library: Path | None = None
_decided = False
_obstacle: str | None = None


def has_kernels(device: torch.device) -> bool:
    """The first call builds and checks them, and warns if they cannot be used."""
    global _decided, _obstacle
    with _lock:
        if torch.cuda.is_current_stream_capturing() and (_obstacle or not _decided):
            raise InputError(
                f'A CUDA graph cannot capture the CPU op. {_obstacle}'
                if _obstacle
                else "A process's first CUDA op checks the kernels, which a CUDA graph cannot "
                'capture: call the op once before the capture.'
            )
        if not _decided:
            _obstacle = _enable(device)
            _decided = True
            if _obstacle and not _switched_off():
                message = f'mmdet_asap: CUDA tensors go through the CPU op. {_obstacle}'
                warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _obstacle is None


def status() -> str:
    """Builds the kernels, checks them if there is a GPU, and says how that went."""
    if not torch.cuda.is_available():
        try:
            return f'built, but not checked, as no GPU is visible ({_load()})'
        except BuildError as error:
            return f'none. {error}'
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')
        checked = has_kernels(torch.device('cuda', torch.cuda.current_device()))
    return f'checked on {torch.cuda.get_device_name()}' if checked else f'none. {_obstacle}'


def _switched_off() -> bool:
    return os.environ.get('MMDET_ASAP_CUDA') == '0'


def _load() -> Path:
    global _library
    if torch.version.cuda is None:
        raise BuildError('This torch was not built for CUDA.')
    if _switched_off():
        raise BuildError('MMDET_ASAP_CUDA is 0: unset it to use the CUDA kernels.')
    if _library is None:
        codes = nvcc.architectures()
        path = build.cuda_library_path(codes)
        build.open_library(path, lambda: nvcc.recipe(codes))
        _library = path
    return _library


def _enable(device: torch.device) -> str | None:
    """Puts the kernels behind the ops, or says what is in the way."""
    build.load()
    try:
        library = _load()
    except BuildError as error:
        return str(error)
    try:
        wrong = self_check.first_mismatch(device)
    except torch.cuda.OutOfMemoryError:  # says nothing about the kernels
        raise
    except RuntimeError as error:
        return (
            f'The CUDA kernels do not run ({str(error).splitlines()[0]}): delete {library}, and '
            f'run `mmdet-asap setup` with the CUDA {torch.version.cuda} toolkit and with this '
            'card in TORCH_CUDA_ARCH_LIST.'
        )
    if wrong:
        return f'The CUDA kernel of {wrong} disagrees with the CPU op: please report this.'
    torch.ops.mmdet_asap_cuda.enable()
    return None
