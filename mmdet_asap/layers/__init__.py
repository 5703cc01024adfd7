"""A network's layers set up for inference: norms folded, channels-last, in a chosen precision.

`part` runs a backbone, neck or head through a copy of its modules that `packing` builds. In that
copy, a back end has packed the convolutions and linear layers: `fp32`, `bf16` or `int8` on a
CPU, and `plain` elsewhere. The model's own modules and weights are never changed.
"""

import torch
from torch import Tensor

from ..errors import InputError
from . import bf16, fp32, int8
from .backend import Backend
from .plain import Folding
from .tensors import autocast_type

# Each value of `network`, and its back end on a CPU.
PRECISIONS: dict[str, type[fp32.OneDNN]] = {
    'fp32': fp32.OneDNN,
    'bf16': bf16.OneDNNBf16,
    'int8': int8.OneDNNInt8,
}
_NEEDS = {'int8': ', which needs a CPU with VNNI or AMX, and torch 2.8'}


def check_network(value: object) -> None:
    if value not in (None, *PRECISIONS):
        choices = ', '.join(map(repr, PRECISIONS))
        raise InputError(f'network={value!r} is not a setting: use None, {choices}.')


def why_not_precision(
    precision: str, device: torch.device, dtype: torch.dtype = torch.float32
) -> str:
    """Says what runs in place of `precision` for such weights, and why. Empty if nothing does."""
    if fp32.is_unsound(device):
        return f'the layers stay as in stock, since {fp32.UNSOUND}'
    if precision != 'fp32' and dtype != torch.float32:
        return f'it needs fp32 weights, so these stay in {dtype}'
    if not PRECISIONS[precision].runs_on(device):
        return f'this {device.type} has no {precision}{_NEEDS.get(precision, "")}, so it uses fp32'
    return ''


def backends(precision: str, weight: Tensor) -> tuple[Backend, Backend]:
    """The back ends for the layers that take `precision`, and for those that stay in fp32."""
    is_autocast = autocast_type(weight.device) is not None  # the caller then chooses the types
    if is_autocast or why_not_precision(precision, weight.device, weight.dtype):
        precision = 'fp32'
    kind = PRECISIONS[precision]
    if fp32.has_onednn(weight) and not is_autocast:
        pair: tuple[Backend, Backend] = kind(), fp32.OneDNN()
    else:
        pair = Folding(kind.autocast), Folding()
    return pair if precision != 'fp32' else (pair[1], pair[1])
