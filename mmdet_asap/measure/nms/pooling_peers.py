"""Other libraries' RoIAlign, for one level. Models are compiled outside the timed call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmdet_asap.measure.nms.peers import compile_openvino, onnx_session, openvino_request
from mmdet_asap.measure.timing import Call
from mmdet_asap.stages import PoolingSettings

# A level's (B, C, H, W) maps, its (R, 5) RoIs and its stride. The call gives (R, C, h, w).
PoolingPeer = Callable[[Tensor, Tensor, float, PoolingSettings], Call]


def _torchvision(maps: Tensor, rois: Tensor, stride: float, settings: PoolingSettings) -> Call:
    from torchvision.ops import roi_align

    options = settings.output_size, 1 / stride, settings.sampling_ratio, settings.aligned
    return lambda: roi_align(maps, rois, *options)


def _arrays(maps: Tensor, rois: Tensor, index: torch.dtype) -> list[Any]:
    return [tensor.contiguous().numpy() for tensor in (maps, rois[:, 1:], rois[:, 0].to(index))]


def _openvino(maps: Tensor, rois: Tensor, stride: float, settings: PoolingSettings) -> Call:
    import openvino
    from openvino import opset9

    arrays = _arrays(maps, rois, torch.int32)
    inputs = [opset9.parameter(list(array.shape), array.dtype) for array in arrays]
    ratio = max(settings.sampling_ratio, 0)
    mode = 'half_pixel_for_nn' if settings.aligned else 'asymmetric'
    node = opset9.roi_align(*inputs, *settings.output_size, ratio, 1 / stride, 'avg', mode)
    model = compile_openvino(openvino.Model([node.output(0)], inputs), torch.get_num_threads())
    request, infer = openvino_request(model, arrays)

    def call() -> Any:
        infer()
        return request.get_output_tensor().data

    return call


def _onnxruntime(maps: Tensor, rois: Tensor, stride: float, settings: PoolingSettings) -> Call:
    from onnx import TensorProto, helper

    real = TensorProto.FLOAT
    kinds = {'maps': real, 'boxes': real, 'images': TensorProto.INT64}
    node = helper.make_node(
        'RoiAlign',
        list(kinds),
        ['features'],
        output_height=settings.output_size[0],
        output_width=settings.output_size[1],
        sampling_ratio=max(settings.sampling_ratio, 0),
        spatial_scale=1 / stride,
        coordinate_transformation_mode='half_pixel' if settings.aligned else 'output_half_pixel',
    )
    graph = helper.make_graph(
        [node],
        'pooling',
        [helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()],
        [helper.make_tensor_value_info('features', real, None)],
    )
    session = onnx_session(graph, 16, torch.get_num_threads())
    feed = dict(zip(kinds, _arrays(maps, rois, torch.int64), strict=True))
    return lambda: session.run(None, feed)[0]


POOLING_PEERS: dict[str, PoolingPeer] = {
    'torchvision': _torchvision,
    'OpenVINO': _openvino,
    'ONNX Runtime': _onnxruntime,
}
