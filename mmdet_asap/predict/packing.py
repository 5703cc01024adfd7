"""Gives a loaded .pt2 the packed layers of `layers`, so that it runs as the model does in place.

The file holds fp32 weights and torch's plain ops. Here each convolution, with the norm, shortcut
and activation that follow it, becomes one call that is packed for this CPU.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from ..layers import backends
from ..layers.backend import Activation, Backend, ConvNormAct, Geometry, Norm
from ..layers.blocks import max_pool_3x3_s2, upsampled
from ..layers.fp32 import OneDNN, PackedLinear
from ..layers.tensors import without_bf16
from .metadata import HEAD_OUTPUT, TAKES_PRECISION

aten = torch.ops.aten

# For each of torch's activations: oneDNN's name, the function, and its arguments' names.
_ACTIVATIONS: dict[str, tuple[str, Callable[..., Tensor], tuple[str, ...]]] = {
    'relu': ('relu', F.relu, ()),
    'silu': ('swish', F.silu, ()),
    'hardswish': ('hardswish', F.hardswish, ()),
    'hardtanh': ('hardtanh', F.hardtanh, ('min_val', 'max_val')),
    'leaky_relu': ('leaky_relu', F.leaky_relu, ('negative_slope',)),
}
_PIECES = 'getitem', 'slice', 'chunk', 'split', 'split_with_sizes'  # as attention cuts its weight
_TAKE_BF16 = 'roi_align', 'sym_size'


def pack(module: GraphModule, precision: str) -> None:
    """Rewrites a loaded program. The nodes that export marked run in `precision`."""
    requested, fp32 = backends(precision, torch.zeros(1, dtype=torch.float32, device='cpu'))
    if not isinstance(fp32, OneDNN):
        return
    graph, packer = module.graph, _Packer(module, requested, fp32)
    for node in _calls(module, '_assert_tensor_metadata'):  # they hold the traced types
        graph.erase_node(node)
    for node in _calls(module, 'view'):  # Packed layers may give other strides than the trace had.
        if node.target is aten.view.default:
            node.target = aten.reshape.default
    for node in _calls(module, 'conv2d'):
        packer.conv(node)
    for node in _calls(module, 'linear'):
        packer.linear(node)
    for node in _calls(module, 'max_pool2d'):
        if list(_arguments(node).values())[1:] == [[3, 3], [2, 2], [1, 1], [1, 1], False]:
            node.target, node.args, node.kwargs = max_pool_3x3_s2, node.args[:1], {}
    for node in _calls(module, 'upsample_nearest2d'):
        if node.target is aten.upsample_nearest2d.vec and node.args[1]:
            node.target, node.args = upsampled, (node.args[0], tuple(node.args[1]))  # type: ignore[arg-type]
    packer.reuse_shortcuts()
    if requested.autocast:
        _confine_bf16(module)


class _Packer:
    def __init__(self, module: GraphModule, requested: Backend, fp32: Backend) -> None:
        self.module, self.requested, self.fp32 = module, requested, fp32
        self.names: dict[Any, str] = {}  # of the packed layers; a head's levels share theirs
        self.convs: set[Node] = set()

    def conv(self, node: Node) -> None:
        """Replaces a convolution, and as much of what follows it as one op can do."""
        own = _arguments(node)
        if node.target is not aten.conv2d.default or not _are_stored(own['weight'], own['bias']):
            return
        stride, padding, dilation = (tuple(own[name] * 2)[:2] for name in Geometry._fields[:3])
        geometry = Geometry(stride, padding, dilation, own['groups'])
        fused, inputs = [node], [own['input']]
        norm = _fuse_norm(fused)
        _read_sizes_from(own['input'], fused[-1])
        inputs += _fuse_shortcut(fused)
        activation = _fuse_activation(fused)
        key = *map(_source, (own['weight'], own['bias'], *norm)), geometry, activation[:2]
        weight, bias, *numbers = map(self._value, (own['weight'], own['bias'], *norm))
        layer = ConvNormAct(weight, bias, geometry, Norm(*numbers) if norm else None, activation)
        self.convs.add(self._replace(fused, inputs, key, self._backend(node).conv(layer)))

    def linear(self, node: Node) -> None:
        x, *weights = _arguments(node).values()
        if not _are_stored(*weights):
            return
        fused, key = [node], tuple(map(_source, weights))
        layer: Any = self._backend(node).linear(*map(self._value, weights))
        if isinstance(layer, PackedLinear):
            for own in _followers(fused, 'relu', 'gelu'):
                if _arguments(own).get('approximate', 'none') == 'none':
                    activation = Activation(_name(own), call=getattr(F, _name(own)))
                    layer = partial(layer.activated, activation=activation)
                    fused, key = [node, own], (*key, _name(own))
        if layer:
            self._replace(fused, [x], key, layer)

    def reuse_shortcuts(self) -> None:
        """Lets a convolution write onto its shortcut, where nothing reads that map afterwards."""
        for node in self.convs:
            shortcut = node.args[-1]
            if not isinstance(shortcut, Node) or shortcut is node.args[0]:
                continue
            is_new = shortcut in self.convs or _name(shortcut).startswith('upsample')
            # Another op may return a view of it, and so may a convolution that adds onto it.
            if is_new and all(
                _name(user) == 'sym_size'
                or (user in self.convs and user < node and user.args[1:2] != (shortcut,))
                for user in shortcut.users
                if user is not node
            ):
                node.update_kwarg('inplace', True)

    def _backend(self, node: Node) -> Backend:
        return self.requested if _takes_precision(node) else self.fp32

    def _value(self, argument: Any) -> Any:
        if not isinstance(argument, Node):
            return argument
        if argument.op == 'get_attr':
            return operator.attrgetter(str(argument.target))(self.module).detach()
        return argument.target(*map(self._value, argument.args))  # type: ignore[operator]

    def _replace(self, fused: list[Node], inputs: list[Node], key: Any, layer: Any) -> Node:
        graph, last = self.module.graph, fused[-1]
        key = key, _takes_precision(fused[0])
        if key not in self.names:
            self.names[key] = f'packed_{len(self.names)}'
            setattr(self.module, self.names[key], layer)
        with graph.inserting_after(last):
            packed = graph.create_node('call_module', self.names[key], tuple(inputs))
        last.replace_all_uses_with(packed)
        for node in reversed(fused):
            graph.erase_node(node)
        packed.name, packed.meta = last.name, {**fused[0].meta, 'val': last.meta['val']}
        return packed


def _read_sizes_from(x: Node, y: Node) -> None:
    """An FPN upsamples to its lateral's size, which must be known before the two are fused."""
    for node in [user for user in y.users if _name(user) == 'sym_size']:
        if len({str(own.meta['val'].shape[node.args[1]]) for own in (x, y)}) == 1:
            node.replace_input_with(y, x)


def _fuse_norm(fused: list[Node]) -> list[Any]:
    """Adds the batch norm that follows, if any, to `fused`. Returns the arguments of its `Norm`."""
    for node in _followers(fused, 'batch_norm'):
        own = _arguments(node)
        numbers = [own[name] for name in ('running_mean', 'running_var', 'eps', 'weight', 'bias')]
        if not own['training'] and _are_stored(*numbers):
            fused.append(node)
            return numbers
    return []


def _fuse_shortcut(fused: list[Node]) -> list[Node]:
    """Adds the sum that follows, if any, to `fused`. Returns its other term."""
    for node in _followers(fused, 'add'):
        others = [term for term in node.all_input_nodes if term is not fused[-1]]
        is_plain = len(node.args) == 2 and not node.kwargs and len(others) == 1
        if is_plain and _form(others[0]) == _form(fused[-1]):
            if node.args[0] is fused[-1] or not _writes(node):
                fused.append(node)
                return others
    return []


def _fuse_activation(fused: list[Node]) -> Activation:
    """Adds the activation that follows, if any, to `fused`, and returns it."""
    for node in _followers(fused, *_ACTIVATIONS):
        name, function, parameters = _ACTIVATIONS[_name(node)]
        scalars = {own: float(_arguments(node)[own]) for own in parameters}
        fused.append(node)
        return Activation(name, tuple(scalars.values()), partial(function, **scalars))
    pair = _followers(fused, 'sigmoid', 'mul', count=2)  # mmcv's Swish
    if pair and list(pair[0].users) == pair[1:] and pair[1].args == (fused[-1], pair[0]):
        if list(map(_name, pair)) == ['sigmoid', 'mul']:
            fused += pair
            return Activation('swish', (), F.silu)
    return Activation()


def _followers(fused: list[Node], *names: str, count: int = 1) -> list[Node]:
    """Returns the users of the last node, if they are `count` ops of these names that can join."""
    first, last = fused[0], fused[-1]
    users = sorted(last.users)
    if len(users) != count or last.name.startswith(HEAD_OUTPUT.format('')):
        return []
    if any(
        _name(own) not in names or _takes_precision(own) != _takes_precision(first) for own in users
    ):
        return []
    # The convolution moves to its follower's place, so its input must not change on the way.
    node = last.next
    while node is not users[0]:
        if _writes(node):
            return []
        node = node.next
    return users


def _confine_bf16(module: GraphModule) -> None:
    """Runs the marked nodes under autocast, and gives all others fp32."""
    graph, is_on = module.graph, False
    for pool in _calls(module, 'roi_align'):
        for cast in [user for user in pool.users if _name(user) == 'to']:  # to the traced type
            cast.replace_all_uses_with(pool)
            graph.erase_node(cast)
        if all(map(_takes_precision, pool.users)):
            pool.args, pool.kwargs = (), {**_arguments(pool), 'bfloat16': True}
    for node in list(graph.nodes):
        if node.op == 'get_attr' or not _is_float(node):
            continue
        with graph.inserting_before(node):
            if _takes_precision(node) != is_on:
                is_on = not is_on
                graph.call_function(_set_autocast, (is_on,))
        outside = [
            user
            for user in node.users
            if not _takes_precision(user) and _name(user) not in _TAKE_BF16
        ]
        if is_on and outside:
            with graph.inserting_before(min(outside)):
                cast = graph.call_function(without_bf16, (node,))
            for user in outside:
                user.replace_input_with(node, cast)


def _set_autocast(is_on: bool) -> None:
    torch.set_autocast_enabled('cpu', is_on)


def _calls(module: GraphModule, name: str) -> list[Node]:
    return [node for node in module.graph.nodes if _name(node) == name]


def _name(node: Node) -> str:
    """Returns the name of a node's op, which is the same for its in-place form, or ''."""
    name = getattr(node.target, '__name__', '') if node.op == 'call_function' else ''
    return name.partition('.')[0].removesuffix('_')


def _arguments(node: Any) -> dict[str, Any]:
    """Returns all arguments of an op by name, in their order and with their defaults."""
    defaults = {own.name: own.default_value for own in node.target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def _writes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _takes_precision(node: Node) -> bool:
    return TAKES_PRECISION in node.meta.get('custom', ())


def _is_float(node: Node) -> bool:
    value = node.meta.get('val')
    parts = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(own, Tensor) and own.is_floating_point() for own in parts)


def _form(node: Node) -> str:
    """Returns a tensor's type and symbolic shape as text: comparing sizes would constrain them."""
    value = node.meta.get('val')
    return f'{value.dtype} {value.shape}' if isinstance(value, Tensor) else ''


def _are_stored(*arguments: Any) -> bool:
    """Tells whether all are numbers, weights or pieces of weights, and so the same at each call."""
    return all(
        own.op == 'get_attr'
        or (_name(own) in _PIECES and not own.kwargs and _are_stored(*own.args))
        for own in arguments
        if isinstance(own, Node)
    )


def _source(argument: Any) -> str:
    """Names a stored argument, alike wherever it is used."""
    if not isinstance(argument, Node):
        return str(argument)
    return f'{argument.target}{list(map(_source, argument.args))}'
