"""Other libraries' NMS and RoIAlign. Each function converts the input and compiles any model, and
returns the call to time.

Shapes: N boxes, C classes. An NMS gives the indices kept, best first.
"""

import importlib
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmdet_asap.measure.timing import Call
from mmdet_asap.predict.runtimes import openvino_core, stop_intel_telemetry
from mmdet_asap.stages import PoolingSettings

RUNTIMES = ('OpenVINO', 'ONNX Runtime')
_MODULES = {
    'torchvision': ('torchvision.ops', 'torchvision'),
    'OpenVINO': ('onnx', 'openvino'),
    'ONNX Runtime': ('onnx', 'onnxruntime'),
    'OpenCV': ('cv2',),
    'lsnms': ('lsnms',),
}


def installed() -> dict[str, str | None]:
    """Each peer's version, or None if it does not import."""
    stop_intel_telemetry()
    versions: dict[str, str | None] = {}
    for name, modules in _MODULES.items():
        try:
            *_, last = map(importlib.import_module, modules)
            versions[name] = getattr(last, '__version__', '').split('-')[0] or version(modules[-1])
        except (ImportError, RuntimeError, OSError):  # as from a torchvision for another torch
            versions[name] = None
    return versions


def batched_nms(device: torch.device) -> dict[str, Callable[..., Tensor]]:
    """The libraries' NMS of (boxes, scores, labels, IoU threshold) that run on this device."""

    def of_mmcv(boxes: Tensor, scores: Tensor, labels: Tensor, iou: float) -> Tensor:
        from mmcv.ops import batched_nms

        return batched_nms(boxes, scores, labels, dict(type='nms', iou_threshold=iou))[1]

    def of_torchvision(*arguments: Any) -> Tensor:
        from torchvision.ops import batched_nms

        return batched_nms(*arguments)

    found: dict[str, Callable[..., Tensor]] = dict(mmcv=of_mmcv, torchvision=of_torchvision)
    box, score = torch.ones(1, 4, device=device), torch.ones(1, device=device)
    for name in list(found):
        try:
            found[name](box, score, score.long(), 0.5)
        except (ImportError, OSError, RuntimeError):  # missing, or built without this device
            del found[name]
    return found


def nms(peer: str, boxes: Tensor, scores: Tensor, iou: float, limit: int) -> Call:
    if peer in RUNTIMES:
        call = multiclass_nms(peer, boxes, scores[:, None], iou, 0, limit)
        return lambda: call()[:, 2]
    library = importlib.import_module(_MODULES[peer][0])
    corners, values = boxes.cpu().numpy(), scores.cpu().numpy()
    if peer == 'OpenCV':
        rectangles = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).astype(float)
        # Its top_k cuts the candidates, which changes the result, so it has no early exit.
        return lambda: np.asarray(library.dnn.NMSBoxes(rectangles, values, 0, iou))[:limit]
    if peer == 'lsnms':
        library.nms(corners[:2], values[:2], iou)  # Older releases compile at their first call.
        return lambda: library.nms(corners, values, iou)[:limit]
    return lambda: library.nms(boxes, scores, iou)[:limit]


def multiclass_nms(
    runtime: str, boxes: Tensor, scores: Tensor, iou: float, floor: float, limit: int
) -> Call:
    """Takes (N, 4) boxes and (N, C) scores. The rows kept are (0, class, box)."""
    by_class = scores.T.contiguous().cpu().numpy()
    inputs = dict(boxes=boxes[None].contiguous().cpu().numpy(), scores=by_class[None])
    numbers = dict(limit=np.array([limit]), iou=np.array([iou], 'f'), floor=np.array([floor], 'f'))
    run = _operator(runtime, 'NonMaxSuppression', inputs, numbers, np.int64)

    def best_first() -> Any:
        rows = run()  # in the order of the classes
        ranks = -by_class[rows[:, 1], rows[:, 2]]
        if len(rows) > limit:
            best = np.argpartition(ranks, limit)[:limit]
            rows, ranks = rows[best], ranks[best]
        return rows[ranks.argsort()]

    return best_first if len(by_class) > 1 else lambda: run().copy()


def roi_align(peer: str, maps: Tensor, rois: Tensor, stride: float, how: PoolingSettings) -> Call:
    """Takes one level's (B, C, H, W) maps and its (R, 5) RoIs."""
    if peer == 'torchvision':
        from torchvision.ops import roi_align

        return partial(
            roi_align, maps, rois, how.output_size, 1 / stride, how.sampling_ratio, how.aligned
        )
    tensors = dict(maps=maps, boxes=rois[:, 1:], images=rois[:, 0].long())
    return _operator(
        peer,
        'RoiAlign',
        {name: tensor.contiguous().numpy() for name, tensor in tensors.items()},
        {},
        np.float32,
        output_height=how.output_size[0],
        output_width=how.output_size[1],
        sampling_ratio=max(how.sampling_ratio, 0),
        spatial_scale=1 / stride,
        coordinate_transformation_mode='half_pixel' if how.aligned else 'output_half_pixel',
    )


def _operator(
    runtime: str,
    kind: str,
    inputs: Mapping[str, np.ndarray],
    constants: Mapping[str, np.ndarray],
    dtype: Any,
    **attributes: Any,
) -> Call:
    """Compiles one ONNX operator for these inputs. The next call may reuse the result's memory."""
    from onnx import helper, numpy_helper

    def described(name: str, dtype: Any, shape: Any) -> Any:
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
        )

    graph = helper.make_graph(
        [helper.make_node(kind, [*inputs, *constants], ['result'], **attributes)],
        kind,
        [described(name, array.dtype, array.shape) for name, array in inputs.items()],
        [described('result', dtype, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets, threads = [helper.make_opsetid('', 16)], torch.get_num_threads()
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    if runtime == 'ONNX Runtime':
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(model, options, ['CPUExecutionProvider'])
        return lambda: session.run(None, inputs)[0]

    import openvino

    core = openvino_core()
    settings = dict(
        INFERENCE_NUM_THREADS=threads, INFERENCE_PRECISION_HINT='f32', ENABLE_CPU_PINNING=False
    )
    request = core.compile_model(core.read_model(model), 'CPU', settings).create_infer_request()
    for name, array in inputs.items():
        request.set_tensor(name, openvino.Tensor(array))
    # The base class skips a Python layer, which only converts inputs and outputs.
    infer = super(openvino.InferRequest, request).infer
    return lambda: next(iter(infer({}, share_outputs=True, decode_strings=False).values()))
