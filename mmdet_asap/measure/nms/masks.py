"""The benchmark's cases for pasting masks: a detector's real boxes, with seeded blobs in them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from mmdet.models.roi_heads import FCNMaskHead
from mmdet.structures.bbox import get_box_tensor
from mmdet.structures.mask import encode_mask_results
from mmengine import ConfigDict
from pycocotools.mask import decode
from torch import Tensor

from mmdet_asap import ops
from mmdet_asap.measure.heads import find_heads
from mmdet_asap.measure.nms.cases import FLOOR, Case
from mmdet_asap.measure.nms.recording import Recording
from mmdet_asap.measure.nms.workloads import seeded
from mmdet_asap.measure.timing import Call

_COUNT = 100
_SIDE = 28
_SIZES = ((480, 640), (1080, 1920))


def mask_cases(recordings: Sequence[Recording], device: torch.device) -> Iterator[Case]:
    """Nothing but on the CPU, and for a two-stage detector that finds something."""
    found = (_detected_boxes(r) for r in recordings if device.type == 'cpu')
    detected = next((boxes for boxes in found if len(boxes)), None)
    if detected is None:
        return
    shares = detected[torch.randint(len(detected), (_COUNT,), generator=seeded(0))]
    head, logits = FCNMaskHead(num_convs=0, class_agnostic=True), _blobs()
    for size in _SIZES:
        boxes = shares * torch.tensor(size[::-1] * 2)
        stock = partial(_stock, head, logits, boxes, size)
        pixels = partial(_ours, ops.paste_masks, logits, boxes, size)
        name = f'{_COUNT} masks, {size[1]} x {size[0]}'
        zeros = partial(torch.zeros, _COUNT, *size, dtype=torch.bool)
        yield Case(name, {'stock': [stock], 'ours': [pixels], FLOOR: [zeros]}, _edges)
        rivals: dict[str, list[Call]] = {
            'stock, then pycocotools': [partial(_encoded, stock)],
            'ours, then pycocotools': [partial(_encoded, pixels)],
            'ours': [partial(_ours, ops.paste_masks_rle, logits, boxes, size)],
        }
        yield Case(f'{name}, as RLE', rivals, _edges)


def _detected_boxes(recording: Recording) -> Tensor:
    """The detections of all images, in shares of their image's width and height."""
    heads, shares = find_heads(recording.detector.model), [torch.empty(0, 4)]
    for image in recording.images:
        if image.get('box'):
            (result,) = heads.box.predict_by_feat(
                **image['box'], batch_img_metas=[image['meta']], rcnn_test_cfg=heads.roi.test_cfg
            )
            height, width = image['meta']['img_shape'][:2]
            shares.append(get_box_tensor(result.bboxes) / torch.tensor([width, height] * 2))
    return torch.cat(shares)


def _blobs() -> Tensor:
    """(N, 1, h, w) logits of discs with uneven rims. Each fills about half of its box."""
    axis = torch.linspace(-1, 1, _SIDE)
    bumps = torch.randn(_COUNT, 1, 6, 6, generator=seeded(1))
    rims = 0.85 + 0.25 * torch.nn.functional.interpolate(bumps, _SIDE, mode='bicubic')
    return 12 * (rims - torch.hypot(axis, axis[:, None]))


def _stock(head: Any, logits: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    meta, cfg = dict(ori_shape=size, scale_factor=(1, 1)), ConfigDict(mask_thr_binary=0.5)
    return head._predict_by_feat_single(logits, boxes, None, meta, cfg)


def _ours(op: Any, logits: Tensor, boxes: Tensor, size: tuple[int, int]) -> Any:
    return op(logits[:, 0].sigmoid(), boxes, size)


def _encoded(paste: Call) -> Any:
    return encode_mask_results(paste().numpy())


def _edges(masks: Any) -> Tensor:
    """Where runs start and end. That tells masks apart in far fewer numbers than their pixels."""
    edges = []
    for index, mask in enumerate(masks):
        pixels = (decode(mask) if isinstance(mask, dict) else mask.numpy()).ravel('K')
        edges.append(index * pixels.size + np.flatnonzero(np.diff(pixels, prepend=False)))
    return torch.from_numpy(np.concatenate(edges))
