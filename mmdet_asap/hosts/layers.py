"""`network=` in any host: finds the parts that can be packed, and decides how each call runs.

A part is the largest piece of a backbone, neck or head whose own code suits channels-last maps.
It runs packed only in eval mode without gradients, and returns maps as stock makes them. Inside a
detector's own prediction, where we know what reads them, it hands its maps on as they are.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks

from ..errors import Unsupported
from ..layers import why_not_precision
from ..layers.code import is_library_code, read_code
from ..layers.fp32 import is_unsound
from ..layers.packing import LayerTable, Packer, has_hooks, why_no_twin
from ..layers.part import PackedPart
from ..layers.plain import Folding
from ..layers.tensors import (
    autocast_type,
    contiguous,
    map_floats,
    reusing_memory,
    weight_of,
    without_bf16,
)
from .stage import is_recorded
from .swap import class_without, stock_class, swap
from .table import Choice, Part, joined

# The parts that may return their maps channels-last, each with the narrowest type that it may use.
RawOutputs = dict[nn.Module, Literal['fp32', 'bf16']]


@dataclass
class _Call:
    """One call of a detector, in one thread."""

    is_training: bool = False
    raw_outputs: RawOutputs = field(default_factory=dict)
    is_finite: bool = False  # whether the raw maps so far are known to be


_call: ContextVar[_Call | None] = ContextVar('call', default=None)


class PackedLayers:
    """The mixin of a part. Each host has a subclass with its table."""

    _layer_table: ClassVar[LayerTable]
    # The precision, and the part's path in its detector. A slice of a Sequential has none.
    asap_network: tuple[str, str] | None = None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        stock = super().forward  # type: ignore[misc]
        weight = weight_of(self)
        if weight is None or is_recorded():  # compilers know how to fuse the stock layers
            return stock(*args, **kwargs)
        call = _call.get() or _Call()
        packed = None if call.is_training else self._current_packing(weight)
        if packed is None:
            if call.raw_outputs:
                call.is_finite = False
                args, kwargs = map_floats(partial(_as_in_stock, weight), (args, kwargs))
            return stock(*args, **kwargs)
        form = call.raw_outputs.get(self)
        outputs, is_finite = packed(args, kwargs, call.is_finite and form is not None)
        call.is_finite = is_finite and form is not None
        if form is None:
            return map_floats(partial(_as_in_stock, weight), outputs)
        return map_floats(without_bf16, outputs) if form == 'fp32' and packed.uses_bf16 else outputs

    def train(self: Any, mode: bool = True) -> Any:
        if mode:
            vars(self).pop('_asap_packed', None)  # training needs the memory
        return super().train(mode)  # type: ignore[misc]

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return {name: value for name, value in state.items() if name != '_asap_packed'}

    def _current_packing(self: Any, weight: Tensor) -> PackedPart | None:
        """Returns None if the stock layers must run."""
        all_hooked = global_hooks._global_forward_hooks or global_hooks._global_forward_pre_hooks
        if self.training or torch.is_grad_enabled() or all_hooked or is_unsound(weight.device):
            return None
        if self.asap_network is None:
            return None
        packed = vars(self).get('_asap_packed')
        if packed is None or not packed.is_current(self, weight):
            precision, path = self.asap_network
            packed = PackedPart(self, precision, path, self._layer_table, _twin_class)
            vars(self)['_asap_packed'] = packed
        return packed if packed.forward else None


def detector_call(
    is_training: bool, raw_outputs: Callable[[], RawOutputs] = dict
) -> contextlib.AbstractContextManager:
    """Tells the parts inside a detector's method what it is for.

    In training they all run stock code, even a teacher or a frozen part without gradients.
    """
    if is_recorded() or (_call.get() or _Call()).is_training:
        return contextlib.nullcontext()
    return _calling(_Call(True) if is_training else _Call(False, raw_outputs()))


@contextlib.contextmanager
def _calling(call: _Call) -> Iterator[None]:
    token = _call.set(call)
    try:
        with reusing_memory():
            yield
    finally:
        _call.reset(token)


def runs_library_code(module: Any, *methods: str) -> bool:
    """Tells whether no override, patch or hook of a user's can see what these methods get."""
    code, own = read_code(stock_class(module), frozenset(methods), whole=True), vars(module)
    replaced = (own[name] for name in own.keys() & {*code.names, *methods})
    is_patched = any(callable(v) and not is_library_code(v) for v in replaced)
    is_hooked = 'forward' in methods and has_hooks(module)
    return not (code.foreign or is_patched or is_hooked)


def layer_parts(
    prefix: str,
    modules: Iterable[tuple[str, nn.Module]],
    mixin: type[PackedLayers],
    network: str | None,
) -> Iterator[Part]:
    """Yields a part for each of a detector's backbone, neck and heads, given with their paths.

    `prefix` is the detector's own path. Without `network`, a part keeps the precision that it has.
    """
    for path, module in modules:
        if weight_of(module) is None:
            continue
        pieces = list(_packable_roots(path, module, mixin._layer_table))
        present = {own[0] for _, piece in pieces if (own := getattr(piece, 'asap_network', None))}
        precision = network or min(present, default=None)
        check = partial(_describe, path, module, pieces, mixin._layer_table, precision)
        choice = Choice(
            check, partial(pack, path, module, mixin, precision), present == {precision}
        )
        yield Part(joined(prefix, path), module, 'layers', [choice], is_for_network=True)


def pack(path: str, module: nn.Module, mixin: type[PackedLayers], precision: Any) -> None:
    """Makes parts of the module at this path in its detector."""
    for own, piece in list(_packable_roots(path, module, mixin._layer_table)):
        piece.asap_network = precision, own
        swap(piece, mixin)


def _packable_roots(
    path: str, module: nn.Module, table: LayerTable, is_inside: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yields each module with layers that can have a twin, but is not inside another's twin."""
    is_known = not why_no_twin(module, _twin_class(module), table)[0]
    is_callable = type(module).forward is not nn.Module.forward
    if is_known and is_callable and (not is_inside or has_hooks(module)):
        if any(isinstance(layer, nn.Conv2d | nn.Linear) for layer in module.modules()):
            yield path, module
    if not isinstance(module, torch.jit.ScriptModule):
        is_inside = is_known and (is_inside or is_callable)
        for name, child in module.named_children():
            yield from _packable_roots(joined(path, name), child, table, is_inside)


def _describe(
    path: str, module: Any, pieces: list[tuple[str, Any]], table: LayerTable, precision: str | None
) -> tuple[str, str]:
    """Returns what is ours of a module's layers, and why not more."""
    if precision is None:
        raise Unsupported("Pass network='fp32' to speed them up.")
    weight = next(module.parameters())
    packer = Packer(table, [Folding()] * 2, weight.device, _twin_class, as_in_eval=True)
    for own, piece in pieces:
        packer.twin(piece, own)
    left = packer.left
    if reason := why_no_twin(module, _twin_class(module), table)[0]:
        left = {path: reason}
    reasons = [f'{own or "it"} runs as in stock: {why}.' for own, why in left.items()]
    if not pieces:
        raise Unsupported(reasons[0] if reasons else 'it has no convolution or linear layer.')
    if reasons:
        reasons[1:] = [f'So do {len(left) - 1} more modules.'] * (len(left) > 1)
        reasons.append("Blocks built from torch's or the framework's classes are packed whole.")
    if shortfall := why_not_precision(precision, weight.device, weight.dtype):
        reasons.insert(0, f'With network={precision!r}, {shortfall}.')
    norms = sum(getattr(layer, 'running_var', None) is not None for layer in module.modules())
    folded = f', {len(packer.folded)} of {norms} batch norms folded' * bool(norms)
    return f'layers ({precision}{folded})', ' '.join(reasons)


def _twin_class(module: nn.Module) -> type:
    return class_without(module, PackedLayers)


def _as_in_stock(weight: Tensor, x: Tensor) -> Tensor:
    is_lowered = x.dtype == torch.bfloat16 and autocast_type(x.device) is None
    return contiguous(x, weight.dtype if is_lowered else x.dtype)
