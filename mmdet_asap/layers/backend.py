"""The layers that a back end gets, as tensors and numbers, and what it makes of them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Norm(NamedTuple):
    """A batch norm with stored statistics, in the order of `fuse_conv_bn_weights`' arguments."""

    mean: Tensor
    var: Tensor
    eps: float
    weight: Tensor | None
    bias: Tensor | None


class Activation(NamedTuple):
    name: str = 'none'  # oneDNN's
    scalars: tuple[float, ...] = ()
    call: Callable[[Tensor], Tensor] | None = None  # for a back end that cannot fuse it


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class ConvNormAct(NamedTuple):
    """A 2-D convolution, with the norm and the activation that follow it."""

    weight: Tensor
    bias: Tensor | None
    geometry: Geometry
    norm: Norm | None = None
    activation: Activation = Activation()


class Conv(Protocol):
    def __call__(self, x: Tensor, shortcut: Tensor | None = None, inplace: bool = False) -> Tensor:
        """Adds `shortcut` before the activation. With `inplace`, it may overwrite `shortcut`."""


class Backend:
    """Packs the layers of one part."""

    autocast: torch.dtype | None = None  # for the ops between its layers, if their maps need one
    hides_nan = False  # see `tensors.met_nan`

    def conv(self, layer: ConvNormAct) -> Conv:
        raise NotImplementedError

    def linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
        """Returns None where torch's own layer is as fast."""
        return None

    def begin(self) -> None:
        """Runs at the start of each call of the part."""

    def end(self) -> None:
        """Runs at the end of each call of the part."""


def finish(y: Tensor, shortcut: Tensor | None, activation: Callable | None) -> Tensor:
    """Adds the shortcut to a new map, and applies the activation."""
    if shortcut is not None:
        y += shortcut
    return y if activation is None else activation(y)
