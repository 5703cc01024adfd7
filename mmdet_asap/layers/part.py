"""A packed part: a backbone, neck or head's twin, and the check that it still equals the model."""

from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.layers import checksum
from . import backends
from .code import is_ours
from .fp32 import has_onednn
from .packing import KindOf, LayerTable, Packer, StockModule
from .tensors import NotFinite, autocast, autocast_type, check_finite, map_floats, without_bf16

_TABLES = '_modules', '_parameters', '_buffers'
_HOOKS = '_forward_hooks', '_forward_pre_hooks'


class PackedPart:
    """Never changes once it is built, so threads may share it."""

    def __init__(
        self, part: nn.Module, precision: str, path: str, table: LayerTable, kind_of: KindOf
    ) -> None:
        """`part` lies at `path` in its detector."""
        weight = next(part.parameters())
        self.device = weight.device
        packer = Packer(table, backends(precision, weight), self.device, kind_of)
        if table.takes_precision(path, part):
            packer.backend = packer.chosen
        self.autocast = packer.backend.autocast
        twin = packer.twin(part, path)
        self.forward = None if type(twin) is StockModule else twin.forward
        self.backends = {packer.chosen, packer.precise}
        self.is_lowered = packer.chosen.autocast is not None

        # Live views of everything that the twins copied. The part's own hooks still run.
        inner = packer.modules[1:]
        self.views = [vars(module)[name].values() for module in packer.modules for name in _TABLES]
        self.views += [vars(module)[name].values() for module in inner for name in _HOOKS]
        self.views += [vars(m).values() for m in inner]
        self.views += packer.lists
        self.inner = inner
        self.codes = list(packer.codes.values())
        self.weights = [
            tensor
            for module in packer.modules
            for tensor in (*module._parameters.values(), *module._buffers.values())
            if tensor is not None and tensor.is_floating_point()
        ]
        self.objects, self.state = list(self._objects(part)), self._state(weight)
        self.hides_nan = self.state[-1] is not None  # see NotFinite
        self.is_finite = not self.hides_nan or _is_finite(self.weights)

    def is_current(self, part: nn.Module, weight: Tensor) -> bool:
        """Tells whether every module, setting, hook and weight is as it was when packed."""
        objects = list(self._objects(part))
        return (
            len(objects) == len(self.objects)
            and all(map(is_, objects, self.objects))
            and all(code.is_current() for code in self.codes)
            and self._state(weight) == self.state
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Raises NotFinite where only the stock layers give stock's results."""
        if not self.is_finite:
            raise NotFinite
        assert self.forward is not None
        try:
            for backend in self.backends:
                backend.begin()
            if self.autocast is not None:
                with autocast(self.device, self.autocast):
                    return self.forward(*args, **kwargs)
            if self.is_lowered:  # the part before may have given bf16
                args, kwargs = map_floats(without_bf16, (args, kwargs))
            return self.forward(*args, **kwargs)
        finally:
            for backend in self.backends:
                backend.end()

    def _objects(self, part: nn.Module) -> Any:
        own = (value for value in list(vars(part).values()) if not is_ours(value))
        return chain(own, map(type, self.inner), chain.from_iterable(self.views))

    def _state(self, weight: Tensor) -> tuple:
        """Version counters would miss what is written through `.data`, as mmengine's EMA does."""
        is_packed = has_onednn(weight) and autocast_type(weight.device) is None
        digest = checksum(self.weights) if is_packed else None
        return weight.device, weight.dtype, autocast_type(weight.device), digest


def _is_finite(weights: list[Tensor]) -> bool:
    try:
        with torch.no_grad():
            check_finite(weights)
    except NotFinite:
        return False
    return True
