"""From a head's raw outputs to a batch's final detections, in one compiled call.

`stages.dense_detections` and `stages.final_boxes` are the two ops' only callers, and describe
their settings. binding/any_device/detections.h has their schemas.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import as_limit, check_threshold
from .by_class import least_and_each, read_threshold
from .decoding import LOG_RATIO_RANGE, coder_numbers, frames
from .nms_config import NMSConfig, hard_nms_config, soft_nms_config
from .padding import fake_batch, padded_size
from .runtime.dispatch import can_read, declare
from .runtime.self_check import Samples

MAX_STEPS = 32  # core/head.h's kMaxSteps
ACTIVATIONS = 'none', 'sigmoid', 'softmax'
# With no limit, a CPU result gets this much room at first. More costs another call.
_FIRST_ROOM, _GROWTH = 1 << 14, 8
_PLAIN_CODER = coder_numbers((0,) * 4, (1,) * 4, LOG_RATIO_RANGE)


class Coding(IntEnum):
    """What a dense head's box maps hold. stages/coders.py has a class for each."""

    DELTA = 0
    DISTANCE = 1
    DISTRIBUTION = 2
    CORNER = 3
    CELL = 4


class Detections(NamedTuple):
    """The detections of B images, best first. Rows past an image's count are 0, with label -1."""

    boxes: Tensor  # (B, K, 4)
    scores: Tensor  # (B, K)
    labels: Tensor  # (B, K)
    counts: Tensor  # (B,)


def detect(
    op: Callable[..., Any],
    like: Tensor,
    settings: Any,
    activation: str,
    coder: Any,
    image_sizes: Any,
    scales: Any,
    **own: Any,
) -> Detections:
    """Calls `dense_op` or `box_op` with its `own` arguments, and those that the two share.

    Args:
        like: one of the input tensors.
        settings: a DenseSettings or a BoxSettings.
        coder: says whether boxes are clipped and, if it is a DeltaCoder, how deltas are scaled.
    """
    listed, rows = frames(like, image_sizes, scales, getattr(coder, 'clip', False))
    numbers = _PLAIN_CODER
    if hasattr(coder, 'stds'):
        numbers = coder_numbers(coder.means, coder.stds, coder.log_ratio_range)
    least, each = least_and_each(read_threshold('score_threshold', settings.score_threshold))

    def run(nms: NMSConfig) -> Detections:
        found = op(
            **own,
            frames=listed,
            frame_rows=rows,
            activation=ACTIVATIONS.index(activation),
            background_first=settings.background_first,
            coder=numbers,
            score_thr=least,
            min_size=check_threshold('min_size', settings.min_size),
            class_agnostic=settings.class_agnostic,
            last=(*nms, each, getattr(settings, 'indexed', False)),
        )
        return Detections(*found)

    nms = settings.nms.limited_to(as_limit('limit', settings.limit) or 1)  # callers handle 0
    if nms.max_num > 0 or not (like.is_cpu and can_read(like)):
        return run(nms)
    room = _FIRST_ROOM  # filling a row of padding for every score could take most of the time
    while room in (found := run(nms.limited_to(room))).counts.tolist():
        room *= _GROWTH
    return found


def _fake_dense(class_maps: Any, channels: int, level_quota: int, **rest: Any) -> Any:
    classes = channels - (ACTIVATIONS[rest['activation']] == 'softmax')
    per_prior = min(classes, 1) if rest['per_prior'] else classes
    candidates = 0
    for level, templates in zip(class_maps, rest['per_cell'], strict=True):
        size = math.prod(level.shape[2:]) * templates * per_prior
        candidates += padded_size(size, level_quota) if level_quota else 0
    return fake_batch(class_maps[0], class_maps[0].shape[0], candidates, rest['max_num'])


def _fake_box(logits: Sequence[Tensor], max_num: int, **_: Any) -> tuple[Tensor, ...]:
    batch, most = 0, logits[0].shape[-2]
    for part in logits:
        batch += part.shape[0] if part.ndim == 3 else 1
        most = most if part is logits[0] else torch.sym_max(most, part.shape[-2])
    return fake_batch(logits[0], batch, most * (logits[0].shape[-1] - 1), max_num)


def _shared_case(
    activation: str, config: NMSConfig, floors: tuple[float, ...] = ()
) -> dict[str, Any]:
    case = dict(config._asdict(), activation=ACTIVATIONS.index(activation), coder=_PLAIN_CODER)
    case.update(frames=[0, 150, 90, 1, 1, 0, 120, 96, 2, 0.5], frame_rows=None, min_size=2)
    case.update(score_thr=0.1, class_score_thrs=floors)
    return dict(case, background_first=False, class_agnostic=False, indexed=False)


def _dense_cases() -> Iterator[dict[str, Any]]:
    samples, usual = Samples(), hard_nms_config(0.5, 0, 0, 200)
    by_class = hard_nms_config((0.5, 0.2, 0.7, 0.4), 0, 0, 200), (0.1, 0.6, 0.3, 0.2)

    def maps(depth: int) -> list[Tensor]:
        levels = samples.scores(2, 2 * depth, 9, 12), samples.scores(2, 2 * depth, 4, 6).half()
        return [level * 4 - 2 for level in levels]

    for coding, codes, class_quota, case in [
        (Coding.DELTA, 4, 70, _shared_case('softmax', usual)),
        (Coding.DISTRIBUTION, 12, -1, _shared_case('sigmoid', *by_class)),
        (Coding.CELL, 4, -1, _shared_case('sigmoid', usual)),
    ]:
        case.update(class_maps=maps(4), box_maps=maps(codes), factor_maps=maps(1), channels=4)
        case.update(per_cell=[2, 2], strides=[8, 8, 16, 16], steps=torch.arange(3.0))
        case.update(templates=[-8, -8, 8, 8, -20, -6, 20, 6] * 2, coding=int(coding))
        case.update(indexed=coding == Coding.DELTA)
        yield dict(case, per_prior=coding == Coding.CELL, level_quota=200, class_quota=class_quota)


def _box_cases() -> Iterator[dict[str, Any]]:
    samples, counts = Samples(), (40, 15)
    rois = [samples.boxes(count) for count in counts]
    logits, deltas = ([samples.scores(count, width) for count in counts] for width in (4, 12))
    case = _shared_case('softmax', soft_nms_config(0.3, 0.5, 0.1, 'linear', 0, 9))
    yield dict(case, rois=rois, logits=logits, deltas=deltas)


dense_op = declare('dense_detections', _fake_dense, _dense_cases)
box_op = declare('box_detections', _fake_box, _box_cases)
