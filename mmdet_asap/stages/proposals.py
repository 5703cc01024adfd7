"""The proposal stage: an RPN's maps to its best boxes. NMS is within each level."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..ops import Proposals, asap_nms, rpn_proposals, select
from ..ops.arguments import as_levels
from ..ops.runtime.dispatch import lacks_kernel
from .candidates import Candidates, unpadded
from .coders import Coder, DeltaCoder, Scale, Size, listed, rescaled, scores_of_large
from .levels import Level, Priors
from .results import Kept, padded, without_detections


@dataclass(frozen=True)
class ProposalSettings:
    """The settings of `propose`."""

    levels: tuple[Level, ...]  # from `anchor_level`, which decides who competes
    coder: Coder = DeltaCoder()
    candidates: int | None = 1000  # for each level. None: all
    limit: int | None = 1000  # for each image. None: all
    iou_threshold: float = 0.7
    min_size: float = 0  # both sides must exceed it. Negative: no minimum
    softmax: bool = False  # each anchor has two logits, the object's and then the background's

    @property
    def tables(self) -> list[Any]:
        return [level.table for level in self.levels]


def propose(
    logits: Sequence[Tensor],
    deltas: Sequence[Tensor],
    image_sizes: Sequence[Size] | Tensor,
    settings: ProposalSettings,
    scales: Sequence[Scale] | None = None,
) -> Proposals:
    """Selects an RPN's best anchors, decodes them and runs NMS on each level, for a batch.

    Args:
        logits, deltas: for each level, (B, A, H, W) and (B, 4A, H, W) maps.
        image_sizes: as a (B, 2) tensor, they stay an input of an exported graph.
        scales: for each image, what its boxes are divided by before `min_size` and NMS.
    """
    if settings.candidates == 0 or settings.limit == 0:
        some = replace(settings, candidates=1, limit=1)
        return Proposals(*without_detections(propose(logits, deltas, image_sizes, some, scales)))
    logits = _objectness(as_levels('logits', logits, 'score maps'), settings)
    if isinstance(settings.coder, DeltaCoder) and not lacks_kernel('rpn_proposals', logits[0]):
        return _fused(logits, deltas, image_sizes, settings, scales)
    return _in_torch(logits, deltas, listed(image_sizes), settings, scales)


def proposal_work(
    logits: Sequence[Tensor],
    deltas: Sequence[Tensor],
    image_sizes: Sequence[Size],
    settings: ProposalSettings,
) -> Tensor | None:
    """For benchmarks, returns (B, 2) candidates visited and IoUs computed by the compiled op."""
    if not isinstance(settings.coder, DeltaCoder):
        return None
    logits = _objectness(logits, settings)
    return _fused(logits, deltas, image_sizes, settings, None, count_work=True).counts


def _objectness(logits: Sequence[Tensor], settings: ProposalSettings) -> Sequence[Tensor]:
    """Maps with one objectness logit for each anchor, or NaN where a prefilter drops it."""
    if settings.softmax:
        logits = [_difference(maps) for maps in logits]
    if len(logits) != len(settings.levels):  # the next step names the misfit
        return logits
    return [
        maps if level.prefilter is None else level.prefilter(maps)
        for level, maps in zip(settings.levels, logits, strict=True)
    ]


def _difference(pairs: Tensor) -> Tensor:
    if pairs.ndim != 4 or pairs.shape[1] % 2:
        raise InputError(
            f'A score map has shape {list(pairs.shape)}, but softmax needs two channels an '
            'anchor: match the anchor generator to the head.'
        )
    return pairs[:, 0::2].float() - pairs[:, 1::2].float()


def _fused(
    logits: Sequence[Tensor],
    deltas: Sequence[Tensor],
    image_sizes: Sequence[Size] | Tensor,
    settings: ProposalSettings,
    scales: Sequence[Scale] | None,
    count_work: bool = False,
) -> Proposals:
    coder: Any = settings.coder
    return rpn_proposals(
        logits,
        deltas,
        settings.tables,
        image_sizes if coder.clip else None,
        nms_pre=settings.candidates or -1,
        max_per_img=settings.limit or -1,
        iou_threshold=settings.iou_threshold,
        min_bbox_size=settings.min_size,
        means=coder.means,
        stds=coder.stds,
        scale_factors=scales,
        log_ratio_range=coder.log_ratio_range,
        _count_work=count_work,
    )


@torch.no_grad()
def _in_torch(
    logits: Sequence[Tensor],
    deltas: Sequence[Tensor],
    image_sizes: Sequence[Size],
    settings: ProposalSettings,
    scales: Sequence[Scale] | None,
) -> Proposals:
    """`propose` in three steps, for a coder or a device that the kernels lack."""
    levels, tables = settings.levels, settings.tables
    _check_fit(logits, deltas, levels, len(image_sizes))
    placed = [_placed(maps, table.steps) for maps, table in zip(logits, tables, strict=True)]
    selection = select(placed, settings.candidates or -1)
    map_sizes = [maps.shape[2:] for maps in logits]
    firsts = list(accumulate((maps.shape[1:].numel() for maps in logits), initial=0))

    def proposals_of(image: int, candidates: Candidates) -> Kept:
        priors = Priors(levels, deltas, candidates.indices, candidates.counts)
        boxes = priors.decode(settings.coder, deltas, image, image_sizes[image])
        boxes = rescaled(boxes, None if scales is None else scales[image])
        ranks = scores_of_large(candidates.scores, boxes, settings.min_size)
        ids = candidates.indices + priors.spread(firsts)
        threshold, limit = settings.iou_threshold, settings.limit or -1
        dets, rows = asap_nms(boxes, ranks, ids, tables, map_sizes, threshold, limit)
        return Kept(dets[:, :4], dets[:, 4].sigmoid(), ids[rows])

    counts = enumerate(selection.counts.tolist())
    images = [proposals_of(image, unpadded(selection, image, own)) for image, own in counts]
    return Proposals(*padded(images, logits[0].device))


def _check_fit(
    logits: Sequence[Tensor], deltas: Sequence[Tensor], levels: Sequence[Level], images: int
) -> None:
    got = [[tuple(level.shape) for level in maps] for maps in (logits, deltas)]
    templates = [len(level.templates) for level in levels]
    sizes = list(zip(templates, got[0], strict=False))
    needed = [[(images, per * count, *shape[2:]) for count, shape in sizes] for per in (1, 4)]
    if got != needed or len(logits) != len(levels):
        raise InputError(
            f'Maps of shapes {got[0]} and {got[1]} do not fit {images} images with {templates} '
            'anchors a cell: match the anchor generator to the head.'
        )


def _placed(logits: Tensor, steps: Sequence[int]) -> Tensor:
    """The logits with NaN, which is no candidate, for anchors that strided placement omits."""
    strided = [template for template, step in enumerate(steps) if step > 1]
    if strided:
        logits = logits.clone()
        logits[:, strided, 1::2] = logits[:, strided, :, 1::2] = torch.nan
    return logits
