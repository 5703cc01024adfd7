"""The final boxes of a second stage. Of R x C boxes, it decodes those that NMS may reach."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import InputError
from ..ops.greedy import suppress_classes
from ..ops.rule import Rule
from .candidates import Candidates, search_best_first
from .coders import Coder, DeltaCoder
from .frames import Scale, Size, rescaled, scores_of_large
from .results import Detections, Kept, padded, survivors
from .sites import divide


@dataclass(frozen=True)
class BoxSettings:
    nms: Rule
    coder: Coder = DeltaCoder()
    score_threshold: float = 0.05  # scores must exceed it
    limit: int | None = 100  # for each image. None: all
    min_size: float = -1  # both sides must exceed it. Negative: no minimum
    class_agnostic: bool = False  # boxes of all classes compete
    background_first: bool = False  # and not last. Labels count from 0 either way
    activation: Callable[[Tensor], Tensor] | None = None  # to (R, C + 1) scores. None: softmax


def final_boxes(
    rois: Sequence[Tensor],
    logits: Sequence[Tensor],
    deltas: Sequence[Tensor | None],
    image_sizes: Sequence[Size],
    settings: BoxSettings,
    scales: Sequence[Scale] | None = None,
) -> Detections:
    """Gradients reach the logits and deltas of the boxes kept.

    Args:
        rois, logits: for each image, (R, 4) corners and (R, C + 1) logits.
        deltas: for each image, (R, 4) for all classes, (R, 4C), or (R, 4C + 4) with the
            background's. None keeps the RoIs as they are.
        scales: for each image, what its boxes are divided by before `min_size` and NMS.
    """
    images = []
    for image, size in enumerate(image_sizes):
        scale = None if scales is None else scales[image]
        scores, codes = _without_background(logits[image], deltas[image], settings)
        shared = codes is None or codes.shape[1] == 4
        step = _shared_boxes if shared else _boxes_by_class
        kept = step(rois[image].float(), scores, codes, size, scale, settings)
        images.append(Kept(*(rows[:0] for rows in kept)) if settings.limit == 0 else kept)
    return padded(images, rois[0].device if rois else torch.device('cpu'))


def _without_background(
    logits: Tensor, deltas: Tensor | None, settings: BoxSettings
) -> tuple[Tensor, Tensor | None]:
    """Scores with the background last, where no step reads it, and deltas without it."""
    if settings.activation is None:
        scores = logits.softmax(-1, dtype=torch.float32)
    else:
        scores = settings.activation(logits.float())
    width = 4 * (scores.shape[1] - 1)
    if deltas is not None and deltas.ndim != 2:
        deltas = deltas.flatten(1)
    if deltas is not None and deltas.shape[1] == width + 4:
        deltas = deltas[:, 4:] if settings.background_first else deltas[:, :-4]
    if deltas is not None and deltas.shape not in ((len(scores), 4), (len(scores), width)):
        raise InputError(
            f'Deltas of shape {list(deltas.shape)} do not fit scores of shape '
            f'{list(scores.shape)}: pass 4 for each RoI, or for each RoI and class.'
        )
    return scores.roll(-1, 1) if settings.background_first else scores, deltas


def _shared_boxes(
    rois: Tensor,
    scores: Tensor,
    deltas: Tensor | None,
    size: Size,
    scale: Scale | None,
    settings: BoxSettings,
) -> Kept:
    if deltas is not None and len(rois):
        rois = settings.coder.decode(rois, deltas.float(), size, None)
    boxes = rescaled(rois, scale)
    scores = scores_of_large(scores, boxes, settings.min_size)
    rule = settings.nms.limited_to(settings.limit or -1)
    dets, labels, _ = suppress_classes(
        boxes, scores, settings.score_threshold, rule, settings.class_agnostic
    )
    return Kept(dets[:, :4], dets[:, 4], labels)


def _boxes_by_class(
    rois: Tensor,
    scores: Tensor,
    deltas: Tensor | None,
    size: Size,
    scale: Scale | None,
    settings: BoxSettings,
) -> Kept:
    assert deltas is not None
    classes, rule = scores.shape[1] - 1, settings.nms.limited_to(settings.limit or -1)
    all_codes = deltas.reshape(len(rois) * classes, 4)

    def survivors_of(image: int, candidates: Candidates) -> Kept:
        rows, labels = divide(candidates.indices, classes)
        codes = all_codes.index_select(0, candidates.indices).float()
        boxes = settings.coder.decode(rois.index_select(0, rows), codes, size, None)
        boxes = rescaled(boxes, scale)
        # Saliency methods differentiate the scores, which `select` does not carry through.
        chosen = scores[rows, labels] if scores.requires_grad else candidates.scores
        chosen = scores_of_large(chosen, boxes, settings.min_size)
        return survivors(Kept(boxes, chosen, labels), rule, settings.class_agnostic)

    maps = scores[:, :-1].T[None, :, None]  # (1, C, 1, R)
    (kept,) = search_best_first(
        [maps], survivors_of, threshold=settings.score_threshold, most=None, limit=rule.max_num
    )
    return kept
