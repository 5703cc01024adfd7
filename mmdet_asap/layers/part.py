"""A packed part: a backbone, neck or head's twin, and the check that it still equals the model."""

from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn

from ..ops.layers import checksum
from . import backends
from .code import is_ours
from .fp32 import has_onednn
from .packing import KindOf, LayerTable, Packer, StockCaller
from .tensors import are_finite, autocast, autocast_type, map_floats, maps_in, met_nan, without_bf16

_TABLES = '_modules', '_parameters', '_buffers'
_HOOKS = '_forward_hooks', '_forward_pre_hooks'


class PackedPart:
    """Runs a part's twin. It never changes once it is built, so threads may share it."""

    def __init__(
        self, part: nn.Module, precision: str, path: str, table: LayerTable, kind_of: KindOf
    ) -> None:
        """`part` lies at `path` in its detector."""
        weight = next(part.parameters())
        self.device = weight.device
        packer = Packer(table, backends(precision, weight), self.device, kind_of)
        if table.takes_precision(path, part):
            packer.backend = packer.requested
        self.autocast, self.hides_nan = packer.backend.autocast, packer.backend.hides_nan
        twin = packer.twin(part, path)
        self.forward: Any = None if type(twin) is StockCaller else twin.forward
        self.backends = {packer.requested, packer.fp32}
        self.uses_bf16 = packer.requested.autocast is not None

        # Live views of everything that the twins copied. The part's own hooks still run.
        self.inner = packer.modules[1:]
        self.views = [vars(module)[name].values() for module in packer.modules for name in _TABLES]
        self.views += [vars(module)[name].values() for module in self.inner for name in _HOOKS]
        self.views += [vars(module).values() for module in self.inner] + packer.lists
        self.codes = list(packer.codes.values())
        self.weights = [
            tensor
            for module in packer.modules
            for tensor in (*module._parameters.values(), *module._buffers.values())
            if tensor is not None and tensor.is_floating_point()
        ]
        self.objects, self.state = list(self._objects(part)), self._state(weight)
        scales = ((norm.var + norm.eps).rsqrt() for norm in packer.folded.values())
        self.has_nan = self.hides_nan and not are_finite(chain(self.weights, scales))

    def is_current(self, part: nn.Module, weight: Tensor) -> bool:
        """Tells whether every module, setting, hook and weight is as it was when packed."""
        objects = list(self._objects(part))
        return (
            len(objects) == len(self.objects)
            and all(map(is_, objects, self.objects))
            and all(code.is_current() for code in self.codes)
            and self._state(weight) == self.state
        )

    def __call__(self, args: Any, kwargs: Any, is_finite: bool) -> tuple[Any, bool]:
        """Returns the outputs, and whether no NaN was met. `is_finite` vouches for the inputs."""
        if self.uses_bf16 and self.autocast is None:  # the part before may have given bf16
            args, kwargs = map_floats(without_bf16, (args, kwargs))
        is_finite = is_finite or not self.hides_nan or are_finite(maps_in((args, kwargs)))
        token = met_nan.set(self.has_nan or not is_finite)
        try:
            for backend in self.backends:
                backend.begin()
            with autocast(self.device, self.autocast or autocast_type(self.device)):
                return self.forward(*args, **kwargs), not met_nan.get()
        finally:
            met_nan.reset(token)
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
