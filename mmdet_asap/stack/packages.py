"""Checks the installed packages, and adds the small ones that MMDetection leaves out."""

import ctypes.util
import importlib
import shlex
import subprocess
import sys
from collections.abc import Iterable
from importlib import metadata
from importlib.util import find_spec

from mmdet_asap.errors import BuildError

PIP = (sys.executable, '-m', 'pip', '--disable-pip-version-check')
# Later releases have no pkg_resources, which mmcv's build and mmengine's `mmdet::` configs import.
SETUPTOOLS = 'setuptools<82'
_FRAMEWORKS = {'torch': 'torch==2.13.0', 'mmengine': 'mmengine', 'mmdet': 'mmdet==3.3.0'}
STACK = ('torch', 'mmengine', 'mmcv', 'mmcv.ops', 'mmdet')


def pip(*arguments: str) -> None:
    """Runs pip in this environment, and says so."""
    command = shlex.join(['pip', *arguments])
    print(command, flush=True)
    if subprocess.run([*PIP, '--quiet', *arguments]).returncode:
        raise BuildError(f'`{command}` failed. Mend what it printed above, and run set-up again.')
    importlib.invalidate_caches()


def require_frameworks(names: Iterable[str] = tuple(_FRAMEWORKS)) -> None:
    """Names those that are missing. They are large, and a user may want another build or fork."""
    missing = [name for name in names if not find_spec(name)]
    if missing:
        alone = ' For the ops alone, run `mmdet-asap setup --ops-only`.'
        raise BuildError(
            f'Not installed: {", ".join(missing)}. Run '
            f'`pip install {" ".join(_FRAMEWORKS[name] for name in missing)}`, then '
            '`mmdet-asap setup`.' + ('' if 'torch' in missing else alone)
        )


def require_stack() -> None:
    """Stops a command that needs MMDetection, and names the part that is missing or broken."""
    require_frameworks()
    versions()


def ensure_opencv() -> None:
    """Installs the headless OpenCV where the one with windows lacks its system libraries."""
    # A failed import of cv2 cannot be tried again in one process.
    probe = subprocess.run([sys.executable, '-c', 'import cv2'], capture_output=True, text=True)
    if not probe.returncode:
        return
    cause = (probe.stderr.strip().splitlines() or ['it crashed'])[-1]
    if find_spec('cv2') and all(map(ctypes.util.find_library, ('GL', 'gthread-2.0'))):
        raise BuildError(f'OpenCV does not import ({cause}). Install opencv-python-headless again.')
    print(f'OpenCV does not import ({cause}), so its headless build takes its place.')
    try:
        release = f'=={metadata.version("opencv-python")}'
    except metadata.PackageNotFoundError:
        release = ''
    # opencv-python stays on pip's list, or the next `pip install` would bring it back.
    pip('install', '--force-reinstall', '--no-deps', f'opencv-python-headless{release}')


def ensure_config_lookup() -> None:
    """Makes `mmdet::` configs resolve. Forks of mmengine do that without pkg_resources."""
    from mmengine.utils import get_installed_path

    try:
        get_installed_path('mmdet')
    except ModuleNotFoundError as error:
        if error.name != 'pkg_resources':
            raise
        pip('install', SETUPTOOLS)


def versions(names: Iterable[str] = STACK) -> dict[str, str]:
    """Imports the stack, as a run would, and returns its versions."""
    found = {}
    for name in names:
        try:
            module = importlib.import_module(name)
        except (ImportError, AssertionError, OSError) as error:  # mmdet asserts mmcv's version.
            hint = (
                'Build mmcv for this torch with `mmdet-asap setup --rebuild-mmcv`'
                if name.startswith('mmcv') or isinstance(error, AssertionError)
                else 'Run `mmdet-asap setup`, or install it again'
            )
            raise BuildError(f'{name} does not import ({error}). {hint}.') from error
        if '.' not in name:
            found[name] = str(module.__version__)
    return found


def mmcv_fault(device: str) -> str | None:
    """Why mmcv's kernels cannot run on `device`, and what to do; None if they can."""
    import torch
    from mmcv.ops import nms

    try:
        nms(torch.ones(1, 4, device=device), torch.ones(1, device=device), 0.5)
    except RuntimeError as error:
        hint = (
            'Rebuild it with nvcc on PATH (`mmdet-asap setup --rebuild-mmcv`), '
            "or run on the CPU with CUDA_VISIBLE_DEVICES=''"
            if device == 'cuda'
            else 'Install an mmcv that was built for it'
        )
        return f'mmcv has no kernels for {device} ({str(error).splitlines()[0]}). {hint}.'
    return None
