"""Compares an accelerated RoI extractor or mask head with its stock twin, on made-up input."""

import functools
from typing import Any

import torch
from mmdet.models import FCNMaskHead
from mmengine.structures import InstanceData
from torch import Tensor

_LAYOUTS = torch.contiguous_format, torch.channels_last
_SIZE = 160, 224
_META = dict(ori_shape=(100, 140), scale_factor=(1.6, 1.6))
_COUNT = 12


@torch.no_grad()
def gives_stock_results(ours: Any, stock: Any, cfg: Any) -> bool:
    """Whether `ours` gives, in both layouts, what `stock` gives for contiguous input."""
    if isinstance(stock, FCNMaskHead):
        wanted = _masks(stock, cfg, _LAYOUTS[0])
        # A pixel within rounding of the threshold may fall on either side.
        return bool(wanted.any()) and all(
            (_masks(ours, cfg, layout) != wanted).sum() <= 2 for layout in _LAYOUTS
        )
    wanted = _features(stock, _LAYOUTS[0])
    allowed = 1e-5 * (wanted.max() - wanted.min())
    return bool(allowed > 0) and all(
        (_features(ours, layout) - wanted).abs().max() <= allowed for layout in _LAYOUTS
    )


def _features(extractor: Any, layout: torch.memory_format) -> Tensor:
    channels = extractor.out_channels
    if getattr(extractor, 'aggregation', '') == 'concat':
        channels //= extractor.num_inputs
    sizes = [(-(-_SIZE[0] // s), -(-_SIZE[1] // s)) for s in extractor.featmap_strides]
    maps = [_noise((2, channels, *size), layout) for size in sizes]
    return extractor(maps, torch.column_stack([torch.arange(_COUNT) % 2, _boxes()]))


def _masks(head: Any, cfg: Any, layout: torch.memory_format) -> Tensor:
    channels = 1 if head.class_agnostic else head.num_classes
    results = InstanceData(bboxes=_boxes(), labels=torch.arange(_COUNT) % head.num_classes)
    logits = _noise((_COUNT, channels, 28, 28), layout)
    return head.predict_by_feat([logits], [results], [_META], cfg, rescale=True)[0].masks


def _boxes() -> Tensor:
    """From 8 to 800 pixels wide, so that every level gets some, and some leave the image."""
    corners = 80 + 20 * _noise((_COUNT, 2))
    half = 4 * torch.logspace(0, 2, _COUNT)[:, None] * torch.tensor([1, 0.7])
    return torch.cat([corners - half, corners + half], 1)


@functools.lru_cache(maxsize=32)
def _noise(shape: tuple[int, ...], layout: torch.memory_format = _LAYOUTS[0]) -> Tensor:
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return noise.contiguous(memory_format=layout)
