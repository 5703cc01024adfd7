"""bf16 on a CPU: the ops of `fp32`, on weights and maps of half the size."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from .backend import Conv, ConvNormAct
from .fp32 import OneDNN, PackedConv, PackedLinear

_FLAGS = {'avx512_bf16', 'amx_bf16', 'bf16'}  # the last is Arm's


def cpu_flags() -> set[str]:
    """Returns the words of Linux's description of the CPU, or none on another system."""
    path = Path('/proc/cpuinfo')
    return set(path.read_text().split()) if path.exists() else set()


@functools.cache
def has_bf16(device: torch.device | str) -> bool:
    """Tells whether the device has bf16 instructions. Emulated bf16 is slower than fp32."""
    device = torch.device(device)
    if device.type == 'cuda':
        return torch.cuda.get_device_capability(device) >= (8, 0)
    has_kernels = device.type == 'cpu' and torch.backends.mkldnn.is_available()
    return (
        has_kernels and torch.ops.mkldnn._is_mkldnn_bf16_supported() and bool(_FLAGS & cpu_flags())
    )


class OneDNNBf16(OneDNN):
    dtype = autocast = torch.bfloat16

    @staticmethod
    def runs_on(device: torch.device) -> bool:
        return has_bf16(device)

    def conv(self, layer: ConvNormAct) -> Conv:
        return PackedConv(layer, self.dtype)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        return PackedLinear(weight, bias, self.dtype)  # autocast would convert at every call
