"""The hardware and the versions that a result was measured on."""

import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path

import torch

from mmdet_asap import __version__
from mmdet_asap.errors import InputError
from mmdet_asap.ops.runtime import build
from mmdet_asap.stack import packages


def choose_device(name: str | None) -> torch.device:
    """The named device, or else the GPU if there is one."""
    if name is None:
        return torch.device('cuda' if torch.cuda.is_available() else 'cpu')
    if not re.fullmatch(r'cpu|cuda(:(0|[1-9]\d?))?', name):
        raise InputError(f'--device {name} is not supported. Give cpu, cuda or cuda:N.')
    device = torch.device(name)
    if device.type == 'cuda' and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f'--device {name} is not there: torch sees {torch.cuda.device_count()} GPUs. '
            'Give --device cpu.'
        )
    return device


def describe(device: torch.device, libraries: Iterable[str] = packages.STACK) -> dict[str, str]:
    build.load()
    return {
        'device': torch.cuda.get_device_name(device) if device.type == 'cuda' else 'cpu',
        'processor': _processor(),
        'cores': str(os.cpu_count()),
        'threads': str(torch.get_num_threads()),
        'instruction set': build.describe()['instruction set'],
        'Python': platform.python_version(),
        'mmdet_asap': __version__,
        **packages.versions(libraries),
    }


def _processor() -> str:
    info = Path('/proc/cpuinfo')
    found = re.search(r'model name\s*: (.+)', info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()
