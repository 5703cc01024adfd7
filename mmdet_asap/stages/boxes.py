"""The final boxes of a second stage. Of R x C boxes, it decodes those that NMS may reach."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..ops.arguments import as_limit, as_tensor
from ..ops.by_class import check_count, least_and_each, read_threshold
from ..ops.detections import Detections, box_op, detect
from ..ops.greedy import wants_gradient
from ..ops.nms_config import NMSConfig
from ..ops.runtime.dispatch import lacks_kernel
from .candidates import Candidates, above_their_class, search_best_first
from .coders import Coder, DeltaCoder, Scale, Size, listed, rescaled, scores_of_large
from .levels import divide
from .results import Kept, check_nms, padded, run_nms, without_detections


@dataclass(frozen=True)
class BoxSettings:
    """The settings of `final_boxes`."""

    nms: NMSConfig
    coder: Coder = DeltaCoder()
    score_threshold: float | Sequence[float] = 0.05  # scores must exceed it, or their class's
    limit: int | None = 100  # for each image. None: all
    min_size: float = -1  # both sides must exceed it. Negative: no minimum
    class_agnostic: bool = False  # boxes of all classes compete
    background_first: bool = False  # and not last. Labels count from 0 either way
    activation: Callable[[Tensor], Tensor] | None = None  # to (R, C + 1) scores. None: softmax

    def __post_init__(self) -> None:
        check_nms(self.nms)


def final_boxes(
    rois: Sequence[Tensor] | Tensor,
    logits: Sequence[Tensor] | Tensor,
    deltas: Sequence[Tensor | None] | Tensor | None,
    image_sizes: Sequence[Size] | Tensor,
    settings: BoxSettings,
    scales: Sequence[Scale] | Tensor | None = None,
    counts: Tensor | None = None,
) -> Detections:
    """Decodes a box head's outputs and runs NMS. Gradients reach the boxes and scores kept.

    Each argument is a list with an entry for each image, or one tensor with the images first. A
    graph that is exported with tensors takes any number of images.

    Args:
        rois, logits: for each image, (R, 4) corners and (R, C + 1) logits. RoIs may have their
            image's number in a fifth column, in front.
        deltas: for each image, (R, 4) for all classes, (R, 4C), or (R, 4C + 4) with the
            background's. None keeps the RoIs as they are.
        scales: for each image, what its boxes are divided by before `min_size` and NMS.
        counts: (B,) how many RoIs are real, if the arguments are padded tensors.
    """
    roi_groups, scores = _groups('rois', rois), _groups('logits', logits)
    codes = [
        part.flatten(roi_groups[0].ndim - 1) if part.ndim > roi_groups[0].ndim else part
        for part in _groups('deltas', deltas)
    ]
    if settings.activation is not None:
        activate = settings.activation
        scores = [activate(p.flatten(0, -2).float()).unflatten(0, p.shape[:-1]) for p in scores]
    if counts is not None:
        if not isinstance(logits, Tensor):
            raise InputError('counts is for padded tensors: pass those, or no counts.')
        padding = torch.arange(logits.shape[1], device=counts.device) >= counts[:, None]
        scores = [scores[0].masked_fill(padding[:, :, None], torch.nan)]  # which is no candidate
    if (
        roi_groups
        and (type(settings.coder) is DeltaCoder or not codes)
        and not settings.nms.is_for_tiles
        and not wants_gradient(*roi_groups, *scores, *codes)
        and not lacks_kernel('box_detections', roi_groups[0])
    ):
        activation = 'softmax' if settings.activation is None else 'none'
        coder = settings.coder if codes else None
        own = dict(rois=roi_groups, logits=scores, deltas=codes)
        found = detect(
            box_op, roi_groups[0], settings, activation, coder, image_sizes, scales, **own
        )
    else:
        images = _images(roi_groups), _images(scores), _images(codes)
        found = _in_torch(*images, listed(image_sizes), listed(scales), settings)
    return without_detections(found) if settings.limit == 0 else found


def _groups(name: str, given: Any) -> Sequence[Tensor]:
    """A list of tensors, each with the rows of one image or of several."""
    parts = given if isinstance(given, list | tuple) else [given]
    return [as_tensor(name, part) for part in parts if part is not None]


def _images(groups: Sequence[Tensor]) -> list[Tensor]:
    return [rows for part in groups for rows in (part if part.ndim == 3 else [part])]


def _in_torch(
    rois: Sequence[Tensor],
    logits: Sequence[Tensor],
    deltas: Sequence[Tensor],
    sizes: Any,
    scales: Any,
    settings: BoxSettings,
) -> Detections:
    """`final_boxes` in torch: for other coders, for gradients, and on devices with no kernel."""
    if not len(rois) == len(logits) == len(deltas or rois) == len(sizes):
        raise InputError(
            f'Got RoIs, scores, deltas and sizes for {len(rois)}, {len(logits)}, {len(deltas)} and '
            f'{len(sizes)} images: pass them for each image.'
        )
    images = []
    for image, size in enumerate(sizes):
        scale = None if scales is None else scales[image]
        outputs = _without_background(logits[image], deltas[image] if deltas else None, settings)
        images.append(_best_boxes(rois[image][:, -4:].float(), *outputs, size, scale, settings))
    return padded(images, rois[0].device if rois else torch.device('cpu'))


def _without_background(
    logits: Tensor, deltas: Tensor | None, settings: BoxSettings
) -> tuple[Tensor, Tensor | None]:
    """(R, C) scores, and deltas. With an activation, the logits have been through it."""
    scores = logits if settings.activation else logits.softmax(-1, dtype=torch.float32)
    width = 4 * (scores.shape[1] - 1)
    if deltas is not None and deltas.shape[1] == width + 4:
        deltas = deltas[:, 4:] if settings.background_first else deltas[:, :-4]
    if deltas is not None and deltas.shape not in ((len(scores), 4), (len(scores), width)):
        raise InputError(
            f'Deltas of shape {list(deltas.shape)} do not fit scores of shape '
            f'{list(scores.shape)}: pass 4 for each RoI, or for each RoI and class.'
        )
    return scores[:, 1:] if settings.background_first else scores[:, :-1], deltas


def _best_boxes(
    rois: Tensor,
    scores: Tensor,
    deltas: Tensor | None,
    size: Size,
    scale: Scale | None,
    settings: BoxSettings,
) -> Kept:
    nms = settings.nms.limited_to(as_limit('limit', settings.limit))

    def decode_and_nms(image: int, candidates: Candidates) -> Kept:
        rows, labels = divide(candidates.indices, scores.shape[1])
        boxes = rois.index_select(0, rows)
        if deltas is not None and len(rows):
            places = rows if deltas.shape[1] == 4 else candidates.indices
            codes = deltas.reshape(-1, 4).index_select(0, places).float()
            boxes = settings.coder.decode(boxes, codes, size, None)
        boxes = rescaled(boxes, scale)
        # Saliency methods differentiate the scores, which `select` does not carry through.
        chosen = scores[rows, labels] if scores.requires_grad else candidates.scores
        chosen = scores_of_large(chosen, boxes, settings.min_size)
        return run_nms(Kept(boxes, chosen, labels), nms, settings.class_agnostic)

    maps = scores.T[None, :, None]  # (1, C, 1, R)
    least, each = least_and_each(read_threshold('score_threshold', settings.score_threshold))
    check_count('score_thr', each, scores.shape[1])
    check_count('iou_threshold', nms.class_ious, scores.shape[1])
    if each:
        maps = above_their_class(maps, each, are_logits=False)
    limit = -1 if nms.merges else nms.max_num  # any candidate may widen a kept box
    (kept,) = search_best_first([maps], decode_and_nms, threshold=least, most=None, limit=limit)
    return kept
