"""The benchmark's cases for merging tiles: generated objects, cut by the tiles that see them."""

import math
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from mmdet_asap import ops
from mmdet_asap.hosts.mmdet.tiles import merge_results_by_nms
from mmdet_asap.measure.nms.bench import Bench, part
from mmdet_asap.measure.nms.cases import Case, calls, seeded, untied_scores
from mmdet_asap.measure.timing import Call

_NOTE = (
    "These run on the CPU. SAHI's objects are built outside the timed call. Its rows, and stock's, "
    'need `pip install sahi`.'
)
_TILE, _STEP = 640, 512
_OBJECTS_A_TILE = 60
_CLASSES = 15
_SCENES = 2
_THRESHOLD = 0.5
_DROP = dict(type='nms', iou_threshold=_THRESHOLD, overlap='smaller')


@part("Merging a large image's tiles, by the overlap over the smaller box")
def tiles(bench: Bench) -> Iterator[Case]:
    """The boxes number seven tenths of the largest of `sizes`, and a tenth of that."""
    with_sahi, most = find_spec('sahi') is not None, 7 * max(bench.sizes) // 10
    bench.notes.append(_NOTE)
    names: dict[int, str | None] = {}
    for classes, count in (_CLASSES, max(most // 10, 1)), (_CLASSES, most), (1, most):
        scenes = [tiled_scene(count, classes, seed)[:3] for seed in range(_SCENES)]
        rivals: dict[str, list[Call]] = {}
        if with_sahi:
            rivals['SAHI'] = [_sahi_merge(*scene) for scene in scenes]
        rivals['ours'] = [partial(_merge, *scene) for scene in scenes]
        name = f'merge, {count:,} boxes, classes: {classes}'
        yield Case(name, rivals, _fingerprints, dict(boxes=count, enlarges=names.get(classes)))
        names[classes] = name

    wholes = [tiled_scene(most, _CLASSES, seed) for seed in range(_SCENES)]
    rivals = {'SAHI': [_sahi_match(*scene[:3]) for scene in wholes]} if with_sahi else {}
    rivals['ours'] = [partial(ops.batched_nms, *scene[:3], _DROP) for scene in wholes]
    yield Case(f'matching alone, {most:,} boxes', rivals, facts=dict(boxes=most))

    from mmdet.utils.large_image import merge_results_by_nms as stock  # which needs SAHI to run

    inputs = [(*_as_samples(*scene), dict(type='nms', iou_threshold=0.25)) for scene in wholes]
    functions = {'stock': stock} if with_sahi else {}
    functions['ours'] = merge_results_by_nms
    name = f'merge_results_by_nms with plain NMS, {most:,} boxes'
    yield Case(name, calls(functions, inputs), _fingerprints, dict(boxes=most))


def tiled_scene(count: int, classes: int, seed: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Boxes in the whole image, their scores and labels, and the corners of their tiles."""
    draw = partial(torch.rand, generator=seeded(seed))
    across = math.ceil(math.sqrt(count / _OBJECTS_A_TILE))
    centres, sides = draw(count, 2) * across * _STEP, 12 * 10 ** draw(count, 1)
    sides = sides * (0.7 + 0.6 * draw(count, 2))
    objects = torch.cat([centres - sides / 2, centres + sides / 2], 1)
    labels = (draw(count) * classes).long()
    # An object is smaller than a tile's step, so at most two tiles a side see it.
    last = (objects[:, 2:] // _STEP)[:, None]
    corners = (last - torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]])) * _STEP
    noisy = objects[:, None] + 0.08 * (draw(count, 4, 4) - 0.5) * sides.repeat(1, 2)[:, None]
    starts = corners.repeat(1, 1, 2)
    # Sixteenths of a pixel survive the shift to a tile's frame and back.
    parts = (noisy.clamp(starts, starts + _TILE) * 16).round() / 16
    seen = ((parts[..., 2:] - parts[..., :2] > 4) & (corners >= 0)).all(2)
    owners, tiles = seen.nonzero().unbind(1)
    chosen = corners[owners, tiles, 1].argsort(stable=True)[:count]  # the first rows of tiles
    owners, tiles = owners[chosen], tiles[chosen]
    return (
        parts[owners, tiles],
        untied_scores(len(owners), seed),
        labels[owners],
        corners[owners, tiles],
    )


def _merge(boxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    dets, kept = ops.batched_nms(boxes, scores, labels, dict(_DROP, merge=True))
    return dets, labels[kept]


def _sahi_merge(boxes: Tensor, scores: Tensor, labels: Tensor) -> Call:
    from sahi.postprocess.combine import GreedyNMMPostprocess
    from sahi.prediction import ObjectPrediction

    found = [
        ObjectPrediction(bbox=box, score=score, category_id=label, category_name=str(label))
        for box, score, label in zip(boxes.tolist(), scores.tolist(), labels.tolist(), strict=True)
    ]
    merge = GreedyNMMPostprocess(_THRESHOLD, match_metric='IOS', class_agnostic=False)
    return lambda: merge(list(found))  # It writes into its list.


def _sahi_match(boxes: Tensor, scores: Tensor, labels: Tensor) -> Call:
    from sahi.postprocess.combine import batched_greedy_nmm

    rows = torch.column_stack([boxes, scores, labels]).numpy()
    return lambda: np.fromiter(batched_greedy_nmm(rows, 'IOS', _THRESHOLD), int)


def _as_samples(boxes: Tensor, scores: Tensor, labels: Tensor, corners: Tensor) -> tuple[Any, ...]:
    offsets, tiles = corners.unique(dim=0, return_inverse=True)
    boxes, samples = boxes - corners.repeat(1, 2), []
    for rows in tiles.argsort(stable=True).split(tiles.bincount().tolist()):
        found = InstanceData(bboxes=boxes[rows], scores=scores[rows], labels=labels[rows])
        samples.append(DetDataSample(pred_instances=found))
    return samples, offsets.long().tolist(), (int(offsets.max()) + _TILE,) * 2


def _fingerprints(output: Any) -> Tensor:
    """A number for each detection, of all its bits. Comparing so many rows would take minutes."""
    if isinstance(output, list):
        rows = torch.tensor([[*o.bbox.to_xyxy(), o.score.value, o.category.id] for o in output])
    elif isinstance(output, tuple):
        rows = torch.column_stack(output)
    else:
        found = output.pred_instances
        rows = torch.column_stack([found.bboxes, found.scores, found.labels])
    weights = torch.randint(1 << 28, (6,), generator=seeded(0))
    return (rows.float().view(torch.int32) * weights).sum(1)
