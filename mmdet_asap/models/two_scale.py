"""Inference at two image scales, in the manner of SNIPER: each answers for a range of sizes."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F

from ..errors import InputError
from ..ops import batched_nms
from ..ops.arguments import check_positive
from ..ops.rule import read_rule
from ..rescoring.options import ScoreOptions

_SOFT_NMS = dict(type='soft_nms', method='gaussian', sigma=0.55)
_SIZE_DIVISOR = 32  # Necks that double a map's size need this, whatever the config pads to.


def two_scale(
    detector_type: Any,
    zooms: Sequence[float] = (1.0, 0.6),
    valid_ranges: Sequence[Sequence[float | None]] = ((0, 180), (75, None)),
    merge_nms: Mapping[str, Any] | None = None,
    max_per_img: int = 100,
    rescorer: str | os.PathLike[str] | None = None,
    sort_rescored: bool = False,
    final_score_thr: float | Sequence[float] | None = None,
    **detector: Any,
) -> torch.nn.Module:
    """Builds a detector whose `predict` runs at each zoom. Its weights and training are unchanged.

    Args:
        detector_type: the `type` that the model had. The other keys of the model go to it.
        zooms: each scale, as a factor on the image that the test pipeline gives.
        valid_ranges: for each zoom, the least and the greatest root area of the boxes that it
            keeps, in the original image's pixels. None is no bound.
        merge_nms: the NMS across the scales. The default is Gaussian Soft-NMS with sigma 0.55.
        max_per_img: detections after the merge.
        rescorer: a file from `mmdet-asap rescore train`, which rescores the merged detections.
        sort_rescored, final_score_thr: as for `accelerated`, after the merge.
    """
    if not isinstance(zooms, list | tuple) or not zooms or len(zooms) != len(valid_ranges):
        raise InputError(f'zooms is {zooms!r}: give a list with a zoom for each of valid_ranges.')
    scales = [
        (check_positive('A zoom', zoom), *_read_range(bounds))
        for zoom, bounds in zip(zooms, valid_ranges, strict=True)
    ]
    nms_cfg = dict(_SOFT_NMS if merge_nms is None else merge_nms)
    read_rule(nms_cfg)
    scores = ScoreOptions(rescorer, sort_rescored, final_score_thr)
    model = MODELS.build(dict(detector, type=detector_type))
    # A wrapping module would change the checkpoint's keys.
    model.predict = ScaledPredictor(model, scales, nms_cfg, max_per_img)
    scores.apply(model)
    return model


def _read_range(bounds: Any) -> tuple[float, float]:
    try:
        low, high = bounds
        low, high = float(low or 0), math.inf if high is None else float(high)
    except (TypeError, ValueError):
        low = high = math.nan
    if not 0 <= low < high:
        raise InputError(f'{bounds!r} is not a valid range: give (least, greatest or None).')
    return low, high


class ScaledPredictor:
    """Stands in for a detector's `predict`. Unlike a closure, it can be copied and pickled."""

    def __init__(
        self,
        detector: Any,
        scales: Sequence[tuple[float, float, float]],
        nms_cfg: Mapping[str, Any],
        max_per_img: int,
    ) -> None:
        self.detector = detector
        self.scales = scales
        self.nms_cfg = nms_cfg
        self.max_per_img = max_per_img

    def __call__(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        found: list[list[InstanceData]] = [[] for _ in batch_data_samples]
        for zoom, low, high in self.scales:
            inputs, factors = self._zoomed(batch_inputs, zoom)
            views = [_view(sample, inputs, factors, rescale) for sample in batch_data_samples]
            results = type(self.detector).predict(self.detector, inputs, views, rescale=True)
            for own, result, sample in zip(found, results, batch_data_samples, strict=True):
                instances = result.pred_instances
                boxes = get_box_tensor(instances.bboxes)
                area = (boxes[:, 2:] - boxes[:, :2]).float().prod(1)
                if not rescale:
                    area = area / math.prod(sample.get('scale_factor', (1, 1)))
                own.append(instances[(low**2 <= area) & (area <= high**2)])
        for sample, own in zip(batch_data_samples, found, strict=True):
            sample.pred_instances = self._merge(own)
        return batch_data_samples

    def _zoomed(self, inputs: Tensor, zoom: float) -> tuple[Tensor, tuple[float, float]]:
        """The resized and padded batch, and its exact (x, y) factors."""
        if zoom == 1:
            return inputs, (1, 1)
        height, width = (max(round(side * zoom), 1) for side in inputs.shape[2:])
        resized = F.interpolate(inputs.float(), (height, width), mode='bilinear', antialias=True)
        own = getattr(self.detector.data_preprocessor, 'pad_size_divisor', 1)
        divisor = math.lcm(own, _SIZE_DIVISOR)
        padded = F.pad(resized.to(inputs.dtype), (0, -width % divisor, 0, -height % divisor))
        return padded, (width / inputs.shape[3], height / inputs.shape[2])

    def _merge(self, parts: list[InstanceData]) -> InstanceData:
        # An empty result may lack fields, or have other dtypes.
        merged = InstanceData.cat([part for part in parts if len(part)] or parts[:1])
        inputs = get_box_tensor(merged.bboxes), merged.scores, merged.labels.long()
        dets, keep = batched_nms(*inputs, self.nms_cfg, max_num=self.max_per_img)
        merged = merged[keep]
        merged.scores = dets[:, 4]
        if self.nms_cfg.get('merge'):
            merged.bboxes = dets[:, :4]
        return merged


def _view(
    sample: DetDataSample, inputs: Tensor, factors: tuple[float, float], rescale: bool
) -> DetDataSample:
    """The sample of a zoomed image. Rescaling its results gives the frame that was asked for."""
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
