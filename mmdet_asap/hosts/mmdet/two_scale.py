"""Inference at two image scales, in the manner of SNIPER: each answers for a range of sizes."""

import math
from typing import Any

from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F

from ...ops import batched_nms
from ..swap import Rank, mixin

_SIZE_DIVISOR = 32  # Necks that double a map's size need this, whatever the config pads to.


@mixin('mmdet.two_scale', Rank.SCALES)
class TwoScaleMixin:
    # 'scales' has each (zoom, least size, greatest size). 'nms_cfg' and 'max_per_img' merge them.
    asap_two_scale: dict[str, Any]

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        found: list[list[InstanceData]] = [[] for _ in batch_data_samples]
        for zoom, low, high in self.asap_two_scale['scales']:
            inputs, factors = _zoomed(self, batch_inputs, zoom)
            views = [_view(sample, inputs, factors, rescale) for sample in batch_data_samples]
            results = super().predict(inputs, views, rescale=True)  # type: ignore[misc]
            for own, result, sample in zip(found, results, batch_data_samples, strict=True):
                instances = result.pred_instances
                boxes = get_box_tensor(instances.bboxes)
                area = (boxes[:, 2:] - boxes[:, :2]).float().prod(1)
                if not rescale:
                    area = area / math.prod(sample.get('scale_factor', (1, 1)))
                own.append(instances[(low**2 <= area) & (area <= high**2)])
        for sample, own in zip(batch_data_samples, found, strict=True):
            sample.pred_instances = _merged(own, self.asap_two_scale)
        return batch_data_samples


def _zoomed(detector: Any, inputs: Tensor, zoom: float) -> tuple[Tensor, tuple[float, float]]:
    """Returns the resized and padded batch, and its exact (x, y) factors."""
    if zoom == 1:
        return inputs, (1, 1)
    height, width = (max(round(side * zoom), 1) for side in inputs.shape[2:])
    resized = F.interpolate(inputs.float(), (height, width), mode='bilinear', antialias=True)
    own = getattr(detector.data_preprocessor, 'pad_size_divisor', 1)
    divisor = math.lcm(own, _SIZE_DIVISOR)
    padded = F.pad(resized.to(inputs.dtype), (0, -width % divisor, 0, -height % divisor))
    return padded, (width / inputs.shape[3], height / inputs.shape[2])


def _merged(parts: list[InstanceData], settings: dict[str, Any]) -> InstanceData:
    # An empty result may lack fields, or have other dtypes.
    merged = InstanceData.cat([part for part in parts if len(part)] or parts[:1])
    inputs = get_box_tensor(merged.bboxes), merged.scores, merged.labels.long()
    dets, keep = batched_nms(*inputs, settings['nms_cfg'], max_num=settings['max_per_img'])
    merged = merged[keep]
    merged.scores = dets[:, 4]
    if settings['nms_cfg'].get('merge'):
        merged.bboxes = dets[:, :4]
    return merged


def _view(
    sample: DetDataSample, inputs: Tensor, factors: tuple[float, float], rescale: bool
) -> DetDataSample:
    """Returns the sample of a zoomed image, whose rescaled results lie in the frame asked for."""
    (x, y), (height, width) = factors, sample.img_shape[:2]
    view = sample.new()
    scale_x, scale_y = sample.get('scale_factor', (1, 1)) if rescale else (1, 1)
    view.set_metainfo(
        dict(
            img_shape=(round(height * y), round(width * x)),
            ori_shape=sample.ori_shape if rescale else (height, width),
            scale_factor=(scale_x * x, scale_y * y),
            batch_input_shape=tuple(inputs.shape[2:]),
            pad_shape=tuple(inputs.shape[2:]),
        )
    )
    if 'border' in sample:  # CenterNet and CornerNet subtract it from their boxes.
        top, bottom, left, right = sample.border
        view.set_metainfo(dict(border=(top * y, bottom * y, left * x, right * x)))
    if 'proposals' in sample:  # Fast R-CNN is given its proposals.
        view.proposals = sample.proposals.clone()
        boxes = get_box_tensor(sample.proposals.bboxes)
        view.proposals.bboxes = boxes * boxes.new_tensor([x, y, x, y])
    return view
