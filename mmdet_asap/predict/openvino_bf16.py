"""Puts the marked layers of a graph that OpenVINO has read into bf16.

OpenVINO's own setting covers a whole graph. Here only products start bf16, and it spreads only
through the marked ops that are known to hold maps, so no size or coordinate can be rounded.
"""

from typing import Any

from .metadata import TAKES_PRECISION

_LEAST_CHANNELS = 32
_PRODUCTS = {'Convolution', 'ConvolutionBackpropData', 'MatMul'}
# These compute on all their inputs. The others below take a map, and then its sizes or limits.
_ARITHMETIC = {'Add', 'Multiply', 'Concat', 'PRelu', 'GroupConvolution'}
_ON_ONE_MAP = {
    *('Relu', 'Sigmoid', 'Swish', 'HSwish', 'Clamp', 'Gelu', 'MaxPool', 'AvgPool', 'Interpolate'),
    *('Reshape', 'Transpose', 'Split', 'VariadicSplit', 'Slice', 'ShapeOf'),
}


def convert_layers(model: Any) -> None:
    import openvino.opset13 as op  # not before its usage reports are off
    from openvino import Type

    nodes, marked, lowered, casts = model.get_ordered_ops(), set(), set(), {}
    for node in reversed(nodes):
        # An ONNX node may become several ops. The last has its name, and no other names its output.
        users = [own.get_node() for output in node.outputs() for own in output.get_target_inputs()]
        is_inner = not any(output.get_names() for output in node.outputs())
        if is_inner and users and all(user.get_name() in marked for user in users):
            marked.add(node.get_name())
        elif node.get_friendly_name().startswith(TAKES_PRECISION):
            marked.add(node.get_name())

    def is_lowered(source: Any) -> bool:
        return source.get_node().get_name() in lowered

    def convert(port: Any, dtype: Any) -> None:
        source = port.get_source_output()
        key = source.get_node().get_name(), source.get_index()
        if key not in casts:
            casts[key] = op.convert(source, dtype)
        port.replace_source_output(casts[key].output(0))

    for node in nodes:
        kind = node.get_type_name()
        ports = [own for own in node.inputs() if own.get_element_type() == Type.f32]
        maps = ports[:1] if kind in _ON_ONE_MAP else ports
        sources = [port.get_source_output() for port in maps]
        # As in torch, a sum with an fp32 map is in fp32. A bias is no map.
        follows = kind in _ARITHMETIC | _ON_ONE_MAP and any(map(is_lowered, sources))
        follows = follows and all(is_lowered(own) or _is_weight(own) for own in sources)
        # Attention's products have no weights, and bf16 would round its logits too coarsely.
        starts = kind in _PRODUCTS and _is_weight(node.input_value(1)) and not _is_narrow(node)
        in_bf16 = node.get_name() in marked and (starts or follows)
        for place, port in enumerate(ports):
            wants_bf16 = (in_bf16 and place < len(maps)) or (kind == 'ShapeOf' and follows)
            if wants_bf16 != is_lowered(port.get_source_output()):
                convert(port, Type.bf16 if wants_bf16 else Type.f32)
        if in_bf16:
            lowered.add(node.get_name())
    model.validate_nodes_and_infer_types()


def _is_narrow(node: Any) -> bool:
    """Tells whether this is one of a network's first few convolutions, which add most error."""
    is_dense = node.get_type_name() == 'Convolution'
    return is_dense and node.get_input_partial_shape(1)[1].get_min_length() < _LEAST_CHANNELS


def _is_weight(source: Any) -> bool:
    node = source.get_node()
    if node.get_type_name() in (
        'Reshape',
        'Multiply',
        'Broadcast',
        'Transpose',
        'Split',
        'VariadicSplit',
        'Slice',
    ):
        return _is_weight(node.input_value(0))
    return bool(node.get_type_name() == 'Constant')
