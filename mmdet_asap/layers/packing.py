"""Builds the twin of a part: shallow copies of its modules, in which the layers are packed.

A twin shares its module's weights and settings, and runs its class's own `forward`, unless a table
has a fused one. Only library code that suits channels-last maps gets a twin. Any other module is
called as it is, on the maps that it would get in stock.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.utils import _pair

from .backend import Activation, Backend, Conv, ConvNormAct, Geometry, Norm, finish
from .code import Code, is_library_code, is_ours, read_code
from .tensors import (
    are_finite,
    autocast,
    contiguous,
    map_floats,
    maps_in,
    met_nan,
    weight_of,
    without_bf16,
)

# Makes the fused `forward` of a twin whose children are ready, or None if it cannot.
Fuser = Callable[[Any, 'Packer'], Callable[..., Any] | None]
KindOf = Callable[[nn.Module], type]  # the class whose code a module's twin runs
_CALLED = frozenset({'forward', '__call__'})

# oneDNN's name for each activation, and the attributes that it takes.
ACTIVATIONS: dict[type, tuple[str, ...]] = {
    nn.Identity: ('none',),
    nn.ReLU: ('relu',),
    nn.ReLU6: ('hardtanh', 'min_val', 'max_val'),
    nn.LeakyReLU: ('leaky_relu', 'negative_slope'),
    nn.SiLU: ('swish',),
    nn.Hardswish: ('hardswish',),
}


@dataclass(frozen=True)
class LayerTable:
    """What a host knows about the layers of its framework."""

    # From a module's path in its detector: whether it takes the network's precision or stays in
    # fp32. None: as the module around it.
    takes_precision: Callable[[str, nn.Module], bool | None]
    fusers: Mapping[type, Fuser] = field(default_factory=dict)
    convs: tuple[type, ...] = ()  # subclasses of Conv2d that compute the same
    linears: tuple[type, ...] = ()
    frozen_norms: tuple[type, ...] = ()
    activations: Mapping[type, tuple[str, ...]] = field(default_factory=dict)
    # Tells from its name whether a Python module holds ops that read every map as contiguous.
    needs_contiguous: Callable[[str], bool] = lambda name: False
    # Classes and functions whose calls of `view` suit channels-last maps.
    safe_views: Collection[str] = ()
    safe_mixins: tuple[type, ...] = ()  # ours that suit them, with the stock code beneath


def has_hooks(module: nn.Module) -> bool:
    """Tells whether a hook or a compiler expects the module to be called."""
    is_compiled = getattr(module, '_compiled_call_impl', None) is not None
    return bool(module._forward_hooks or module._forward_pre_hooks or is_compiled)


def runs_as(kind: type, base: type) -> bool:
    """Tells whether a class inherits every method of `base` that has `forward` in its name."""
    return kind is base or (
        issubclass(kind, base)
        and all(getattr(kind, n) is getattr(base, n) for n in dir(base) if 'forward' in n)
    )


def why_no_twin(
    module: nn.Module, kind: type, table: LayerTable, called: frozenset[str] = _CALLED
) -> tuple[str, Code]:
    """Returns why a module of this class cannot get channels-last maps, or '', and its code."""
    code, own = read_code(kind, called, whole=True), vars(module)
    replaced = [
        name
        for name in sorted(own.keys() & (code.names | called))
        if callable(own[name]) and not is_ours(own[name])
        if hasattr(kind, name) or not is_library_code(own[name])
    ]
    # Ours guard an op or run a stage. torch's other modules hold graphs of unknown code.
    is_opaque = is_ours(kind.forward)  # type: ignore[attr-defined]
    if code.foreign or replaced or isinstance(module, torch.jit.ScriptModule):
        what = code.foreign or f'its {replaced[0] if replaced else "script"}'
        return f'{what} is your own code, which may expect contiguous maps', code
    if issubclass(kind, table.safe_mixins):
        return '', code
    if is_opaque or any(map(table.needs_contiguous, code.modules)):
        return 'its compiled ops need contiguous maps', code
    if code.views.difference(table.safe_views):
        return 'its code calls view, which needs contiguous maps', code
    return 'its forward sets attributes' if code.writes_self else '', code


class Packer:
    """Builds one part's twin, and notes what the twin depends on."""

    def __init__(
        self,
        table: LayerTable,
        backends: Sequence[Backend],
        device: torch.device,
        kind_of: KindOf,
        as_in_eval: bool = False,
    ) -> None:
        """With `as_in_eval`, it counts the norms that would be folded in eval mode."""
        self.table, self.device, self.kind_of, self.as_in_eval = table, device, kind_of, as_in_eval
        self.requested, self.fp32 = backends
        self.backend = self.fp32  # that of the module at hand
        self.twins: dict[tuple[int, Backend], Any] = {}
        self.modules: list[nn.Module] = []  # those that have twins
        self.lists: list[Any] = []  # live views of the lists and dicts that their code reads
        self.codes: dict[int, Code] = {}
        self.apart: set[int] = set()  # the ids of twins in another precision than their parents
        self.folded: dict[int, Norm] = {}  # by the id of its variance
        self.left: dict[str, str] = {}  # the path of each module without a twin, and the reason

    def twin(self, module: Any, path: str, called: frozenset[str] = _CALLED) -> Any:
        """Returns what stands in for `module`, where its parent uses these methods of it."""
        kind = self.kind_of(module)
        reason, code = why_no_twin(module, kind, self.table, called)
        self.codes[id(code)] = code
        if reason:
            self._leave(module, path, reason)
            return StockCaller(module, self)
        around, takes = self.backend, self.table.takes_precision(path, module)
        if takes is not None:
            self.backend = self.requested if takes else self.fp32
        twin: Any = object.__new__(kind)
        state = vars(twin)
        state.update((name, value) for name, value in vars(module).items() if not is_ours(value))
        self.modules.append(module)
        is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        names = code.names | called if is_container else code.names
        state['_modules'] = children = {
            name: child if child is None else self._child(child, f'{path}.{name}', names)
            for name, child in module._modules.items()
        }
        for value in map(state.get, code.names & state.keys() - {'_modules'}):
            if isinstance(value, list | dict):
                self.lists.append(value if isinstance(value, list) else dict.values(value))
        self._replace_lists(state, module, children)
        forward = self._fuse(twin)
        if self.backend is not around:
            self.apart.add(id(twin))
        if self.backend.autocast != around.autocast:
            forward = InPrecision(forward or twin.forward, self.backend, self.device)
        if forward:
            state['forward'] = forward
        self.backend = around
        return twin

    def conv(self, conv: Any, norm: Any = None, activation: Any = None) -> Conv:
        """Returns one call for three twins in a row, of which as much is fused as can be."""
        if not self.is_conv(conv):
            return Unfused(conv, norm, activation)
        return self.conv_weights(conv, norm, activation)

    def conv_weights(self, conv: Any, norm: Any = None, activation: Any = None) -> Conv:
        """As `conv`, from the convolution's weights and geometry, whatever its `forward` does."""
        geometry = Geometry(
            _pair(conv.stride), _pair(conv.padding), _pair(conv.dilation), conv.groups
        )
        layer = ConvNormAct(conv.weight, conv.bias, geometry)
        if self.is_norm(norm):
            own = Norm(norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
            layer, norm, self.folded[id(own.var)] = layer._replace(norm=own), None, own
        if norm is None and (fused := self.activation(activation)):
            return self.backend.conv(layer._replace(activation=fused))
        return Unfused(self.backend.conv(layer), norm, activation)

    def is_conv(self, twin: Any, kinds: tuple[type, ...] = ()) -> bool:
        return (
            self._is_any(twin, kinds or (nn.Conv2d, *self.table.convs))
            and twin.padding_mode == 'zeros'
            and not isinstance(twin.padding, str)
            and _has_plain_weight(twin)
        )

    def is_norm(self, twin: Any) -> bool:
        """Tells whether this is a batch norm that uses its stored statistics."""
        if self._is_any(twin, (_BatchNorm, nn.SyncBatchNorm)):
            return twin.running_var is not None and (self.as_in_eval or not twin.training)
        return self._is_any(twin, self.table.frozen_norms)

    def activation(self, twin: Any) -> Activation | None:
        """Returns None for one that oneDNN lacks."""
        if twin is None:
            return Activation()
        name, *attributes = {**ACTIVATIONS, **self.table.activations}.get(type(twin), [''])
        scalars = tuple(float(getattr(twin, attribute)) for attribute in attributes)
        return Activation(name, scalars, twin.forward) if name else None

    def _is_any(self, twin: Any, kinds: Iterable[type]) -> bool:
        """A twin in another precision than its parent's must be called."""
        return id(twin) not in self.apart and any(runs_as(type(twin), kind) for kind in kinds)

    def _child(self, child: nn.Module, path: str, names: Iterable[str]) -> Any:
        key, kind = (id(child), self.backend), self.kind_of(child)
        if has_hooks(child):
            self._leave(child, path, 'it has hooks')
            self.lists += [child._forward_hooks.values(), child._forward_pre_hooks.values()]
            return StockCaller(child, self)
        if key not in self.twins:
            is_container = isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Sequential)
            called = _CALLED.union(name for name in names if is_container or hasattr(kind, name))
            self.twins[key] = self.twin(child, path.lstrip('.'), called)
        return self.twins[key]

    def _leave(self, module: nn.Module, path: str, reason: str) -> None:
        if weight_of(module) is not None:  # others, such as losses, cost little
            self.left[path] = reason

    def _replace_lists(self, state: dict[str, Any], module: nn.Module, children: dict) -> None:
        """Detectron2's backbones also keep their children in plain lists."""
        twin_of = {id(module._modules[name]): twin for name, twin in children.items()}
        for name, items in state.items():
            if type(items) in (list, tuple) and any(isinstance(i, nn.Module) for i in items):
                state[name] = type(items)(
                    twin_of.get(id(i), StockCaller(i, self)) if isinstance(i, nn.Module) else i
                    for i in items
                )

    def _fuse(self, twin: Any) -> Callable[..., Any] | None:
        if self.is_conv(twin):
            conv = self.conv_weights(twin)
            return lambda input: conv(input)
        if self._is_any(twin, (nn.Linear, *self.table.linears)) and _has_plain_weight(twin):
            return self.backend.linear(twin.weight, twin.bias)
        fusers = (fuse for kind, fuse in self.table.fusers.items() if runs_as(type(twin), kind))
        return next(fusers, lambda *_: None)(twin, self)


def _has_plain_weight(layer: nn.Module) -> bool:
    """A parametrised weight is computed at each call, and a subclass of Tensor has its own ops."""
    return type(layer._parameters.get('weight')) in (nn.Parameter, Tensor)


class Unfused:
    """A convolution, norm and activation, called one after another."""

    def __init__(self, conv: Any, norm: Any, activation: Any) -> None:
        self.conv, self.norm, self.activation = conv, norm, activation

    def __call__(self, x: Tensor, shortcut: Tensor | None = None, inplace: bool = False) -> Tensor:
        y = self.conv(x)
        return finish(y if self.norm is None else self.norm(y), shortcut, self.activation)


class InPrecision:
    """Calls a module in another precision than the code around it. fp32 passes in or out."""

    def __init__(self, forward: Callable[..., Any], backend: Backend, device: torch.device) -> None:
        self.forward, self.dtype, self.device = forward, backend.autocast, device

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.dtype is None:
            args, kwargs = map_floats(without_bf16, (args, kwargs))
        with autocast(self.device, self.dtype):
            return map_floats(without_bf16, self.forward(*args, **kwargs))


class StockCaller:
    """Stands for a module without a twin: its methods get contiguous maps in stock's type."""

    def __init__(self, module: nn.Module, packer: Packer) -> None:
        self._module = module
        self._in_bf16, self._device = packer.backend.autocast is not None, packer.device
        self._hides_nan = packer.backend.hides_nan

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return self._wrapped(getattr(self._module, name))

    def __getitem__(self, key: Any) -> Any:
        return self._wrapped(self._module[key])  # type: ignore[index]

    def __iter__(self) -> Any:
        return map(self._wrapped, self._module)  # type: ignore[call-overload]

    def __len__(self) -> int:
        return len(self._module)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._module)

    def _wrapped(self, value: Any) -> Any:
        if not isinstance(value, nn.Module):
            return functools.partial(self._call, value) if hasattr(value, '__func__') else value
        inner = object.__new__(StockCaller)
        vars(inner).update(vars(self), _module=value)
        return inner

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        copies: dict[int, tuple[Tensor, Tensor, int]] = {}  # each map, its copy and its version

        def as_in_stock(x: Tensor) -> Tensor:
            dtype = torch.float32 if self._in_bf16 and x.dtype == torch.bfloat16 else x.dtype
            if x.is_contiguous() and x.dtype == dtype:
                return x
            if id(x) not in copies:
                with torch.inference_mode(False):  # whose tensors do not count writes
                    copy = contiguous(x, dtype)
                copies[id(x)] = x, copy, copy._version
            return copies[id(x)][1]

        args, kwargs = map_floats(as_in_stock, (args, kwargs))
        with autocast(self._device, None) if self._in_bf16 else contextlib.nullcontext():
            result = method(*args, **kwargs)
        written = [
            x.copy_(copy) for x, copy, version in copies.values() if copy._version != version
        ]
        if self._hides_nan and not are_finite(maps_in((result, written))):
            met_nan.set(True)
        return result
