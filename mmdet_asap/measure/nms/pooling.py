"""The benchmark's cases for RoI pooling, on a detector's real maps and RoIs.

Shapes: R RoIs, C channels, h x w bins.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmdet_asap.hosts.mmdet.roi_heads import ExtractorMixin
from mmdet_asap.measure.heads import find_heads
from mmdet_asap.measure.nms.cases import Case
from mmdet_asap.measure.nms.pooling_peers import POOLING_PEERS
from mmdet_asap.measure.nms.recording import Recording
from mmdet_asap.measure.nms.workloads import seeded
from mmdet_asap.measure.timing import Call
from mmdet_asap.stages import PoolingSettings

_IMAGES = 3  # An image's maps take 100 MB, and so are not recorded.
_LAYOUTS = {'contiguous': torch.contiguous_format, 'channels-last': torch.channels_last}


class _ByLevel(NamedTuple):
    """A peer's output. It is not charged for choosing levels, or for merging their features."""

    features: list[Any]
    rows: list[Tensor]


def pooling_cases(
    recordings: Sequence[Recording], peers: Sequence[str], device: torch.device
) -> Iterator[Case]:
    """Nothing but on the CPU, and for a box extractor that `accelerate` replaces whole."""
    for recording in recordings if device.type == 'cpu' else ():
        stock, ours = _extractor(recording.detector.model), _extractor(recording.accelerated)
        if not isinstance(ours, ExtractorMixin):
            continue
        settings = ours.stage_settings(None)
        inputs = _inputs(recording, stock.num_inputs)
        if not inputs:
            continue
        rivals: dict[str, list[Call]] = {'stock': [partial(stock.forward, *own) for own in inputs]}
        for name, layout in _LAYOUTS.items():
            rivals[f'ours, {name} maps'] = [
                partial(
                    ours.forward, [level.contiguous(memory_format=layout) for level in maps], rois
                )
                for maps, rois in inputs
            ]
        for name in peers:
            if name in POOLING_PEERS:
                rivals[name] = [_peer(name, stock, settings, *own) for own in inputs]
        count = sum(len(rois) for _, rois in inputs) // len(inputs)
        shape = ' x '.join(map(str, (stock.out_channels, *settings.output_size)))
        yield Case(f'{recording.detector.name}, {count:,} RoIs of {shape}', rivals, _sketch)


def _extractor(model: Any) -> Any:
    """The last box head's, whose RoIs are recorded."""
    found = getattr(find_heads(model).roi, 'bbox_roi_extractor', None)
    return found[-1] if isinstance(found, nn.ModuleList) else found


def _inputs(recording: Recording, levels: int) -> list[tuple[list[Tensor], Tensor]]:
    """The maps and RoIs of the first images that have any."""
    model = recording.detector.model
    inputs: list[tuple[list[Tensor], Tensor]] = []
    for index, image in enumerate(recording.images):
        if image.get('box') and len(inputs) < _IMAGES:
            pixels = model.data_preprocessor(recording.detector.batch(index))['inputs']
            maps = [level.contiguous() for level in model.extract_feat(pixels)[:levels]]
            inputs.append((maps, image['box']['rois'][0]))
    return inputs


def _peer(
    name: str, stock: Any, settings: PoolingSettings, maps: Sequence[Tensor], rois: Tensor
) -> Call:
    levels = stock.map_roi_levels(rois, len(maps))
    rows = [(levels == level).nonzero()[:, 0] for level in range(len(maps))]
    calls = [
        POOLING_PEERS[name](level, rois[own], stride, settings)
        for level, own, stride in zip(maps, rows, settings.strides, strict=False)
        if len(own)
    ]
    return lambda: _ByLevel([call() for call in calls], rows)


def _sketch(output: Any) -> Tensor:
    """For each RoI, its number and a few random sums of its features, which are quick to compare.

    `agreement` then allows a typical error of about 1e-4 of the largest feature.
    """
    if isinstance(output, _ByLevel):
        merged = torch.cat([torch.as_tensor(part) for part in output.features])
        output = merged[torch.cat(output.rows).argsort()]
    features = output.flatten(1)
    weights = torch.randn(features.shape[1], 8, generator=seeded(0)) / features.shape[1] ** 0.5
    sums = 100 * (features @ weights) / features.abs().max().clamp(min=1e-30)
    return torch.cat([torch.arange(len(sums))[:, None], sums], 1)
