"""The detections of SOLO and SOLOv2, in which each cell of some grids has class scores and a map.

A map is made once for a cell that has a candidate, and is kept only as a mask. On the CPU that is a
bit for each of its h × w cells. The maps of the detections are made again at the end.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.detections import Detections
from ..ops.mask_bits import mask_overlaps, pack_masks
from ..ops.runtime.dispatch import can_read
from .results import rows_of, without_spare_rows
from .whole_masks import WholeMaskSettings, chunks

_ABSENT = -1.0  # the score of what is no candidate


@dataclass(frozen=True)
class SOLOSettings:
    """The settings of `solo_detections`.

    Attributes:
        min_areas: for each level, what the cells of a mask must outnumber.
        candidates: how many of the best go through matrix NMS. None: all.
        kernel, sigma: how that lowers the score of a mask that overlaps a better one.
        final_threshold: what a score must then reach. 0 or less: nothing.
        limit: for each image. None: all.
    """

    masks: WholeMaskSettings
    min_areas: tuple[float, ...]
    score_threshold: float
    candidates: int | None
    kernel: Literal['gaussian', 'linear']
    sigma: float
    final_threshold: float
    limit: int | None


def solo_detections(
    score_maps: Sequence[Tensor],
    maps_of: Callable[[Tensor], Tensor],
    map_size: Sequence[int],
    settings: SOLOSettings,
) -> tuple[Detections, Tensor]:
    """Returns the detections, whose boxes are zeros, and their (B, K, h, w) maps.

    Args:
        score_maps: for each level, (B, C, S, S) probabilities.
        maps_of: gives the (B, N, h, w) probabilities of (B, N) cells, numbered level after level.
        map_size: h and w.
    """
    scores = torch.cat([level.detach().float().flatten(2) for level in score_maps], 2).mT
    pairs = zip(score_maps, settings.min_areas, strict=True)
    min_areas = torch.cat([scores.new_full([own.shape[2:].numel()], n) for own, n in pairs])
    scores = torch.where(scores > settings.score_threshold, scores, _ABSENT)
    _, cells = _best(scores.amax(2), None)
    scores, classes = rows_of(scores, cells), scores.shape[2]

    each = scores.shape[0] * map_size[0] * map_size[1]
    parts = [
        _measured(maps_of(cells[:, part]).detach().flatten(2), settings.masks.threshold)
        for part in chunks(cells.shape[1], each, scores)
    ]
    masks, areas, sums = (torch.cat(own, 1) for own in zip(*parts, strict=True))
    is_candidate = (scores > _ABSENT) & (areas > min_areas[cells])[..., None]
    areas = areas.clamp(min=1)
    scores = torch.where(is_candidate, scores * (sums / areas)[..., None], _ABSENT)
    scores, places = _best(scores.flatten(1), settings.candidates)
    rows, labels = places // classes, places % classes

    shared = _shared_cells(rows_of(masks, rows), labels)
    decayed = scores * _decay(shared, areas.gather(1, rows), settings)
    is_kept = scores > _ABSENT
    if settings.final_threshold > 0:
        is_kept = is_kept & (decayed >= settings.final_threshold)
    limit = settings.limit or scores.shape[1]
    if can_read(scores):  # a graph keeps the limit, so that its sizes are fixed from here on
        limit = min(limit, scores.shape[1])
    scores, order = F.pad(torch.where(is_kept, decayed, _ABSENT), (0, limit), value=_ABSENT).topk(
        limit
    )
    is_kept = scores != _ABSENT
    order = torch.where(is_kept, order, 0)
    scores, labels = scores.clamp(min=0), torch.where(is_kept, labels.gather(1, order), -1)
    boxes = scores.new_zeros(*scores.shape, 4)
    found = without_spare_rows(Detections(boxes, scores, labels, is_kept.sum(1)))
    kept = cells.gather(1, rows.gather(1, order[:, : found.scores.shape[1]]))
    return found, maps_of(kept).detach()


def _best(scores: Tensor, most: int | None) -> tuple[Tensor, Tensor]:
    """Each image's best scores and their places, as many as the fullest image has candidates."""
    size = scores.shape[1]
    # An exporter would have to know whether a size is 0 or 1, so it is neither.
    least = 1 if most == 1 else 2
    count = (scores > _ABSENT).sum(1).max().clamp(min=least, max=most).item()
    torch._check(count >= least)
    torch._check(count <= size)
    return scores.topk(count)  # type: ignore[arg-type]


def _measured(maps: Tensor, threshold: float) -> tuple[Tensor, ...]:
    """The masks of (B, N, cells) maps, their areas, and the sums of their values."""
    if maps.is_cpu and can_read(maps):
        results = pack_masks(maps.flatten(0, 1), threshold)
        return tuple(own.unflatten(0, maps.shape[:2]) for own in results)
    masks = maps > threshold
    return masks, masks.float().sum(2), torch.where(masks, maps, 0.0).sum(2)


def _shared_cells(masks: Tensor, labels: Tensor) -> Tensor:
    """(B, N, N) how many cells each mask shares with each later one of its label."""
    if masks.dtype != torch.bool:
        return torch.stack(list(map(mask_overlaps, masks, labels)))
    parts = chunks(masks.shape[2], masks.shape[0] * masks.shape[1], masks)
    products = (own @ own.mT for own in (masks[:, :, part].float() for part in parts))
    shared = sum(products, next(products))
    places = torch.arange(labels.shape[1], device=labels.device)
    competes = (labels[:, :, None] == labels[:, None]) & (places[:, None] < places)
    return torch.where(competes, shared, 0.0)


def _decay(shared: Tensor, areas: Tensor, settings: SOLOSettings) -> Tensor:
    """Matrix NMS's factor on each score. A mask that is itself overlapped weighs less on others."""
    ious = shared / (areas[:, :, None] + areas[:, None] - shared)
    worst = ious.amax(1)[:, :, None]
    if settings.kernel == 'linear':
        return ((1 - ious) / (1 - worst)).amin(1)
    return (-settings.sigma * (ious * ious - worst * worst).amax(1)).exp()
