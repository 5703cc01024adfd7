"""The benchmark's cases for inputs on which a plain method's cost outgrows the job."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import mmcv.ops
import torch
from torch import Tensor

from mmdet_asap import ops
from mmdet_asap.measure.nms.cases import Case, versus
from mmdet_asap.measure.nms.workloads import seeded
from mmdet_asap.measure.timing import Call

_MOST_FOR_STOCK = 20_000  # boxes; mmcv's nms compares all pairs
_CLASSES, _TEMPLATES = 80, 9
_LEVELS = ((100, 168), (50, 84), (25, 42), (13, 21), (7, 11))  # RetinaNet's, at 800 x 1344
_SCORE = 0.05


def growth_cases(sizes: Sequence[int], device: torch.device) -> Iterator[Case]:
    """The boxes number the largest of `sizes`, and a tenth of that."""
    most = max(sizes)
    counts = (max(most // 10, 1), most)
    for series, layout in _LAYOUTS.items():
        for count in counts:
            inputs = [(layout(count).to(device), _scores(count).to(device))]
            rivals = versus(mmcv.ops.nms, ops.nms, inputs, 0.5)
            if count > _MOST_FOR_STOCK:
                del rivals['stock']
            yield Case(f'nms, {series}, {count:,} boxes', rivals, facts=dict(boxes=count))
    for method in ('linear', 'gaussian'):
        for classes in (1, _CLASSES):
            labels = torch.randint(classes, (most,), generator=seeded(2))
            crowd = [[t.to(device) for t in (_one_place(most), _scores(most), labels)]]
            cfg = dict(type='soft_nms', iou_threshold=0.3, method=method)
            rivals = versus(mmcv.ops.batched_nms, ops.batched_nms, crowd, cfg)
            name = f'Soft-NMS, {method}, {most:,} boxes in one place, classes: {classes}'
            yield Case(name, rivals, facts=dict(boxes=most))
    yield _select_case(device)


def _scores(count: int) -> Tensor:
    """No two tie, as stock orders those its own way."""
    return (torch.randperm(count, generator=seeded(1)) + 1) / count


def _numbers(count: int) -> Tensor:
    return torch.rand(count, 2, generator=seeded(3))


def _scattered(sides: Tensor) -> Tensor:
    """Boxes of these (N, 2) sides, in a square of side 20 sqrt(N)."""
    centres = torch.rand(len(sides), 2, generator=seeded(0)) * 20 * math.sqrt(len(sides))
    return torch.cat([centres - sides / 2, centres + sides / 2], 1)


def _mixed(count: int) -> Tensor:
    return _scattered(8 * 64 ** _numbers(count))


def _thin(count: int) -> Tensor:
    """Half lie and half stand. Each is half as long as the square."""
    sides = torch.tensor([[10 * math.sqrt(count), 2], [2, 10 * math.sqrt(count)]])
    return _scattered(sides[torch.arange(count) % 2])


def _outliers(count: int) -> Tensor:
    boxes = _scattered(16 + 32 * _numbers(count))
    boxes[::10] += 100 * boxes[::10, :2].repeat(1, 2)
    return boxes


def _one_place(count: int) -> Tensor:
    return torch.tensor([50.0, 50, 150, 150]) + 2 * torch.randn(count, 4, generator=seeded(0))


_LAYOUTS = {'sides from 8 to 512': _mixed, 'thin boxes': _thin, 'a tenth far away': _outliers}


def _select_case(device: torch.device) -> Case:
    """About one logit in a thousand passes, as on a busy photograph."""
    shapes = [(1, _TEMPLATES * _CLASSES, *level) for level in _LEVELS]
    maps = [(torch.randn(shape, generator=seeded(0)) - 6).to(device) for shape in shapes]
    threshold = math.log(_SCORE / (1 - _SCORE))
    rivals: dict[str, list[Call]] = {
        'torch': [partial(_torch_select, maps, threshold)],
        'ours': [partial(_our_select, maps, threshold)],
    }
    return Case(f"select, all of RetinaNet's scores above {_SCORE}", rivals, torch.cat)


def _torch_select(maps: Sequence[Tensor], threshold: float) -> list[Tensor]:
    found = []
    for level in maps:
        channels, height, width = level.shape[1:]
        logits = level.flatten()
        places = (logits > threshold).nonzero()[:, 0]
        places = places[logits[places].argsort(descending=True)]
        found.append(places % (height * width) * channels + places // (height * width))
    return found


def _our_select(maps: Sequence[Tensor], threshold: float) -> list[Tensor]:
    _, indices, counts = ops.select(maps, -1, threshold)
    return [own[:count] for own, count in zip(indices[0], counts[0].tolist(), strict=True)]
