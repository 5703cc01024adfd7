"""Pads the images' results into a batch, and splits a batch into images again."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.jit import is_tracing

from ..errors import InputError
from ..ops.detections import Detections
from ..ops.greedy import suppress
from ..ops.nms_config import NMSConfig
from ..ops.padding import is_mostly_padding
from ..ops.runtime.dispatch import can_read


def check_nms(nms: object) -> None:
    if not isinstance(nms, NMSConfig):
        raise InputError(f'nms is {nms!r}: pass read_rule(dict(type=..., iou_threshold=...)).')


class Kept(NamedTuple):
    """One image's boxes, scores and labels, without padding."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor


def run_nms(
    candidates: Kept, nms: NMSConfig, class_agnostic: bool, tags: Tensor | None = None
) -> Kept:
    """Runs NMS on one image's candidates. The result has any `tags` in place of their labels."""
    boxes, scores, labels = candidates
    dets, rows = suppress(boxes, scores, None if class_agnostic else labels, nms)
    return Kept(dets[:, :4], dets[:, 4], (labels if tags is None else tags).index_select(0, rows))


def without_detections(found: Sequence[Tensor]) -> Detections:
    """The same batch with no detections, for a limit of 0."""
    boxes, scores, labels, counts = found
    return Detections(boxes[:, :0], scores[:, :0], labels[:, :0], torch.zeros_like(counts))


def without_spare_rows(found: Detections) -> Detections:
    """Drops the rows that are padding in every image, so that no mask is made for them."""
    if not (can_read(found.counts) and len(found.counts)):
        return found
    longest = int(found.counts.max())
    boxes, scores, labels = (whole[:, :longest] for whole in found[:3])
    return Detections(boxes, scores, labels, found.counts)


def rows_of(batch: Tensor, rows: Tensor) -> Tensor:
    """(B, K, ...) from (B, N, ...), by each image's (B, K) numbers of rows."""
    if can_read(batch) and batch.shape[0] == 1:  # several times as fast
        return batch[0].index_select(0, rows[0])[None]
    return batch[torch.arange(batch.shape[0], device=rows.device)[:, None], rows]


def padded(images: Sequence[Kept], device: torch.device) -> Detections:
    """Stacks the images' rows into a padded batch."""
    if is_tracing():
        raise InputError(
            'A trace would fix the number of boxes that this stage keeps: trace the layers alone.'
        )
    lengths = [kept.scores.shape[0] for kept in images]
    counts = torch.tensor(lengths, dtype=torch.int64, device=device)
    if len(images) == 1:
        boxes, scores, labels = images[0]
        return Detections(boxes.contiguous()[None], scores[None], labels[None], counts)
    shape = len(images), max(lengths, default=0)
    scores = torch.zeros(shape, dtype=torch.float32, device=device)
    result = Detections(scores.new_zeros(*shape, 4), scores, counts.new_full(shape, -1), counts)
    for image, kept in enumerate(images):
        for whole, rows in zip(result[:3], kept, strict=True):
            whole[image, : lengths[image]] = rows
    return result


def per_image(counts: Tensor, *tensors: Tensor) -> list[list[Tensor]]:
    """Each image's real rows of some padded (B, K, ...) tensors. This waits for the device."""
    if is_tracing():  # a trace follows a tensor, and would take a number for a constant
        return [[whole[image, :count] for whole in tensors] for image, count in enumerate(counts)]
    lengths, rows = counts.tolist(), tensors[0].shape[1]
    if counts.is_cpu:  # where a copy for each image is cheap
        return [_own_rows(tensors, image, count) for image, count in enumerate(lengths)]
    longest = max(lengths, default=0)
    if is_mostly_padding(rows, longest):
        tensors, rows = tuple(whole.narrow_copy(1, 0, longest) for whole in tensors), longest
    cuts = [image * rows + end for image, count in enumerate(lengths) for end in (0, count)]
    parts = [whole.flatten(0, 1).tensor_split(cuts)[1::2] for whole in tensors]
    return list(map(list, zip(*parts, strict=True)))


def _own_rows(tensors: Sequence[Tensor], image: int, count: int) -> list[Tensor]:
    batch, rows = tensors[0].shape[:2]
    own = [whole[image] if count == rows else whole[image, :count] for whole in tensors]
    return [part.clone() for part in own] if is_mostly_padding(batch * rows, count) else own
