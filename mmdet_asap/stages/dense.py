"""A dense head's detections: select on the raw maps, decode what is selected, then NMS.

One op does all of that where it can. The rest of this file takes the same steps in torch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

from ..errors import InputError
from ..ops.arguments import as_levels, as_limit, to_device
from ..ops.by_class import Threshold, as_column, check_count, least_and_each, read_threshold
from ..ops.detections import ACTIVATIONS, MAX_STEPS, Coding, Detections, dense_op, detect
from ..ops.nms_config import NMSConfig
from ..ops.runtime.dispatch import lacks_kernel
from .candidates import Candidates, above_their_class, best_of_each_class, search_best_first
from .coders import (
    CellCoder,
    Coder,
    CornerCoder,
    DeltaCoder,
    DistanceCoder,
    DistributionCoder,
    Scale,
    Size,
    is_large,
    listed,
    rescaled,
    scores_of_large,
)
from .levels import Level, Priors, divide
from .results import Kept, check_nms, padded, run_nms, without_detections

Maps = Sequence[Tensor]

_CODINGS = {
    DeltaCoder: Coding.DELTA,
    DistanceCoder: Coding.DISTANCE,
    DistributionCoder: Coding.DISTRIBUTION,
    CornerCoder: Coding.CORNER,
    CellCoder: Coding.CELL,
}


@dataclass(frozen=True)
class DenseSettings:
    """The settings of `dense_detections`.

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
    nms: NMSConfig | None
    coder: Coder = DeltaCoder()
    activation: Literal['sigmoid', 'softmax', 'none'] | Callable[[Tensor], Tensor] = 'sigmoid'
    # Scores must exceed it, before any factor. One value, or one for each class.
    score_threshold: float | Sequence[float] = 0.05
    candidates: int | None = 1000  # None: all
    top_k_per: Literal['level', 'class', 'prior'] = 'level'
    limit: int | None = 100  # for each image, after NMS. None: all
    min_size: float = -1  # both sides must exceed it. Negative: no minimum
    class_agnostic: bool = False  # boxes of all classes compete
    background_first: bool = False  # and not last. Labels count from 0 either way
    indexed: bool = False  # a label also tells its prior: it is prior * classes + class

    def __post_init__(self) -> None:
        if self.nms is not None:
            check_nms(self.nms)
        if not (callable(self.activation) or self.activation in ACTIVATIONS):
            raise InputError(f'activation is {self.activation!r}: use one of {ACTIVATIONS}.')
        if self.top_k_per not in ('level', 'class', 'prior'):
            raise InputError(f"top_k_per is {self.top_k_per!r}: use 'level', 'class' or 'prior'.")


def dense_detections(
    class_maps: Maps,
    box_maps: Maps,
    image_sizes: Sequence[Size | None] | Tensor,
    settings: DenseSettings,
    scales: Sequence[Scale] | Tensor | None = None,
    factor_maps: Maps | None = None,
) -> Detections:
    """Selects a dense head's best priors, decodes them and runs NMS, for a batch.

    Args:
        class_maps, box_maps: for each level, (B, A * channels, H, W) and (B, A * D, H, W).
        image_sizes: as a (B, 2) tensor, they stay an input of an exported graph. So do `scales`.
        scales: for each image, what its boxes are divided by before `min_size` and NMS.
        factor_maps: for each level, (B, A, H, W) logits whose sigmoids multiply the scores, such
            as objectness or centerness.
    """
    class_maps, box_maps = as_levels('class_maps', class_maps), as_levels('box_maps', box_maps)
    factor_maps = None if factor_maps is None else as_levels('factor_maps', factor_maps)
    coding = coding_of(settings)
    if coding is None or lacks_kernel('dense_detections', class_maps[0]):
        sizes = listed(image_sizes)
        found = _in_torch(class_maps, box_maps, sizes, settings, listed(scales), factor_maps)
    else:
        found = _fused(class_maps, box_maps, image_sizes, settings, scales, factor_maps, coding)
    return without_detections(found) if settings.limit == 0 and settings.nms else found


def coding_of(settings: DenseSettings) -> Coding | None:
    """How the compiled op would decode the boxes, or None if it lacks these settings."""
    coder: Any = settings.coder
    coding = _CODINGS.get(type(coder))
    if coding is Coding.DISTRIBUTION:
        if type(coder.coder) is not DistanceCoder or coder.steps.shape[0] > MAX_STEPS:
            return None
    if coding is Coding.DELTA and any(level.table is None for level in settings.levels):
        return None  # points have no size for deltas to scale
    return None if settings.nms is None or settings.nms.is_for_tiles else coding


def _fused(
    class_maps: Maps,
    box_maps: Maps,
    image_sizes: Any,
    settings: DenseSettings,
    scales: Any,
    factor_maps: Maps | None,
    coding: Coding,
) -> Detections:
    activation, channels, per = settings.activation, settings.channels, settings.top_k_per
    if callable(activation):
        _check_fit(class_maps, box_maps, settings)
        (class_maps, channels), activation = _activated(class_maps, settings), 'none'
    coder: Any = settings.coder
    spread = coding is Coding.DISTRIBUTION
    like, candidates = class_maps[0], as_limit('candidates', settings.candidates)
    return detect(
        dense_op,
        like,
        settings,
        activation,
        coder.coder if spread else coder,
        image_sizes,
        scales,
        class_maps=class_maps,
        box_maps=box_maps,
        factor_maps=factor_maps or (),
        per_cell=[len(level.corners) // 4 for level in settings.levels],
        strides=[side for level in settings.levels for side in level.stride],
        templates=[corner for level in settings.levels for corner in level.corners],
        channels=channels,
        coding=int(coding),
        steps=to_device(coder.steps, like) if spread else None,
        per_prior=per == 'prior',
        level_quota=candidates if per == 'level' else -1,
        class_quota=candidates if per == 'class' else -1,
    )


@torch.no_grad()
def _in_torch(
    class_maps: Maps,
    box_maps: Maps,
    image_sizes: Sequence[Size | None],
    settings: DenseSettings,
    scales: Sequence[Scale] | None,
    factor_maps: Maps | None,
) -> Detections:
    _check_fit(class_maps, box_maps, settings)
    if class_maps[0].shape[0] != len(image_sizes):
        raise InputError(f'The maps have {class_maps[0].shape[0]} images: pass a size for each.')
    maps, classes = _activated(class_maps, settings)
    nms = settings.nms and settings.nms.limited_to(as_limit('limit', settings.limit))
    threshold = read_threshold('score_threshold', settings.score_threshold)
    check_count('score_thr', threshold, classes)
    check_count('iou_threshold', nms.class_ious if nms else (), classes)
    least, each = least_and_each(threshold)
    are_logits = settings.activation == 'sigmoid'

    def decode_and_nms(image: int, candidates: Candidates) -> Kept:
        scores = candidates.scores
        numbers, labels = divide(candidates.indices, classes)
        priors = Priors(settings.levels, box_maps, numbers, candidates.counts)
        if factor_maps is not None and settings.top_k_per != 'prior':
            scores = scores * priors.read(factor_maps, image)[0].sigmoid()
        boxes = priors.decode(settings.coder, box_maps, image, image_sizes[image])
        boxes = rescaled(boxes, None if scales is None else scales[image])
        tags = labels
        if settings.indexed:
            sizes = [level.shape[1:].numel() for level in maps]
            tags = candidates.indices + priors.spread(list(accumulate(sizes, initial=0)))
        if nms is None:
            large = is_large(boxes, settings.min_size) if settings.min_size >= 0 else slice(None)
            return Kept(boxes[large], scores[large], tags[large])
        scores = scores_of_large(scores, boxes, settings.min_size)
        return run_nms(Kept(boxes, scores, labels), nms, settings.class_agnostic, tags)

    if settings.top_k_per == 'prior':
        found = _best_class_of_each_prior(maps, factor_maps, classes, are_logits, threshold)
        return padded(list(map(decode_and_nms, range(len(found)), found)), maps[0].device)
    quota = as_limit('candidates', settings.candidates)
    most = None if quota < 0 else quota
    if each:
        maps = [above_their_class(level, each, are_logits) for level in maps]
    if settings.top_k_per == 'class' and most:
        maps, most = best_of_each_class(maps, classes, most), None
    images = search_best_first(
        maps,
        decode_and_nms,
        threshold=least,
        most=most,
        limit=nms.max_num if nms and not nms.merges else -1,
        are_logits=are_logits,
    )
    return padded(images, maps[0].device)


def _activated(class_maps: Maps, settings: DenseSettings) -> tuple[Maps, int]:
    """Returns score maps and their number of classes. A sigmoid keeps the order, so it waits."""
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
        cells = scores.unflatten(0, (level.shape[0], *level.shape[2:], level.shape[1] // channels))
        maps.append(cells.flatten(3).permute(0, 3, 1, 2))
    return maps, scores.shape[1]


def _best_class_of_each_prior(
    maps: Maps, factor_maps: Maps | None, classes: int, are_logits: bool, threshold: Threshold
) -> list[Candidates]:
    """Each image's candidates, in the priors' order and with their factors applied."""

    def scores_of(values: Tensor) -> Tensor:
        return values.float().sigmoid() if are_logits else values.float()

    least, each = least_and_each(threshold)
    best = [scores_of(level.unflatten(1, (-1, classes)).amax(2)) for level in maps]
    if factor_maps is not None:
        best = [a * b.float().sigmoid().view_as(a) for a, b in zip(best, factor_maps, strict=True)]
    best = [level.permute(0, 2, 3, 1).flatten(1) for level in best]
    images = []
    for image in range(maps[0].shape[0]):
        scores, indices = [], []
        for level, best_scores in zip(maps, best, strict=True):
            priors = (best_scores[image] >= least).nonzero()[:, 0]
            labels = scores_of(_rows(level[image], priors, classes)).max(1).indices
            if each:
                passing = best_scores[image, priors] >= as_column(each, level)[labels]
                priors, labels = priors[passing], labels[passing]
            scores.append(best_scores[image].index_select(0, priors))
            indices.append(labels.add_(priors, alpha=classes))
        images.append(Candidates(torch.cat(scores), torch.cat(indices), list(map(len, scores))))
    return images


def _rows(scores: Tensor, priors: Tensor, classes: int) -> Tensor:
    """Some priors' (N, C) rows of one image's (A * C, H, W) map."""
    by_template = scores.flatten(1).unflatten(0, (-1, classes))
    cells, templates = divide(priors, by_template.shape[0])
    return by_template[templates, :, cells]


def _check_fit(class_maps: Maps, box_maps: Maps, settings: DenseSettings) -> None:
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
