"""Joins the detections on a large image's tiles."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from ...errors import InputError
from ...ops.arguments import as_numbers, as_tensor, as_whole
from ...ops.greedy import match_boxes, read_batched, suppress
from ...ops.padding import trim
from .settings import instances

_MOST_MASK_BYTES = 16 << 30  # as in paste_masks


def merge_results_by_nms(
    results: Sequence[DetDataSample],
    offsets: Sequence[Sequence[int]],
    src_image_shape: Sequence[int],
    nms_cfg: Mapping[str, Any] | None,
) -> DetDataSample:
    """Takes the arguments of MMDetection's function of this name, and needs no SAHI.

    Args:
        results: each tile's detections. They are not changed.
        offsets: the (x, y) of each tile's top left corner.
        src_image_shape: the whole image's (height, width).
        nms_cfg: as for `ops.batched_nms`, so it also takes `overlap='smaller'` and `merge=True`.
    """
    if len(results) != len(offsets) or not len(results):
        raise InputError(
            f'Got {len(results)} results and {len(offsets)} offsets: pass both for each tile.'
        )
    tiles = [_instances_of(sample, number) for number, sample in enumerate(results)]
    names = [set(tile.keys()) for tile in tiles]
    if uneven := set.union(*names) - set.intersection(*names):
        raise InputError(f'Only some tiles have {min(uneven)}: pass the results of one detector.')
    fields = {key: _joined(tiles, key) for key in tiles[0].keys() if key != 'masks'}
    boxes, labels = fields['bboxes'].float(), fields['labels']
    corners = [as_numbers('An offset', offset, 2) for offset in offsets]
    counts = torch.tensor([tile.bboxes.shape[0] for tile in tiles])
    tile_of = torch.repeat_interleave(counts)
    boxes = boxes + boxes.new_tensor(corners).repeat(1, 2)[tile_of.to(boxes.device)]

    scores, groups, rule = read_batched(boxes, fields['scores'], labels, nms_cfg)
    if rule.merges:
        *padded, rows = match_boxes(boxes, scores, groups, rule)
        dets, kept = trim(padded)
    else:
        (dets, kept), rows = suppress(boxes, scores, groups, rule), None
    fields = {key: _rows(values, kept) for key, values in fields.items()}
    fields['bboxes'] = dets[:, :4].contiguous()
    if 'masks' in tiles[0]:
        if rows is None:
            rows = torch.full_like(labels, -1, dtype=torch.int64)
            rows[kept] = torch.arange(len(kept), device=kept.device)
        parts = zip(tiles, corners, rows.split(counts.tolist()), strict=True)
        fields['masks'] = _whole_masks(list(parts), len(kept), src_image_shape)
    merged = results[0].clone()
    merged.pred_instances = instances(**fields)
    merged.pred_instances.set_metainfo(tiles[0].metainfo)
    return merged


def _instances_of(sample: Any, number: int) -> InstanceData:
    found = getattr(sample, 'pred_instances', None)
    if found is None or not all(key in found for key in ('bboxes', 'scores', 'labels')):
        raise InputError(
            f'Result {number} has no pred_instances with bboxes, scores and labels: pass what '
            'inference_detector returns.'
        )
    if isinstance(found.bboxes, np.ndarray):  # after `.numpy()`
        found = found.to_tensor()
    if not isinstance(found.bboxes, Tensor) or found.bboxes.shape[1:] != (4,):
        raise InputError(
            f'The bboxes of result {number} are no (N, 4) tensor: for rotated boxes, use '
            "MMDetection's function."
        )
    return found


def _joined(tiles: Sequence[InstanceData], key: str) -> Any:
    """`InstanceData.cat` checks each field of each tile, which takes longer than the merge."""
    parts = [getattr(tile, key) for tile in tiles]
    if all(isinstance(part, Tensor) for part in parts):
        # An empty result may have another dtype.
        return torch.cat([part for part in parts if part.shape[0]] or parts)
    return InstanceData.cat([InstanceData(field=part) for part in parts]).get('field')


def _rows(values: Any, kept: Tensor) -> Any:
    if isinstance(values, Tensor):
        return values.index_select(0, kept.to(values.device))
    return InstanceData(field=values)[kept].get('field')


def _whole_masks(parts: Sequence[tuple[Any, Any, Tensor]], count: int, shape: Any) -> Tensor:
    """For each tile, `parts` has its instances, its corner, and the row that each box went to."""
    height, width = (as_whole('src_image_shape', side) for side in shape[:2])
    if count * height * width > _MOST_MASK_BYTES:
        raise InputError(
            f'{count} masks of {height} x {width} pixels are past the limit of 16 GiB: delete '
            'pred_instances.masks, or raise the score threshold.'
        )
    whole = np.zeros((count, height, width), bool)  # its pages cost nothing until they are written
    for tile, (x, y), rows in parts:
        masks = as_tensor('masks', tile.masks).bool().cpu().numpy()
        x, y = round(x), round(y)
        for mask, row in zip(masks, rows.tolist(), strict=True):
            if row >= 0:
                visible = mask[max(-y, 0) : max(height - y, 0), max(-x, 0) : max(width - x, 0)]
                place = whole[row, max(y, 0) :, max(x, 0) :]
                place[: visible.shape[0], : visible.shape[1]] |= visible
    return torch.from_numpy(whole).to(parts[0][2].device)
