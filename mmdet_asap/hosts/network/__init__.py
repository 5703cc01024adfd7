"""Sets a network up for inference: batch norm folded, channels-last, and optionally bf16.

`parts` decides when and in which type a piece of a network runs, and `fusion` runs its layers.
A host names its parts and its blocks. The model's own weights are never changed.
"""

import contextlib
import functools
from pathlib import Path

import torch

from ...errors import InputError
from . import onednn

_BF16_FLAGS = {'avx512_bf16', 'amx_bf16', 'bf16'}  # the last is Arm's


def check_network(value: object) -> None:
    if value not in (None, 'fp32', 'bf16'):
        raise InputError(f"network={value!r} is not a setting: use None, 'fp32' or 'bf16'")


@functools.cache
def has_bf16(device: torch.device | str) -> bool:
    """Whether the device has bf16 instructions. Emulated bf16 is slower than fp32."""
    device = torch.device(device)
    if device.type == 'cuda':
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if onednn.takes(device, torch.bfloat16):
        with contextlib.suppress(FileNotFoundError):
            return not _BF16_FLAGS.isdisjoint(Path('/proc/cpuinfo').read_text().split())
    return False
