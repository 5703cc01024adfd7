"""The parts that time a detector's stages, on its recorded outputs."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from mmdet.models.roi_heads import FCNMaskHead
from mmdet.structures.bbox import get_box_tensor
from mmdet.structures.mask import encode_mask_results
from mmengine import ConfigDict
from pycocotools.mask import decode
from torch import Tensor

from mmdet_asap import ops
from mmdet_asap.hosts.mmdet.roi_heads import ExtractorMixin
from mmdet_asap.measure import timing
from mmdet_asap.measure.configs import is_ours
from mmdet_asap.measure.heads import Heads
from mmdet_asap.measure.nms import peers
from mmdet_asap.measure.nms.bench import NEEDS_RPN, Bench, part
from mmdet_asap.measure.nms.cases import FLOOR, Case, calls, one_read, seeded
from mmdet_asap.measure.proposals import Maps, Setting, with_own_setting
from mmdet_asap.measure.subjects import members

_POOLED_IMAGES = 3  # An image's maps take 100 MB, and so are not recorded.
_MASKS, _MASK_SIDE = 100, 28
_PICTURE_SIZES = ((480, 640), (1080, 1920))


def boxes_and_labels(results: Any) -> Tensor:
    return torch.cat([torch.column_stack([get_box_tensor(r.bboxes), r.labels]) for r in results])


@part("The RPN head's predict_by_feat", NEEDS_RPN)
def proposals(bench: Bench) -> Iterator[Case]:
    for recording, stage in bench.rpns:
        for kept in dict.fromkeys([stage.cfg.max_per_img, 2000]):
            usual = (
                Setting('stock', kept),
                Setting('exact', kept),
                Setting('ASAP', kept, bench.gamma),
            )
            rivals = {
                setting.label: [
                    stage.call(setting, i['rpn'], [i['meta']]) for i in recording.images
                ]
                for setting in with_own_setting(usual, recording.ours.rpn, stage.iou_threshold)
            }
            rivals |= one_read([image['rpn'][0] for image in recording.images])
            yield Case(f'{recording.subject.name}, {kept:,} kept', rivals, boxes_and_labels)


@part('Proposals for a batch, by threads', f'{NEEDS_RPN}, on the CPU')
def threads(bench: Bench) -> Iterator[Case]:
    for recording, stage in bench.rpns if bench.device.type == 'cpu' else ():
        images, setting = recording.images, Setting('ASAP', stage.cfg.max_per_img, bench.gamma)
        # Two orders of the images make two batches to cycle over.
        batches = [
            [stage.call(setting, _as_batch([i['rpn'] for i in order]), [i['meta'] for i in order])]
            for order in (images, images[::-1])
        ]
        runs = {'1 thread': partial(_on_threads, 1), '2 threads': partial(_on_threads, 2)}
        name = f'{recording.subject.name}, {setting.label}, batch of {len(images)}'
        yield Case(name, calls(runs, batches), boxes_and_labels)


def _on_threads(count: int, call: timing.Call) -> Any:
    with timing.threads(count):
        return call()


def _as_batch(images: Sequence[Maps]) -> Maps:
    """Several images' RPN outputs as one batch. The padding has low scores."""

    def stacked(maps: Sequence[Tensor], filler: float) -> Tensor:
        return torch.nested.as_nested_tensor([own[0] for own in maps]).to_padded_tensor(filler)

    outputs = zip(zip(*images, strict=True), (-1e4, 0), strict=True)
    return [[stacked(maps, filler) for maps in zip(*own, strict=True)] for own, filler in outputs]


@part("The last head's predict_by_feat", 'a dense head or an RoI box head')
def detections(bench: Bench) -> Iterator[Case]:
    for recording in bench.recordings:
        images, name = recording.images, recording.subject.name
        kind = 'dense' if 'dense' in images[0] else 'box'
        if not all(image.get(kind) for image in images):
            continue
        if not is_ours(getattr(recording.ours, kind)):
            bench.notes.append(f'{name}: `accelerate` leaves its last head.')
            continue
        heads = {key: partial(_last_stage, getattr(recording, key)) for key in ('stock', 'ours')}
        logits = [i[kind][0] if kind == 'dense' else i[kind]['cls_scores'] for i in images]
        yield Case(name, calls(heads, [[i] for i in images]) | one_read(logits), boxes_and_labels)


def _last_stage(heads: Heads, image: dict[str, Any], rescale: bool = True) -> Any:
    meta = image['meta']
    shared = dict(batch_img_metas=[meta], rescale=rescale and 'scale_factor' in meta)
    if 'dense' in image:
        return heads.dense.predict_by_feat(*image['dense'], **shared)
    return heads.box.predict_by_feat(**image['box'], rcnn_test_cfg=heads.roi.test_cfg, **shared)


@part('RoI pooling', 'a SingleRoIExtractor with average RoIAlign, on the CPU')
def pooling(bench: Bench) -> Iterator[Case]:
    for recording in bench.recordings if bench.device.type == 'cpu' else ():
        stock, ours = (  # The last box head's RoIs are recorded.
            members(getattr(heads.roi, 'bbox_roi_extractor', None))[-1]
            for heads in (recording.stock, recording.ours)
        )
        images = [(i, image['box']) for i, image in enumerate(recording.images) if image.get('box')]
        if not (images and isinstance(ours, ExtractorMixin)):
            continue
        model, inputs = recording.subject.model, []
        for index, box in images[:_POOLED_IMAGES]:
            pixels = model.data_preprocessor(recording.subject.batch(index))['inputs']
            maps = [level.contiguous() for level in model.extract_feat(pixels)[: stock.num_inputs]]
            inputs.append((maps, box['rois'][0]))
        last = [([m.to(memory_format=torch.channels_last) for m in maps], r) for maps, r in inputs]
        rivals = calls({'stock': stock.forward, 'ours, contiguous maps': ours.forward}, inputs)
        rivals |= calls({'ours, channels-last maps': ours.forward}, last)
        settings = ours.stage_settings(None)
        for peer in (name for name in bench.peers if name in ('torchvision', *peers.RUNTIMES)):
            rivals[peer] = [_by_level(peer, stock, settings, *own) for own in inputs]
        count = sum(len(rois) for _, rois in inputs) // len(inputs)
        shape = ' x '.join(map(str, (stock.out_channels, *settings.output_size)))
        yield Case(f'{recording.subject.name}, {count:,} RoIs of {shape}', rivals, _sketch)


def _by_level(peer: str, stock: Any, settings: Any, maps: list[Tensor], rois: Tensor) -> Any:
    """A peer is not charged for choosing the levels, or for merging their features."""
    levels = stock.map_roi_levels(rois, len(maps))
    runs = [
        peers.roi_align(peer, maps[level], rois[levels == level], settings.strides[level], settings)
        for level in levels.unique().tolist()
    ]
    return lambda: ([run() for run in runs], levels)


def _sketch(output: Any) -> Tensor:
    """For each RoI, its number and a few random sums of its features, which are quick to compare.

    `agreement` then allows a typical error of about 1e-4 of the largest feature.
    """
    if isinstance(output, tuple):
        parts, levels = output
        output = torch.cat([*map(torch.as_tensor, parts)])[levels.argsort(stable=True).argsort()]
    features = output.flatten(1)
    weights = torch.randn(features.shape[1], 8, generator=seeded(0)) / features.shape[1] ** 0.5
    sums = 100 * (features @ weights) / features.abs().max().clamp(min=1e-30)
    return torch.column_stack([torch.arange(len(sums)), sums])


@part('Pasting masks', 'a two-stage detector that finds something, on the CPU')
def masks(bench: Bench) -> Iterator[Case]:
    """Discs with uneven rims, in a detector's real boxes. Each fills about half of its box."""
    found = [
        boxes_and_labels(_last_stage(recording.stock, image, rescale=False))[:, :4]
        / torch.tensor(image['meta']['img_shape'][1::-1] * 2)
        for recording in (bench.recordings if bench.device.type == 'cpu' else ())
        for image in recording.images
        if image.get('box')
    ]
    if not sum(map(len, found)):
        return
    shares = torch.cat(found)[torch.randint(sum(map(len, found)), [_MASKS], generator=seeded(0))]
    axis, bumps = (
        torch.linspace(-1, 1, _MASK_SIDE),
        torch.randn(_MASKS, 1, 6, 6, generator=seeded(1)),
    )
    rims = 0.85 + 0.25 * torch.nn.functional.interpolate(bumps, _MASK_SIDE, mode='bicubic')
    logits = 12 * (rims - torch.hypot(axis, axis[:, None]))
    head, cfg = FCNMaskHead(num_convs=0, class_agnostic=True), ConfigDict(mask_thr_binary=0.5)

    def stock(boxes: Tensor, size: tuple[int, int]) -> Tensor:
        meta = dict(ori_shape=size, scale_factor=(1, 1))
        return head._predict_by_feat_single(logits, boxes, None, meta, cfg)

    def ours(*where: Any, op: Any = ops.paste_masks) -> Any:
        return op(logits[:, 0].sigmoid(), *where)

    pixels: dict[str, Any] = dict(stock=stock, ours=ours)
    pixels[FLOOR] = lambda _, size: torch.zeros(_MASKS, *size, dtype=torch.bool)
    encoded: dict[str, Any] = {
        'stock, then pycocotools': lambda *where: encode_mask_results(stock(*where).numpy()),
        'ours, then pycocotools': lambda *where: encode_mask_results(ours(*where).numpy()),
        'ours': partial(ours, op=ops.paste_masks_rle),
    }
    for size in _PICTURE_SIZES:
        name = f'{_MASKS} masks, {size[1]} x {size[0]}'
        inputs = [(shares * torch.tensor(size[::-1] * 2), size)]
        yield Case(name, calls(pixels, inputs), _edges)
        yield Case(f'{name}, as RLE', calls(encoded, inputs), _edges)


def _edges(masks: Any) -> Tensor:
    """Where runs start and end. That tells masks apart in far fewer numbers than their pixels."""
    edges = []
    for index, mask in enumerate(masks):
        pixels = (decode(mask) if isinstance(mask, dict) else mask.numpy()).ravel('K')
        edges.append(index * pixels.size + np.flatnonzero(np.diff(pixels, prepend=False)))
    return torch.from_numpy(np.concatenate(edges))
