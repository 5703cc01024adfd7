"""From a head's raw outputs to a batch's final detections, in one compiled call.

`stages.dense_detections` and `stages.final_boxes` call these, and describe the settings.
Shapes: B images, A templates a cell, H x W cells, C classes, R RoIs, K rows of a result.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from .arguments import as_limit, as_numbers, check_threshold
from .by_class import least_and_each, read_threshold
from .decoding import LOG_RATIO_RANGE, coder_numbers, frame_rows, frames
from .padding import floats, longs, padded_size
from .rule import Rule, hard_rule, soft_rule
from .runtime.dispatch import can_read, declare
from .runtime.self_check import Samples

MAX_STEPS = 32  # core/head.h's kMaxSteps
ACTIVATIONS = 'none', 'sigmoid', 'softmax'
# With no limit, a CPU result gets this much room at first. More costs another call.
_FIRST_ROOM, _GROWTH = 1 << 14, 8
_MAX_NUM = 14  # its place among the arguments that both ops end in


class Coding(IntEnum):
    DELTA = 0
    DISTANCE = 1
    DISTRIBUTION = 2
    CORNER = 3
    CELL = 4


class Detections(NamedTuple):
    """Each image's detections, best first. Rows past its count are 0, with label -1."""

    boxes: Tensor  # (B, K, 4)
    scores: Tensor  # (B, K)
    labels: Tensor  # (B, K)
    counts: Tensor  # (B,)


class Options(NamedTuple):
    """What both ops take."""

    image_sizes: Any  # (height, width) pairs or a (B, 2) tensor
    scales: Any  # None, (x, y) pairs or a (B, 2) tensor
    clip: bool
    activation: str
    background_first: bool
    score_threshold: float | Sequence[float]
    min_size: float
    class_agnostic: bool
    rule: Rule  # its max_num is the limit
    means: Sequence[float] = (0.0, 0.0, 0.0, 0.0)
    stds: Sequence[float] = (1.0, 1.0, 1.0, 1.0)
    log_ratio_range: Sequence[float] = LOG_RATIO_RANGE


def dense_detections(
    class_maps: Sequence[Tensor],
    box_maps: Sequence[Tensor],
    factor_maps: Sequence[Tensor],
    options: Options,
    *,
    templates: Sequence[Sequence[float]],
    strides: Sequence[Sequence[float]],
    channels: int,
    coding: Coding,
    steps: Tensor | None = None,
    per_prior: bool = False,
    level_quota: int | None = None,
    class_quota: int | None = None,
) -> Detections:
    """
    Args:
        class_maps, box_maps, factor_maps: (B, A * depth, H, W) for each level. No factors: empty.
        templates, strides: for each level, 4A corners on the first cell, and an (x, y).
        steps: a distribution's distances, in strides.
        level_quota, class_quota: how many of each one's best are candidates. None: all.
    """
    if not class_maps:
        raise InputError('Got no class maps: pass one for each level.')
    like = class_maps[0]
    own = (
        class_maps,
        box_maps,
        factor_maps,
        [len(corners) // 4 for corners in templates],
        [side for stride in strides for side in stride],
        [corner for corners in templates for corner in corners],
        channels,
        int(coding),
        steps if steps is None or steps.device == like.device else steps.to(like.device),
        per_prior,
        as_limit('candidates', level_quota),
        as_limit('candidates', class_quota),
    )
    return _detect(_dense_detections, like, own, options)


def box_detections(
    rois: Sequence[Tensor], logits: Sequence[Tensor], deltas: Sequence[Tensor], options: Options
) -> Detections:
    """
    Args:
        rois: (R, 4) for an image, or (B, R, 4) for several. A fifth column in front is ignored.
        logits: likewise, with C + 1 columns.
        deltas: likewise, with 4, 4C or 4C + 4 columns. Empty: the RoIs are the boxes.
    """
    return _detect(_box_detections, rois[0], (rois, logits, deltas), options)


def _detect(op: Callable[..., Any], like: Tensor, own: Any, options: Options) -> Detections:
    *shared, limit, ious, floors = _shared(like, options)
    arguments = *own, *shared
    if limit > 0 or not (like.is_cpu and can_read(like)):
        return Detections(*op(like, *arguments, limit, ious, floors))
    limit = _FIRST_ROOM  # filling a row of padding for every score could take most of the time
    while limit in (found := op(like, *arguments, limit, ious, floors))[3].tolist():
        limit *= _GROWTH
    return Detections(*found)


def _shared(like: Tensor, options: Options) -> tuple[Any, ...]:
    if options.activation not in ACTIVATIONS:
        raise InputError(f'activation is {options.activation!r}: use one of {ACTIVATIONS}.')
    sizes, scales = options.image_sizes, options.scales
    if isinstance(sizes, Tensor) or isinstance(scales, Tensor):
        listed, rows = [], frame_rows(like, sizes, scales, options.clip)
    else:
        listed, rows = frames(sizes if options.clip else None, scales, len(sizes)), None
    coder = coder_numbers(
        as_numbers('means', options.means, 4),
        as_numbers('stds', options.stds, 4),
        as_numbers('log_ratio_range', options.log_ratio_range, 2),
    )
    floor, floors = least_and_each(read_threshold('score_threshold', options.score_threshold))
    return (
        listed,
        rows,
        ACTIVATIONS.index(options.activation),
        options.background_first,
        coder,
        floor,
        check_threshold('min_size', options.min_size),
        options.class_agnostic,
        *options.rule,
        floors,
    )


def _fake_result(like: Tensor, batch: int, candidates: int, limit: int) -> tuple[Tensor, ...]:
    shape = batch, padded_size(candidates, limit)
    return floats(like, *shape, 4), floats(like, *shape), longs(like, *shape), longs(like, batch)


def _fake_dense(class_maps: Sequence[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    per_cell, _, _, channels, _, _, per_prior, quota, _, _, _, activation = rest[2:14]
    classes = channels - (ACTIVATIONS[activation] == 'softmax')
    candidates = 0
    for level, templates in zip(class_maps, per_cell, strict=True):
        size = math.prod(level.shape[2:]) * templates * (min(classes, 1) if per_prior else classes)
        candidates += padded_size(size, quota) if quota else 0
    return _fake_result(class_maps[0], class_maps[0].shape[0], candidates, rest[11 + _MAX_NUM])


def _fake_box(rois: Any, logits: Sequence[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    batch, most = 0, logits[0].shape[-2]
    for part in logits:
        batch += part.shape[0] if part.ndim == 3 else 1
        most = most if part is logits[0] else torch.sym_max(most, part.shape[-2])
    return _fake_result(logits[0], batch, most * (logits[0].shape[-1] - 1), rest[1 + _MAX_NUM])


def _check_options(activation: str, rule: Rule, floor: Any = 0.1) -> tuple[Any, ...]:
    sizes, scales = [(90, 150), (96, 120)], [(1, 1), (0.5, 2)]
    options = Options(sizes, scales, True, activation, False, floor, 2, False, rule)
    return _shared(torch.empty(0), options)


def _dense_cases() -> Iterator[tuple[Any, ...]]:
    samples, steps = Samples(), torch.arange(3.0)

    def maps(depth: int) -> list[Tensor]:
        levels = samples.scores(2, 2 * depth, 9, 12), samples.scores(2, 2 * depth, 4, 6).half()
        return [level * 4 - 2 for level in levels]

    priors = [2, 2], [8, 8, 16, 16], [-8, -8, 8, 8, -20, -6, 20, 6] * 2
    for coding, activation, per_prior, class_quota in [
        (Coding.DELTA, 'softmax', False, 70),
        (Coding.DISTRIBUTION, 'sigmoid', False, -1),
        (Coding.CELL, 'sigmoid', True, -1),
    ]:
        inputs = maps(4), maps(12 if coding == Coding.DISTRIBUTION else 4), maps(1)
        options = _check_options(activation, hard_rule(0.5, 0, 0, 200))
        if coding == Coding.DISTRIBUTION:
            by_class = hard_rule((0.5, 0.2, 0.7, 0.4), 0, 0, 200), (0.1, 0.6, 0.3, 0.2)
            options = _check_options(activation, *by_class)
        yield *inputs, *priors, 4, int(coding), steps, per_prior, 200, class_quota, *options


def _box_cases() -> Iterator[tuple[Any, ...]]:
    samples, counts = Samples(), (40, 15)
    rois = [samples.boxes(count) for count in counts]
    logits, deltas = ([samples.scores(count, width) for count in counts] for width in (4, 12))
    yield rois, logits, deltas, *_check_options('softmax', soft_rule(0.3, 0.5, 0.1, 'linear', 0, 9))


_dense_detections = declare('dense_detections', _fake_dense, _dense_cases)
_box_detections = declare('box_detections', _fake_box, _box_cases)
