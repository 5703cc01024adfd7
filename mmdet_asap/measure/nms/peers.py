"""Other libraries' NMS. Models are compiled, and inputs converted, outside the timed call.

Shapes: N boxes, C classes. A peer returns a call that gives the indices kept, best first.
"""

import importlib
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmdet_asap.measure.timing import Call
from mmdet_asap.predict.runtimes import openvino_core

Peer = Callable[[Tensor, Tensor, float, int], Call]  # boxes, scores, IoU threshold, limit
# (N, 4) boxes, (N, C) scores, IoU and score thresholds, limit. Rows kept are (0, class, box).
ClassPeer = Callable[[Tensor, Tensor, float, float, int], Call]

_MODULES = {
    'torchvision': ('torchvision.ops', 'torchvision'),
    'OpenVINO': ('openvino',),
    'ONNX Runtime': ('onnx', 'onnxruntime'),
    'OpenCV': ('cv2',),
    'lsnms': ('lsnms',),
}


def installed() -> dict[str, str | None]:
    """Each peer's version, or None if it does not import."""
    # Both report their use over the network on import, unless they are kept from it.
    os.environ.setdefault('ORT_DISABLE_TELEMETRY', '1')
    sys.modules.setdefault('openvino_telemetry', None)  # type: ignore[arg-type]
    versions: dict[str, str | None] = {}
    for name, modules in _MODULES.items():
        try:
            last = [importlib.import_module(module) for module in modules][-1]
            versions[name] = getattr(last, '__version__', '').partition('-')[0] or version(
                modules[-1]
            )
        except (ImportError, RuntimeError, OSError):  # as from a torchvision for another torch
            versions[name] = None
    return versions


def _torchvision(boxes: Tensor, scores: Tensor, iou: float, limit: int) -> Call:
    from torchvision.ops import nms

    return lambda: nms(boxes, scores, iou)[:limit]


def _torchvision_by_label(boxes: Tensor, scores: Tensor, labels: Tensor, iou: float) -> Call:
    from torchvision.ops import batched_nms

    return partial(batched_nms, boxes, scores, labels, iou)


def _opencv(boxes: Tensor, scores: Tensor, iou: float, limit: int) -> Call:
    import cv2

    rectangles = torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1).double().cpu().numpy()
    values = scores.cpu().numpy()
    # Its top_k cuts the candidates, which changes the result, so it has no early exit.
    return lambda: np.asarray(cv2.dnn.NMSBoxes(rectangles, values, 0, iou))[:limit]  # type: ignore[arg-type]


def _lsnms(boxes: Tensor, scores: Tensor, iou: float, limit: int) -> Call:
    import lsnms

    corners, values = boxes.cpu().numpy(), scores.cpu().numpy()
    lsnms.nms(corners[:2], values[:2], iou)  # Older releases compile at their first call.
    return lambda: lsnms.nms(corners, values, iou)[:limit]


def _arrays(boxes: Tensor, scores: Tensor) -> list[Any]:
    return [tensor[None].contiguous().cpu().numpy() for tensor in (boxes, scores.T)]


def _openvino(boxes: Tensor, scores: Tensor, iou: float, floor: float, limit: int) -> Call:
    arrays = _arrays(boxes, scores)
    shapes = tuple(array.shape for array in arrays)
    model = _openvino_model(shapes, iou, floor, limit, torch.get_num_threads())
    request, infer = openvino_request(model, arrays)
    rows, count = model.outputs

    def call() -> Any:
        infer()
        kept = min(request.get_tensor(count).data[0], limit)
        return request.get_tensor(rows).data[:kept].copy()  # The next call reuses that memory.

    return call


@cache
def _openvino_model(shapes: Any, iou: float, floor: float, limit: int, threads: int) -> Any:
    import openvino
    from openvino import opset9

    inputs = [opset9.parameter(list(shape), np.float32) for shape in shapes]
    numbers = np.array([limit]), np.array([iou], 'f'), np.array([floor], 'f')
    node = opset9.non_max_suppression(
        *inputs, *map(opset9.constant, numbers), sort_result_descending=shapes[1][1] > 1
    )
    return compile_openvino(openvino.Model([node.output(0), node.output(2)], inputs), threads)


def compile_openvino(model: Any, threads: int) -> Any:
    settings = {
        'PERFORMANCE_HINT': 'LATENCY',
        'INFERENCE_NUM_THREADS': threads,
        'INFERENCE_PRECISION_HINT': 'f32',
        'ENABLE_CPU_PINNING': False,
    }
    return openvino_core().compile_model(model, 'CPU', settings)


def openvino_request(model: Any, arrays: list[Any]) -> tuple[Any, Call]:
    """A request that holds these inputs, and the call that runs it."""
    import openvino

    request = model.create_infer_request()
    for index, array in enumerate(arrays):
        request.set_input_tensor(index, openvino.Tensor(array))
    # The base class skips a Python layer, which only converts inputs and outputs.
    infer = super(openvino.InferRequest, request).infer
    return request, partial(infer, {}, share_outputs=True, decode_strings=False)


def _onnxruntime(boxes: Tensor, scores: Tensor, iou: float, floor: float, limit: int) -> Call:
    session = _nms_session(iou, floor, limit, torch.get_num_threads())
    feed = dict(zip(('boxes', 'scores'), _arrays(boxes, scores), strict=True))
    if scores.shape[1] == 1:
        return lambda: session.run(None, feed)[0]

    def call() -> Any:
        (rows,) = session.run(None, feed)  # in the order of the classes
        ranks = -feed['scores'][0, rows[:, 1], rows[:, 2]]
        if len(rows) > limit:
            best = np.argpartition(ranks, limit)[:limit]
            rows, ranks = rows[best], ranks[best]
        return rows[ranks.argsort()]

    return call


@cache
def _nms_session(iou: float, floor: float, limit: int, threads: int) -> Any:
    from onnx import TensorProto, helper

    real, whole = TensorProto.FLOAT, TensorProto.INT64
    numbers = {'limit': (whole, limit), 'iou': (real, iou), 'floor': (real, floor)}
    graph = helper.make_graph(
        [helper.make_node('NonMaxSuppression', ['boxes', 'scores', *numbers], ['rows'])],
        'nms',
        [helper.make_tensor_value_info(name, real, None) for name in ('boxes', 'scores')],
        [helper.make_tensor_value_info('rows', whole, None)],
        [helper.make_tensor(name, kind, [1], [value]) for name, (kind, value) in numbers.items()],
    )
    return onnx_session(graph, 11, threads)


def onnx_session(graph: Any, opset: int, threads: int) -> Any:
    import onnxruntime
    from onnx import helper

    model = helper.make_model(graph, opset_imports=[helper.make_opsetid('', opset)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=['CPUExecutionProvider']
    )


def _one_class(peer: ClassPeer) -> Peer:
    def prepare(boxes: Tensor, scores: Tensor, iou: float, limit: int) -> Call:
        call = peer(boxes, scores[:, None], iou, 0, limit)
        return lambda: call()[:, 2]

    return prepare


LABEL_PEERS = {'torchvision': _torchvision_by_label}
CLASS_PEERS: dict[str, ClassPeer] = {'OpenVINO': _openvino, 'ONNX Runtime': _onnxruntime}
PEERS: dict[str, Peer] = {
    'torchvision': _torchvision,
    **{name: _one_class(peer) for name, peer in CLASS_PEERS.items()},
    'OpenCV': _opencv,
    'lsnms': _lsnms,
}
