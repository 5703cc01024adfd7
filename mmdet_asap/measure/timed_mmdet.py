"""How an MMDetection model is run, and which of its methods make up each stage."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from mmdet.models.roi_heads import BaseRoIExtractor
from mmengine.runner import autocast

from mmdet_asap.errors import InputError
from mmdet_asap.measure.detectors import Detector
from mmdet_asap.measure.gamma import gamma_of
from mmdet_asap.measure.heads import as_rows, find_heads
from mmdet_asap.measure.hosts.base import members
from mmdet_asap.measure.images import ground_truth
from mmdet_asap.measure.timed import TimedDetector

_TIMED_PARTS = {'data_preprocessor', 'backbone', 'neck', 'rpn_head', 'bbox_head', 'roi_head'}


def timed(detector: Detector, device: torch.device, fp16: bool = False) -> TimedDetector:
    """`fp16` runs it under autocast, as the test loop's option does."""
    model, heads = detector.model, find_heads(detector.model)
    step = partial(_under_autocast, detector, device) if fp16 else model.test_step
    has_classes = heads.rpn is None or heads.roi is not None
    parts = {name for name, part in model.named_children() if list(part.parameters())}
    return TimedDetector(
        detector.name,
        detector.images,
        device,
        load=lambda index: partial(step, detector.batch(index)),
        read=lambda samples: as_rows(samples[0].get('pred_instances')),
        methods=list(_stage_methods(model)),
        truth=ground_truth(detector.cfg, detector.dataset, detector.images)
        if has_classes
        else None,
        gamma=gamma_of(model),
        has_untimed_layers=not parts <= _TIMED_PARTS,
    )


def _under_autocast(detector: Detector, device: torch.device, batch: dict[str, Any]) -> Any:
    try:
        with autocast(device.type):
            return detector.model.test_step(batch)
    except RuntimeError as error:
        raise InputError(
            f'{detector.name} fails under its test_cfg.fp16 ({error}). '
            'Give --cfg-options test_cfg.fp16=False.'
        ) from error


def _stage_methods(model: Any) -> Iterator[tuple[Any, str, str]]:
    """Each object and method to time, and its stage. No head takes another path for these."""
    heads = find_heads(model)
    yield model, 'extract_feat', 'backbone_ms'
    for head, stage in ((heads.rpn, 'proposals_ms'), (heads.dense, 'final_nms_ms')):
        yield head, 'forward', 'convolutions_ms'
        yield head, 'predict_by_feat', stage
    if heads.roi is None:
        return
    yield heads.roi, 'predict', 'roi_head_ms'
    yield heads.box, 'predict_by_feat', 'final_nms_ms'
    for name, child in heads.roi.named_children():
        for part in members(child):
            pools = isinstance(part, BaseRoIExtractor)
            yield part, 'forward', 'pooling_ms' if pools else 'roi_layers_ms'
            if name == 'mask_head':
                yield part, 'predict_by_feat', 'masks_ms'
