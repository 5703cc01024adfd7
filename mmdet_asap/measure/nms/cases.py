"""What each part of the benchmark compares. A case's first rival is its reference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import mmcv.ops
import torch
from mmdet.models.layers import multiclass_nms as stock_multiclass_nms
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from mmdet_asap import ops
from mmdet_asap.errors import InputError
from mmdet_asap.measure.configs import is_ours
from mmdet_asap.measure.heads import find_heads
from mmdet_asap.measure.nms import workloads
from mmdet_asap.measure.nms.peers import CLASS_PEERS, LABEL_PEERS, PEERS
from mmdet_asap.measure.nms.recording import Recording
from mmdet_asap.measure.proposals import ProposalStage, Setting, with_own_setting
from mmdet_asap.measure.timing import Call, threads

FLOOR = 'floor'
_IOU = 0.7
_LIMIT = 300


def _indices(output: Any) -> Tensor:
    """Of ours and mmcv's (boxes, indices), or of a peer's indices alone."""
    kept = output[-1] if isinstance(output, tuple) else output
    return kept if isinstance(kept, Tensor) else torch.tensor(kept.astype('int64'))


def _instances(output: Any) -> Tensor:
    return torch.cat(
        [torch.cat([get_box_tensor(r.bboxes), r.labels[:, None].float()], 1) for r in output]
    )


@dataclass
class Case:
    name: str
    rivals: dict[str, list[Call]]
    read: Callable[[Any], Tensor] = _indices  # an output as `agreement` takes it
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass
class Cases:
    recordings: Sequence[Recording]
    peers: Sequence[str]
    gamma: float
    sizes: Sequence[int]
    class_counts: Sequence[int]
    device: torch.device
    refusals: list[str] = field(default_factory=list)  # why a detector's head is in no case

    def proposals(self) -> Iterator[Case]:
        for recording, stage in self._rpns:
            for kept in dict.fromkeys([stage.cfg.max_per_img, 2000]):
                settings = [Setting('stock', kept), *self._ours(kept)]
                rivals = {
                    setting.label: [
                        stage.call(setting, image['rpn'], [image['meta']])
                        for image in recording.images
                    ]
                    for setting in with_own_setting(
                        settings, recording.accelerated, stage.iou_threshold
                    )
                }
                rivals[FLOOR] = [partial(_read, image['rpn'][0]) for image in recording.images]
                yield Case(f'{recording.detector.name}, {kept:,} kept', rivals, _instances)

    def detections(self) -> Iterator[Case]:
        for recording in self.recordings:
            model, images = recording.detector.model, recording.images
            kind = 'dense' if 'dense' in images[0] else 'box'
            if not all(image.get(kind) for image in images):
                continue
            fast = recording.accelerated
            if not is_ours(getattr(find_heads(fast), kind)):
                self.refusals.append(
                    f'{recording.detector.name}: `accelerate` leaves its last head.'
                )
                continue
            rivals = {
                name: [_last_stage(kind, detector, image) for image in images]
                for name, detector in (('stock', model), ('ours', fast))
            }
            logits = [i[kind][0] if kind == 'dense' else i[kind]['cls_scores'] for i in images]
            rivals[FLOOR] = [partial(_read, maps) for maps in logits]
            yield Case(recording.detector.name, rivals, _instances)

    def boxes(self) -> Iterator[Case]:
        for limit in (None, _LIMIT):
            for size in self.sizes:
                if self._rpns and size > (limit or 0):
                    series = f'At most {limit} kept' if limit else 'No limit'
                    yield self._nms_case(size, limit, series)

    def kept(self) -> Iterator[Case]:
        for limit in (10, 100, 300, 1000, 3000):
            if self._rpns:
                yield self._nms_case(self._usual_size, limit, f'{self._usual_size:,} boxes')

    def classes(self) -> Iterator[Case]:
        recording = next((r for r in self.recordings if all(i.get('box') for i in r.images)), None)
        if recording is None:
            return
        head = find_heads(recording.detector.model).box
        # Stock takes seconds an image here.
        outputs = [workloads.box_head_outputs(head, image) for image in recording.images[:3]]
        for count in self.class_counts:
            inputs = [workloads.with_classes(*own, count, i) for i, own in enumerate(outputs)]
            yield self._class_case(inputs, 'nms', 'Hard, a box per class')
            yield self._class_case(inputs, 'soft_nms', 'Soft, a box per class')
            shared = [(boxes[:, :4].contiguous(), scores) for boxes, scores in inputs]
            yield self._class_case(shared, 'nms', 'Hard, shared boxes')

    def ops(self) -> Iterator[Case]:
        if not self._rpns:
            return
        size, few = self._usual_size, min(self._usual_size, 2000)
        inputs = self._boxes(few)
        for method in ('linear', 'gaussian'):
            plain = [own[:2] for own in inputs]
            rivals = versus(mmcv.ops.soft_nms, ops.soft_nms, plain, 0.5, method=method)
            yield Case(f'soft_nms, {method}, {few:,} boxes', rivals)
        labelled = [(boxes, scores, ids % 5) for boxes, scores, ids in inputs]
        cfg = dict(type='nms', iou_threshold=0.5)
        rivals = versus(mmcv.ops.batched_nms, ops.batched_nms, labelled, cfg)
        for name in LABEL_PEERS.keys() & self.peers:
            rivals[name] = [LABEL_PEERS[name](*own, 0.5) for own in labelled]
        yield Case(f'batched_nms, 5 labels, {few:,} boxes', rivals)
        logits = [image['rpn'][0][0] for image in self._rpns[0][0].images]
        count = min(1000, *(maps.numel() for maps in logits))
        rivals = {
            'torch.topk': [partial(_topk, maps, count) for maps in logits],
            'ours': [partial(_select, maps, count) for maps in logits],
        }
        yield Case(f"select, {count:,} of a level's logits", rivals)
        size = min(size, *(len(boxes) for boxes, _, _ in self._proposals))
        for limit in (_LIMIT, -1):
            yield self._asap_case(size, limit)

    def threads(self) -> Iterator[Case]:
        for recording, stage in self._rpns if self.device.type == 'cpu' else ():
            images = recording.images
            # Two orders of the images make two batches to cycle over.
            batches = [
                (workloads.as_batch([i['rpn'] for i in order]), [i['meta'] for i in order])
                for order in (images, images[::-1])
            ]
            setting = self._ours(stage.cfg.max_per_img)[-1]
            rivals: dict[str, list[Call]] = {
                name: [partial(_on_threads, count, stage.call(setting, *b)) for b in batches]
                for name, count in (('1 thread', 1), ('2 threads', 2))
            }
            name = f'{recording.detector.name}, {setting.label}, batch of {len(images)}'
            yield Case(name, rivals, _instances)

    def scattered(self) -> Iterator[Case]:
        for size in (max(self.sizes), 10 * max(self.sizes)):
            boxes, scores = (t.to(self.device) for t in workloads.scattered_boxes(size, 0))
            # The others compare all pairs, which would take hours.
            rivals = {n: [PEERS[n](boxes, scores, 0.5, size)] for n in self.peers if n == 'lsnms'}
            rivals['ours'] = [partial(ops.nms, boxes, scores, 0.5)]
            yield Case(f'{size:,} boxes', rivals, facts=dict(boxes=size))

    @cached_property
    def _rpns(self) -> list[tuple[Recording, ProposalStage]]:
        found = []
        for recording in self.recordings:
            if find_heads(recording.detector.model).rpn is not None:
                try:
                    found.append((recording, ProposalStage(recording.detector)))
                except InputError as error:
                    self.refusals.append(f'{recording.detector.name}: {error}')
        return found

    @cached_property
    def _proposals(self) -> list[tuple[Tensor, ...]]:
        recording, stage = self._rpns[0]
        return [workloads.best_proposals(stage, image) for image in recording.images]

    @property
    def _usual_size(self) -> int:
        return min(max(self.sizes), 12_000)

    def _ours(self, kept: int) -> list[Setting]:
        return [Setting('exact', kept), Setting('ASAP', kept, self.gamma)]

    def _boxes(self, size: int) -> list[list[Tensor]]:
        # The quadratic rivals take long over a large input, and no cache holds one anyway.
        count = min(len(self._proposals), max(50_000 // size, 1))
        return [workloads.real_boxes(self._proposals, size, first) for first in range(count)]

    def _nms_case(self, size: int, limit: int | None, series: str) -> Case:
        inputs = [own[:2] for own in self._boxes(size)]
        rivals = versus(mmcv.ops.nms, ops.nms, inputs, _IOU, max_num=limit or -1)
        for name in self.peers:
            rivals[name] = [PEERS[name](own[0], own[1], _IOU, limit or size) for own in inputs]
        name = f'{size:,} boxes, ' + (f'at most {limit:,} kept' if limit else 'no limit')
        return Case(name, rivals, facts=dict(series=series, boxes=size, limit=limit))

    def _class_case(self, inputs: Sequence[tuple[Tensor, Tensor]], kind: str, series: str) -> Case:
        floor, classes = 1e-4, inputs[0][1].shape[1] - 1
        settings = (floor, dict(type=kind, iou_threshold=0.5), _LIMIT)
        stock, ours = stock_multiclass_nms, ops.multiclass_nms
        rivals = versus(stock, ours, inputs, *settings, return_inds=True)
        for name in self.peers:
            if name in CLASS_PEERS and inputs[0][0].shape[1] == 4:
                peer = CLASS_PEERS[name]
                rivals[name] = [peer(b, s[:, :-1], 0.5, floor, _LIMIT) for b, s in inputs]
        rivals[FLOOR] = [partial(_read, [scores]) for _, scores in inputs]
        candidates = sum(int((scores[:, :-1] > floor).sum()) for _, scores in inputs)

        def read(output: Any) -> Tensor:
            kept = _indices(output)
            return kept if kept.ndim == 1 else kept[:, 2] * classes + kept[:, 1]

        facts = dict(series=series, classes=classes, candidates=candidates // len(inputs))
        return Case(f'{classes:,} classes: {series.lower()}', rivals, read, facts)

    def _asap_case(self, size: int, limit: int) -> Case:
        recording, stage = self._rpns[0]
        shapes = [[maps.shape[2:] for maps in image['rpn'][0]] for image in recording.images]
        inputs = list(zip(self._boxes(size), shapes, strict=False))
        rivals: dict[str, list[Call]] = {}
        for setting in self._ours(limit):
            tables = stage.stage_settings(setting).tables
            rivals[setting.label] = [
                partial(ops.asap_nms, boxes, scores, ids, tables, sizes, _IOU, limit)
                for (boxes, scores, ids), sizes in inputs
            ]
        kept = f'at most {limit} kept' if limit > 0 else 'no limit'
        return Case(f'asap_nms, {size:,} boxes, {kept}', rivals)


def versus(
    stock: Any, ours: Any, inputs: Sequence[Sequence[Tensor]], *settings: Any, **options: Any
) -> dict[str, list[Call]]:
    return {
        name: [partial(op, *own, *settings, **options) for own in inputs]
        for name, op in (('stock', stock), ('ours', ours))
    }


def _read(logits: Sequence[Tensor]) -> None:
    for maps in logits:
        maps.amax()


def _last_stage(kind: str, model: Any, image: dict[str, Any]) -> Call:
    heads = find_heads(model)
    shared = dict(batch_img_metas=[image['meta']], rescale='scale_factor' in image['meta'])
    if kind == 'dense':
        return partial(heads.dense.predict_by_feat, *image['dense'], **shared)
    cfg = heads.roi.test_cfg
    return partial(heads.box.predict_by_feat, **image['box'], rcnn_test_cfg=cfg, **shared)


def _topk(maps: Tensor, count: int) -> Tensor:
    return maps[0].permute(1, 2, 0).flatten().topk(count).indices


def _select(maps: Tensor, count: int) -> Tensor:
    return ops.select([maps], count).indices[0, 0]


def _on_threads(count: int, call: Call) -> Any:
    with threads(count):
        return call()
