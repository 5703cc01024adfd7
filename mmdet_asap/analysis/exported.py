"""Compares an exported file with the model that it was made from."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.structures import DetDataSample

from mmdet_asap.analysis.agreement import agreement, find_twins, shared_detections
from mmdet_asap.analysis.heads import as_rows
from mmdet_asap.analysis.timing import time_call
from mmdet_asap.export import Found
from mmdet_asap.export.detector import ExportedDetector

_CPU = torch.device('cpu')


class Check(NamedTuple):
    """Sums over the pictures."""

    detections: int  # the model's or the file's, whichever has more
    same: int  # but for rounding
    matched: int  # that have a partner of their label nearby
    mask_pixels: int  # that either sets, for detections that are the same
    same_mask_pixels: int
    model_ms: float
    file_ms: float


def rows_of(found: Found) -> np.ndarray:
    """(K, 6) boxes, scores and labels."""
    return np.column_stack(found[:3]).astype(np.float32)


@torch.no_grad()
def check(model: Any, detector: ExportedDetector, pictures: Sequence[np.ndarray]) -> Check:
    """The model gets the pictures as the file resizes them, since --size may have changed that."""
    rows = [_check_one(model, detector, picture) for picture in (pictures[0], *pictures)]
    return Check(*map(sum, zip(*rows[1:], strict=True)))  # the first run warms up


def _check_one(model: Any, detector: ExportedDetector, picture: np.ndarray) -> Check:
    found, file_ms = time_call(partial(detector, picture), _CPU)
    expected, model_ms = time_call(partial(_predict, model, detector, picture), _CPU)
    ours, theirs = torch.from_numpy(rows_of(found)), torch.from_numpy(as_rows(expected))
    count, either, both = max(len(ours), len(theirs)), 0, 0
    if found.masks is not None:
        twins = find_twins(ours, theirs)
        for row in (twins >= 0).nonzero()[:, 0].tolist():
            pair = found.masks[row], expected.masks[twins[row]].numpy()
            either += int(np.count_nonzero(pair[0] | pair[1]))
            both += int(np.count_nonzero(pair[0] & pair[1]))
    same = round(count * agreement(ours, theirs) / 100)
    return Check(count, same, shared_detections(ours, theirs), either, both, model_ms, file_ms)


def _predict(model: Any, detector: ExportedDetector, picture: np.ndarray) -> Any:
    pixels, (height, width), scale = detector.metadata.resize.apply(picture)
    meta = dict(img_shape=(height, width), ori_shape=picture.shape[:2], scale_factor=scale)
    planes = torch.from_numpy(pixels[:height, :width]).permute(2, 0, 1).contiguous()
    data = model.data_preprocessor(
        dict(inputs=[planes], data_samples=[DetDataSample(metainfo=meta)])
    )
    below, right = (
        whole - own for whole, own in zip(pixels.shape, data['inputs'].shape[2:], strict=False)
    )
    value = model.data_preprocessor.pad_value
    inputs = torch.nn.functional.pad(data['inputs'], (0, right, 0, below), value=value)
    return model(inputs, data['data_samples'], mode='predict')[0].pred_instances
