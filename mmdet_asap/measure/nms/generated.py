"""The parts that time ops on generated input, on which a plain method's cost outgrows the job."""

import math
from collections.abc import Iterator
from functools import partial

import mmcv.ops
import torch
from torch import Tensor

from mmdet_asap import ops
from mmdet_asap.measure.nms import peers
from mmdet_asap.measure.nms.bench import Bench, part
from mmdet_asap.measure.nms.cases import Case, calls, seeded, untied_scores

_MOST_FOR_STOCK = 20_000  # boxes; mmcv's nms compares all pairs
_CLASSES, _TEMPLATES = 80, 9
_LEVELS = ((100, 168), (50, 84), (25, 42), (13, 21), (7, 11))  # RetinaNet's, at 800 x 1344
_SCORE = 0.05
_LOGIT = math.log(_SCORE / (1 - _SCORE))


@part('nms on scattered boxes')
def scattered(bench: Bench) -> Iterator[Case]:
    """Boxes of 8 to 64 pixels at an even density: one to each 32 x 32 pixels."""
    for count in (max(bench.sizes), 10 * max(bench.sizes)):
        corners, sides = torch.rand(count, 4, generator=seeded(0)).to(bench.device).split(2, 1)
        corners = corners * 32 * math.sqrt(count)
        boxes, scores = (
            torch.cat([corners, corners + 8 + 56 * sides], 1),
            untied_scores(count, 0).to(sides),
        )
        # The others compare all pairs, which would take hours.
        rivals = {n: [peers.nms(n, boxes, scores, 0.5, count)] for n in bench.peers if n == 'lsnms'}
        rivals['ours'] = [partial(ops.nms, boxes, scores, 0.5)]
        yield Case(f'{count:,} boxes', rivals, facts=dict(boxes=count))


@part('Large and awkward inputs')
def growth(bench: Bench) -> Iterator[Case]:
    most, device = max(bench.sizes), bench.device
    for count in (max(most // 10, 1), most):
        functions = dict(stock=mmcv.ops.nms) if count <= _MOST_FOR_STOCK else {}
        for series, boxes in _awkward_boxes(count).items():
            inputs = [(boxes.to(device), untied_scores(count, 1).to(device))]
            rivals = calls(dict(functions, ours=ops.nms), inputs, 0.5)
            yield Case(f'nms, {series}, {count:,} boxes', rivals, facts=dict(boxes=count))

    boxes = torch.tensor([50.0, 50, 150, 150]) + 2 * torch.randn(most, 4, generator=seeded(0))
    for method in ('linear', 'gaussian'):
        for classes in (1, _CLASSES):
            labels = torch.randint(classes, [most], generator=seeded(2))
            crowd = [[own.to(device) for own in (boxes, untied_scores(most, 1), labels)]]
            cfg = dict(type='soft_nms', iou_threshold=0.3, method=method)
            rivals = calls(dict(stock=mmcv.ops.batched_nms, ours=ops.batched_nms), crowd, cfg)
            name = f'Soft-NMS, {method}, {most:,} boxes in one place, classes: {classes}'
            yield Case(name, rivals, facts=dict(boxes=most))

    # About one logit in a thousand passes, as on a busy photograph.
    shapes = [(1, _TEMPLATES * _CLASSES, *level) for level in _LEVELS]
    maps = [(torch.randn(shape, generator=seeded(0)) - 6).to(device) for shape in shapes]
    rivals = calls(dict(torch=_torch_select, ours=_our_select), [maps])
    yield Case(f"select, all of RetinaNet's scores above {_SCORE}", rivals, torch.cat)


def _awkward_boxes(count: int) -> dict[str, Tensor]:
    """Each layout lies in a square of side 20 sqrt(N). Thin boxes are half as long as that."""
    side, numbers = 20 * math.sqrt(count), torch.rand(count, 2, generator=seeded(3))
    centres = torch.rand(count, 2, generator=seeded(0)) * side
    thin = torch.tensor([[side / 2, 2], [2, side / 2]])[torch.arange(count) % 2]
    mixed, thin, outliers = (
        torch.cat([centres - sides / 2, centres + sides / 2], 1)
        for sides in (8 * 64**numbers, thin, 16 + 32 * numbers)
    )
    outliers[::10] += 100 * outliers[::10, :2].repeat(1, 2)
    return {'sides from 8 to 512': mixed, 'thin boxes': thin, 'a tenth far away': outliers}


def _torch_select(*maps: Tensor) -> list[Tensor]:
    found = []
    for level in maps:
        channels, height, width = level.shape[1:]
        logits = level.flatten()
        places = (logits > _LOGIT).nonzero()[:, 0]
        places = places[logits[places].argsort(descending=True)]
        found.append(places % (height * width) * channels + places // (height * width))
    return found


def _our_select(*maps: Tensor) -> list[Tensor]:
    _, indices, counts = ops.select(maps, -1, _LOGIT)
    return [own[:count] for own, count in zip(indices[0], counts[0].tolist(), strict=True)]
