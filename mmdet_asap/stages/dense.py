"""A dense head's detections: select on the raw maps, decode what is selected, then NMS."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ..errors import InputError
from ..ops.decoding import decode_anchors, frame
from ..ops.rule import Rule
from .candidates import Candidates, best_of_each_class, search_best_first
from .coders import Coder, DeltaCoder
from .frames import Scale, Size, is_large, rescaled, scores_of_large
from .levels import Level
from .results import Detections, Kept, padded, survivors
from .sites import Sites, divide

Maps = Sequence[Tensor]


@dataclass(frozen=True)
class DenseSettings:
    """
    Attributes:
        nms: None gives the candidates as they are, level after level.
        channels: the class maps' channels for each prior.
        activation: turns those into scores. 'softmax' drops the background's, and a function
            takes (priors, channels).
        top_k_per: 'level' and 'class' take that many `candidates` of each. 'prior' takes every
            prior's best class whose score, times its factor, is at least `score_threshold`.
    """

    levels: tuple[Level, ...]
    channels: int
    nms: Rule | None
    coder: Coder = DeltaCoder()
    activation: Literal['sigmoid', 'softmax', 'none'] | Callable[[Tensor], Tensor] = 'sigmoid'
    score_threshold: float = 0.05  # scores must exceed it, before any factor
    candidates: int | None = 1000  # None: all
    top_k_per: Literal['level', 'class', 'prior'] = 'level'
    limit: int | None = 100  # for each image, after NMS. None: all
    min_size: float = -1  # both sides must exceed it. Negative: no minimum
    class_agnostic: bool = False  # boxes of all classes compete
    background_first: bool = False  # and not last. Labels count from 0 either way


@torch.no_grad()
def dense_detections(
    class_maps: Maps,
    box_maps: Maps,
    image_sizes: Sequence[Size | None],
    settings: DenseSettings,
    scales: Sequence[Scale] | None = None,
    factor_maps: Maps | None = None,
) -> Detections:
    """
    Args:
        class_maps, box_maps: for each level, (B, A * channels, H, W) and (B, A * D, H, W).
        scales: for each image, what its boxes are divided by before `min_size` and NMS.
        factor_maps: for each level, (B, A, H, W) logits whose sigmoids multiply the scores, such
            as objectness or centerness.
    """
    _check_fit(class_maps, box_maps, len(image_sizes), settings)
    maps, classes = _activated(class_maps, settings)
    factored = factor_maps is not None and settings.top_k_per != 'prior'
    compiled = _has_compiled_decoding(box_maps, settings)
    rule = settings.nms and settings.nms.limited_to(settings.limit or -1)

    def survivors_of(image: int, candidates: Candidates) -> Kept:
        size, scale = image_sizes[image], None if scales is None else scales[image]
        scores = candidates.scores
        if factored or not compiled:
            priors, labels = divide(candidates.indices, classes)
            sites = Sites(settings.levels, box_maps, priors, candidates.counts)
        if factored:
            scores = scores * sites.read(factor_maps or (), image)[0].sigmoid()
        if compiled:
            boxes, labels = _decode(candidates, classes, box_maps, image, size, scale, settings)
        else:
            boxes = rescaled(sites.decode(settings.coder, box_maps, image, size), scale)
        if rule is None:
            large = is_large(boxes, settings.min_size) if settings.min_size >= 0 else slice(None)
            return Kept(boxes[large], scores[large], labels[large])
        scores = scores if compiled else scores_of_large(scores, boxes, settings.min_size)
        kept = survivors(Kept(boxes, scores, labels), rule, settings.class_agnostic)
        return Kept(*(rows[:0] for rows in kept)) if settings.limit == 0 else kept

    if settings.top_k_per == 'prior':
        found = _best_class_of_each_prior(maps, factor_maps, classes, settings)
        return padded(list(map(survivors_of, range(len(found)), found)), maps[0].device)
    most = settings.candidates
    if settings.top_k_per == 'class' and most:
        maps, most = best_of_each_class(maps, classes, most), None
    images = search_best_first(
        maps,
        survivors_of,
        threshold=settings.score_threshold,
        most=most,
        limit=rule.max_num if rule else -1,
        are_logits=settings.activation == 'sigmoid',
    )
    return padded(images, maps[0].device)


def _activated(class_maps: Maps, settings: DenseSettings) -> tuple[Maps, int]:
    """The maps to select on, and their C. A sigmoid keeps the order, so it waits."""
    activation, channels = settings.activation, settings.channels
    if activation in ('sigmoid', 'none'):
        return class_maps, channels
    maps = []
    for level in class_maps:
        rows = level.permute(0, 2, 3, 1).reshape(-1, channels).float()
        if callable(activation):
            scores = activation(rows)
        else:
            scores = rows.softmax(-1)[:, slice(1, None) if settings.background_first else slice(-1)]
        priors = level.shape[1:].numel() // channels
        maps.append(scores.unflatten(0, (level.shape[0], 1, priors)).permute(0, 3, 1, 2))
    return maps, maps[0].shape[1]


def _best_class_of_each_prior(
    maps: Maps, factor_maps: Maps | None, classes: int, settings: DenseSettings
) -> list[Candidates]:
    """Each image's candidates, in the priors' order and with their factors applied."""

    def scores_of(values: Tensor) -> Tensor:
        return values.float().sigmoid() if settings.activation == 'sigmoid' else values.float()

    best = [scores_of(level.unflatten(1, (-1, classes)).amax(2)) for level in maps]
    if factor_maps is not None:
        best = [a * b.float().sigmoid().view_as(a) for a, b in zip(best, factor_maps, strict=True)]
    best = [level.permute(0, 2, 3, 1).flatten(1) for level in best]
    images = []
    for image in range(maps[0].shape[0]):
        scores, indices = [], []
        for level, best_scores in zip(maps, best, strict=True):
            priors = (best_scores[image] >= settings.score_threshold).nonzero()[:, 0]
            labels = scores_of(_rows(level[image], priors, classes)).max(1).indices
            scores.append(best_scores[image].index_select(0, priors))
            indices.append(labels.add_(priors, alpha=classes))
        images.append(Candidates(torch.cat(scores), torch.cat(indices), list(map(len, scores))))
    return images


def _rows(scores: Tensor, priors: Tensor, classes: int) -> Tensor:
    """Some priors' (N, C) rows of one image's (A * C, H, W) map."""
    by_template = scores.flatten(1).unflatten(0, (-1, classes))
    cells, templates = divide(priors, by_template.shape[0])
    return by_template[templates, :, cells]


def _has_compiled_decoding(box_maps: Maps, settings: DenseSettings) -> bool:
    anchored = settings.levels[0].table is not None and isinstance(settings.coder, DeltaCoder)
    return anchored and settings.nms is not None and box_maps[0].is_cpu


def _decode(
    candidates: Candidates,
    classes: int,
    box_maps: Maps,
    image: int,
    size: Size | None,
    scale: Scale | None,
    settings: DenseSettings,
) -> tuple[Tensor, Tensor]:
    """Boxes and labels, in one compiled call that also drops the small ones."""
    coder: Any = settings.coder
    tables: list[Any] = [level.table for level in settings.levels]
    return decode_anchors(
        box_maps,
        tables,
        image,
        candidates.indices,
        candidates.counts,
        classes=classes,
        image_frame=frame(size if coder.clip else None, (1.0, 1.0) if scale is None else scale),
        means=coder.means,
        stds=coder.stds,
        min_bbox_size=settings.min_size,
        log_ratio_range=coder.log_ratio_range,
    )


def _check_fit(class_maps: Maps, box_maps: Maps, images: int, settings: DenseSettings) -> None:
    templates = [level.templates.shape[0] for level in settings.levels]
    if len(templates) != len(class_maps):
        raise InputError(
            f'Got {len(class_maps)} maps for priors on {len(templates)} levels: give the prior '
            'generator one stride for each map.'
        )
    sizes = [[tuple(level.shape[2:]) for level in maps] for maps in (class_maps, box_maps)]
    if sizes[0] != sizes[1]:
        raise InputError(
            f'The class maps have sizes {sizes[0]} and the box maps {sizes[1]}: pass equal ones.'
        )
    channels = [level.shape[1] for level in class_maps]
    if channels != [count * settings.channels for count in templates]:
        raise InputError(
            f'Class maps of {channels} channels do not fit {templates} priors a cell with '
            f'{settings.channels} scores each: match the prior generator to the head.'
        )
    if class_maps[0].shape[0] != images:
        raise InputError(f'The maps have {class_maps[0].shape[0]} images: pass a size for each.')
