"""The parts that time single ops, on inputs of any size that are made from recorded outputs."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

import mmcv.ops
import torch
from mmdet.models.layers import multiclass_nms
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

import mmdet_asap.ops as ours
from mmdet_asap.measure.nms import peers
from mmdet_asap.measure.nms.bench import NEEDS_RPN, Bench, part
from mmdet_asap.measure.nms.cases import Case, calls, indices, one_read, seeded
from mmdet_asap.measure.proposals import Setting

_IOU, _LIMIT, _PER_IMAGE = 0.7, 300, 12_000

Proposals = Sequence[Sequence[Tensor]]  # for each image: boxes, scores and anchor ids, best first


@part('nms on real proposals, by boxes in', NEEDS_RPN, ('boxes', 'Boxes in'))
def boxes(bench: Bench) -> Iterator[Case]:
    images = _best_proposals(bench)
    for limit in (None, _LIMIT) if images else ():
        series = f'At most {limit} kept' if limit else 'No limit'
        sizes = (size for size in bench.sizes if size > (limit or 0))
        yield from (_nms_case(bench, images, size, limit, series) for size in sizes)


@part('nms on real proposals, by boxes kept', NEEDS_RPN, ('limit', 'Limit on boxes kept'))
def kept(bench: Bench) -> Iterator[Case]:
    images, size = _best_proposals(bench), min(max(bench.sizes), _PER_IMAGE)
    for limit in (10, 100, 300, 1000, 3000) if images else ():
        yield _nms_case(bench, images, size, limit, f'{size:,} boxes')


def _nms_case(bench: Bench, images: Proposals, size: int, limit: int | None, series: str) -> Case:
    inputs = [own[:2] for own in _inputs(images, size)]
    rivals = calls(dict(stock=mmcv.ops.nms, ours=ours.nms), inputs, _IOU, max_num=limit or -1)
    for peer in bench.peers:
        rivals[peer] = [peers.nms(peer, own[0], own[1], _IOU, limit or size) for own in inputs]
    name = f'{size:,} boxes, ' + (f'at most {limit:,} kept' if limit else 'no limit')
    return Case(name, rivals, facts=dict(series=series, boxes=size, limit=limit))


@part('The other ops', NEEDS_RPN)
def ops(bench: Bench) -> Iterator[Case]:
    if not (images := _best_proposals(bench)):
        return
    (recording, stage), few = bench.rpns[0], min(max(bench.sizes), 2000)
    inputs = _inputs(images, few)
    for method in ('linear', 'gaussian'):
        soft = dict(stock=mmcv.ops.soft_nms, ours=ours.soft_nms)
        rivals = calls(soft, [own[:2] for own in inputs], 0.5, method=method)
        yield Case(f'soft_nms, {method}, {few:,} boxes', rivals)

    labelled = [(boxes, scores, ids % 5) for boxes, scores, ids in inputs]
    batched = dict(stock=mmcv.ops.batched_nms, ours=ours.batched_nms)
    rivals = calls(batched, labelled, dict(type='nms', iou_threshold=0.5))
    others = {
        name: op for name, op in peers.batched_nms(bench.device).items() if name in bench.peers
    }
    yield Case(f'batched_nms, 5 labels, {few:,} boxes', rivals | calls(others, labelled, 0.5))

    logits = [image['rpn'][0][:1] for image in recording.images]
    count = min(1000, *(maps.numel() for (maps,) in logits))
    selections = {
        'torch.topk': lambda maps: maps[0].permute(1, 2, 0).flatten().topk(count).indices,
        'ours': lambda maps: ours.select([maps], count).indices[0, 0],
    }
    yield Case(f"select, {count:,} of a level's logits", calls(selections, logits))

    size = min(max(bench.sizes), *(len(boxes) for boxes, _, _ in images))
    shapes = [[maps.shape[2:] for maps in image['rpn'][0]] for image in recording.images]
    for limit, bound in (_LIMIT, f'at most {_LIMIT} kept'), (-1, 'no limit'):
        rivals = {}
        for setting in Setting('exact', limit), Setting('ASAP', limit, bench.gamma):
            tables = stage.stage_settings(setting).tables
            rivals[setting.label] = [
                partial(ours.asap_nms, boxes, scores, ids, tables, sizes, _IOU, limit)
                for (boxes, scores, ids), sizes in zip(_inputs(images, size), shapes, strict=False)
            ]
        yield Case(f'asap_nms, {size:,} boxes, {bound}', rivals)


def _best_proposals(bench: Bench) -> Proposals:
    """The first RPN's candidates before NMS. Nothing without an RPN."""
    images = []
    for recording, stage in bench.rpns[:1]:
        for image in recording.images:
            # Twice as many leaves enough after boxes without area are dropped.
            levels = stage.candidates(image['rpn'], image['meta'], 2 * _PER_IMAGE)
            boxes, logits, _, ids = map(torch.cat, zip(*levels, strict=True))
            logits, best = logits.topk(min(_PER_IMAGE, len(logits)))
            images.append((boxes[best], logits.sigmoid(), ids[best]))
    return images


def _inputs(images: Proposals, size: int) -> list[list[Tensor]]:
    """`size` shuffled proposals of each image. If it has too few, the next ones lie beside it."""
    inputs = []
    # The quadratic rivals take long over a large input, and no cache holds one anyway.
    for first in range(min(len(images), max(50_000 // size, 1))):
        needed = math.ceil(size / len(images[first][0]))
        tiles, side = list(islice(cycle(images), first, first + 2 * needed)), math.ceil(needed**0.5)
        pitch = max(float(boxes.max()) for boxes, _, _ in tiles) + 1
        placed = [
            (boxes + pitch * boxes.new_tensor([i % side, i // side] * 2), scores, ids)
            for i, (boxes, scores, ids) in enumerate(tiles)
        ]
        columns = [torch.cat(column)[:size] for column in zip(*placed, strict=True)]
        order = torch.randperm(len(columns[0]), generator=seeded(first)).to(columns[0].device)
        inputs.append([column[order] for column in columns])
    return inputs


@part('multiclass_nms: scores above 1e-4, 300 kept', 'an RoI box head', ('classes', 'Classes'))
def classes(bench: Bench) -> Iterator[Case]:
    for recording in [r for r in bench.recordings if all(i.get('box') for i in r.images)][:1]:
        results = [  # Without a test_cfg, it stops before its NMS, which takes seconds an image.
            recording.stock.box.predict_by_feat(**image['box'], batch_img_metas=[image['meta']])[0]
            for image in recording.images[:3]
        ]
        for count in bench.class_counts:
            inputs = [
                _split_classes(get_box_tensor(own.bboxes), own.scores, count, seed)
                for seed, own in enumerate(results)
            ]
            yield _class_case(inputs, 'nms', 'Hard, a box per class')
            yield _class_case(inputs, 'soft_nms', 'Soft, a box per class')
            shared = [(boxes[:, :4].contiguous(), scores) for boxes, scores in inputs]
            runtimes = [peer for peer in bench.peers if peer in peers.RUNTIMES]
            yield _class_case(shared, 'nms', 'Hard, shared boxes', runtimes)


def _split_classes(boxes: Tensor, scores: Tensor, classes: int, seed: int) -> tuple[Tensor, Tensor]:
    """A box head's output as (N, 4C) boxes and (N, C + 1) scores, for another number of classes.

    Each real class splits into several that take its box and divide its score unevenly.
    """
    real = scores.shape[1] - 1
    parents = (torch.arange(classes) % real).to(scores.device)
    weights = (2 * torch.randn(len(scores), classes, generator=seeded(seed))).exp().to(scores)
    totals = scores.new_zeros(len(scores), real).index_add_(1, parents, weights)
    split = scores[:, parents] * weights / totals[:, parents]
    per_class = boxes.unflatten(1, (-1, 4)).expand(-1, real, -1)[:, parents].flatten(1)
    return per_class, torch.cat([split, scores[:, -1:]], 1)


def _class_case(
    inputs: Sequence[tuple[Tensor, Tensor]], kind: str, series: str, runtimes: Sequence[str] = ()
) -> Case:
    floor, count = 1e-4, inputs[0][1].shape[1] - 1
    functions = dict(stock=multiclass_nms, ours=ours.multiclass_nms)
    rivals = calls(
        functions, inputs, floor, dict(type=kind, iou_threshold=0.5), _LIMIT, return_inds=True
    )
    for peer in runtimes:
        rivals[peer] = [
            peers.multiclass_nms(peer, b, s[:, :-1], 0.5, floor, _LIMIT) for b, s in inputs
        ]
    rivals |= one_read([[scores] for _, scores in inputs])
    candidates = sum(int((scores[:, :-1] > floor).sum()) for _, scores in inputs) // len(inputs)

    def read(output: Any) -> Tensor:
        rows = indices(output)
        return rows if rows.ndim == 1 else rows[:, 2] * count + rows[:, 1]

    facts = dict(series=series, classes=count, candidates=candidates)
    return Case(f'{count:,} classes: {series.lower()}', rivals, read, facts)
