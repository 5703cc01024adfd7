"""Quantises the marked layers of an ONNX graph with NNCF, as QuantizeLinear and its inverse."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..predict.metadata import INPUTS, TAKES_PRECISION
from ..predict.runtimes import stop_intel_telemetry

stop_intel_telemetry()

import nncf  # noqa: E402

# Narrower layers, such as depthwise ones, wait for memory. They gain little and add most error.
_LEAST_CHANNELS = 32
_BETWEEN_LAYERS = 'Add', 'Relu', 'MaxPool', 'Reshape', 'Resize'  # through which bytes may flow


def quantize(model: Any, files: Sequence[Any], inputs: Callable[[Any], list[np.ndarray]]) -> Any:
    """Returns an int8 copy of an `onnx.ModelProto`.

    `inputs(file)` gives the graph's inputs. Only one file's, and its maps, are held at a time.
    """
    shapes = {weight.name: weight.dims for weight in model.graph.initializer}

    def is_quantised(node: Any) -> bool:
        if node.op_type == 'Conv':
            suits = node.input[1] in shapes and shapes[node.input[1]][1] >= _LEAST_CHANNELS
        else:
            suits = node.op_type in ('Gemm', *_BETWEEN_LAYERS)
        return suits and node.name.startswith(TAKES_PRECISION)

    others = [node.name for node in model.graph.node if not is_quantised(node)]
    nncf.set_log_level(logging.ERROR)
    return nncf.quantize(
        model,
        nncf.Dataset(files, lambda file: dict(zip(INPUTS, inputs(file), strict=False))),
        subset_size=len(files),
        preset=nncf.QuantizationPreset.MIXED,
        ignored_scope=nncf.IgnoredScope(names=others, validate=False),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.DISABLE
        ),
    )
