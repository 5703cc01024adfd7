"""A batch's results, padded to one length, and the way back to each image's own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.jit import is_tracing

from ..errors import InputError
from ..ops.greedy import suppress
from ..ops.padding import is_mostly_padding
from ..ops.rule import Rule


class Detections(NamedTuple):
    """Each image's detections, best first. Rows past its count are 0, with label -1."""

    boxes: Tensor  # (B, K, 4)
    scores: Tensor  # (B, K)
    labels: Tensor  # (B, K)
    counts: Tensor  # (B,)


class Kept(NamedTuple):
    """One image's rows."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor


def survivors(candidates: Kept, rule: Rule, class_agnostic: bool) -> Kept:
    boxes, scores, labels = candidates
    dets, rows = suppress(boxes, scores, None if class_agnostic else labels, rule)
    return Kept(dets[:, :4], dets[:, 4], labels.index_select(0, rows))


def padded(images: Sequence[Kept], device: torch.device) -> Detections:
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
    batch, rows = tensors[0].shape[:2]
    images = []
    for image, count in enumerate(counts.tolist()):
        own = [whole[image] if count == rows else whole[image, :count] for whole in tensors]
        if is_mostly_padding(batch * rows, count):
            own = [part.clone() for part in own]
        images.append(own)
    return images
