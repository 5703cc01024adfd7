"""Quantises the marked layers of an ONNX graph with NNCF, as QuantizeLinear and its inverse."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from ..errors import ASAPError, InputError
from ..predict.metadata import INPUTS, TAKES_PRECISION, brief
from ..predict.runtimes import stop_intel_telemetry

stop_intel_telemetry()

import nncf  # noqa: E402

# Narrower layers, such as depthwise ones, wait for memory. They gain little and add most error.
_LEAST_CHANNELS = 32


def quantize(model: Any, files: Sequence[Any], inputs: Callable[[Any], list[np.ndarray]]) -> Any:
    """Returns an int8 copy of an `onnx.ModelProto`.

    `inputs(file)` gives the graph's inputs. Only one file's, and its maps, are held at a time.
    """
    shapes = {weight.name: weight.dims for weight in model.graph.initializer}
    rectified = {node.input[0] for node in model.graph.node if node.op_type == 'Relu'}

    def is_quantised(node: Any) -> bool:
        """Convolutions and hidden dense layers are. Shortcuts and attention would cost more AP."""
        if node.op_type == 'Conv':
            suits = node.input[1] in shapes and shapes[node.input[1]][1] >= _LEAST_CHANNELS
        else:
            suits = node.op_type == 'Gemm' and node.output[0] in rectified
        return suits and node.name.startswith(TAKES_PRECISION)

    others = [node.name for node in model.graph.node if not is_quantised(node)]
    if len(others) == len(model.graph.node):
        raise InputError(f'int8 needs layers of {_LEAST_CHANNELS} channels or more. Use fp32.')
    nncf.set_log_level(logging.ERROR)
    try:
        result = nncf.quantize(
            model,
            nncf.Dataset(files, lambda file: dict(zip(INPUTS, inputs(file), strict=False))),
            subset_size=len(files),
            preset=nncf.QuantizationPreset.MIXED,
            ignored_scope=nncf.IgnoredScope(names=others, validate=False),
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                overflow_fix=nncf.OverflowFix.DISABLE
            ),
        )
    except ASAPError:
        raise
    except Exception as error:  # Its errors, and ONNX Runtime's within it, have no common base.
        raise InputError(
            f'NNCF cannot quantise this graph ({brief(error)}). Export a .pt2.'
        ) from error
    _make_maps_unsigned(result.graph)
    return result


def _make_maps_unsigned(graph: Any) -> None:
    """Shifts signed maps by 128. With a zero point, the runtimes' int8 kernels take no others."""
    names = {node.input[2] for node in graph.node if node.op_type == 'QuantizeLinear'}
    for stored in graph.initializer:
        if stored.name in names and stored.data_type == stored.INT8:
            shifted = numpy_helper.to_array(stored).astype(np.int32) + 128
            stored.CopyFrom(numpy_helper.from_array(shifted.astype(np.uint8), stored.name))
    del graph.value_info[:]  # which holds the signed types
