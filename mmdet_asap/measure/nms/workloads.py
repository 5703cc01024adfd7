"""Inputs of any size for the ops, made from the recorded outputs. All are seeded."""

import math
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import torch
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from mmdet_asap.measure.proposals import Maps, ProposalStage

_PER_IMAGE = 12_000


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def best_proposals(stage: ProposalStage, image: dict[str, Any]) -> tuple[Tensor, ...]:
    """The boxes, scores and anchor ids of an image's best candidates before NMS, best first."""
    # Twice as many leaves enough after boxes without area are dropped.
    levels = stage.candidates(image['rpn'], image['meta'], 2 * _PER_IMAGE)
    boxes, logits, _, ids = map(torch.cat, zip(*levels, strict=True))
    logits, best = logits.topk(min(_PER_IMAGE, len(logits)))
    return boxes[best], logits.sigmoid(), ids[best]


def real_boxes(images: Sequence[tuple[Tensor, ...]], count: int, first: int) -> list[Tensor]:
    """`count` rows of image `first`'s `best_proposals`, shuffled.

    If it has too few, the next images lie beside it in a grid, as in a tiled photograph.
    """
    tiles = list(islice(cycle(images), first, first + math.ceil(count / len(images[first][0])) * 2))
    pitch = max(float(boxes.max()) for boxes, _, _ in tiles) + 1
    side = math.ceil(math.sqrt(len(tiles) / 2))
    placed = [
        (boxes + pitch * boxes.new_tensor([i % side, i // side] * 2), scores, ids)
        for i, (boxes, scores, ids) in enumerate(tiles)
    ]
    columns = [torch.cat(column)[:count] for column in zip(*placed, strict=True)]
    order = torch.randperm(len(columns[0]), generator=seeded(first)).to(columns[0].device)
    return [column[order] for column in columns]


def scattered_boxes(count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Boxes of 8 to 64 pixels at an even density: one to each 32 x 32 pixels."""
    numbers = torch.rand(count, 4, generator=seeded(seed))
    corners = numbers[:, :2] * 32 * math.sqrt(count)
    scores = (torch.randperm(count, generator=seeded(seed)) + 1) / count
    return torch.cat([corners, corners + 8 + 56 * numbers[:, 2:]], 1), scores


def box_head_outputs(head: Any, image: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The (N, 1 or C, 4) boxes and (N, C + 1) scores that a box head hands to its NMS."""
    (result,) = head.predict_by_feat(**image['box'], batch_img_metas=[image['meta']])
    return get_box_tensor(result.bboxes).unflatten(1, (-1, 4)), result.scores


def with_classes(boxes: Tensor, scores: Tensor, classes: int, seed: int) -> tuple[Tensor, Tensor]:
    """`box_head_outputs` as (N, 4C) boxes and (N, C + 1) scores, for another number of classes.

    Each real class splits into several that take its box and divide its score unevenly.
    """
    real = scores.shape[1] - 1
    parents = (torch.arange(classes) % real).to(scores.device)
    weights = (2 * torch.randn(len(scores), classes, generator=seeded(seed))).exp().to(scores)
    totals = scores.new_zeros(len(scores), real).index_add_(1, parents, weights)
    split = scores[:, parents] * weights / totals[:, parents]
    per_class = boxes.expand(-1, real, -1)[:, parents].flatten(1)
    return per_class, torch.cat([split, scores[:, -1:]], 1)


def as_batch(images: Sequence[Maps]) -> Maps:
    """Several images' RPN outputs as one batch. The padding has low scores."""
    outputs = []
    for output, filler in zip(zip(*images, strict=True), (-1e4, 0), strict=True):
        levels = []
        for maps in zip(*output, strict=True):
            height, width = (max(m.shape[axis] for m in maps) for axis in (2, 3))
            pads = [(0, width - m.shape[3], 0, height - m.shape[2]) for m in maps]
            padded = zip(maps, pads, strict=True)
            levels.append(torch.cat([torch.nn.functional.pad(*p, value=filler) for p in padded]))
        outputs.append(levels)
    return outputs
