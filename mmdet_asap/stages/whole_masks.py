"""Final masks from low-resolution maps of the whole picture. It takes one image at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.masks import ResizedMasks, Resizing, assign_pixels, resize_masks, resize_masks_rle
from ..ops.runtime.dispatch import can_read, lacks_kernel

_CHUNK = 1 << 23  # floats in one of torch's intermediate tensors


@dataclass(frozen=True)
class WholeMaskSettings:
    """How a head's maps become masks. They are upsampled to the network's input, then resized.

    Attributes:
        threshold: what a pixel must exceed, in the maps' own units.
        stride: the factor of the upsampling. None: whatever gives the size of the input.
        crops: the padding is cut off before the resize. If not, it is cut off afterwards.
        scored: a mask gives its detection's box, and its mean sigmoid multiplies the score.
        aligned: as in `ops.Resizing`.
        swaps_scales: without `crops`, the height is divided by the x scale, and the width by y.
    """

    threshold: float
    stride: int | None
    crops: bool = True
    scored: bool = False
    aligned: bool = False
    swaps_scales: bool = False

    def resizing(
        self,
        cells: Sequence[int],
        image_size: Sequence[int],
        original_size: Sequence[int] | None = None,
        scale: Sequence[float] = (1, 1),
        input_size: Sequence[int] | None = None,
    ) -> Resizing:
        """Returns the sizes that one image's maps go through. All are (height, width).

        Args:
            image_size: of the image in the network's input.
            original_size: None leaves the masks at the scale of that input.
            scale: the (x, y) factors by which the image was resized.
        """
        upsampled = input_size or cells
        if self.stride is not None:
            upsampled = [side * self.stride for side in cells]
        cropped = _within(image_size, upsampled) if self.crops else upsampled
        resized = size = original_size or cropped
        if original_size and not self.crops:
            scale = scale if self.swaps_scales else scale[::-1]
            resized = [math.ceil(n * (1 / own)) for n, own in zip(cropped, scale, strict=True)]
            size = _within(original_size, resized)
        return Resizing(upsampled, cropped, resized, size, self.aligned)


def _within(size: Sequence[int], bounds: Sequence[int]) -> tuple[int, int]:
    return min(size[0], bounds[0]), min(size[1], bounds[1])


@torch.no_grad()
def whole_masks(
    maps: Tensor, resizing: Resizing, settings: WholeMaskSettings, rle: bool = False
) -> ResizedMasks:
    """Returns the masks of (K, h, w) maps, and if they are `scored` their boxes and scores.

    RLE is always made on the CPU, as the maps are far less to copy there than the pixels.
    """
    threshold, scored = settings.threshold, settings.scored
    if rle or not lacks_kernel('resize_masks', maps):
        return (resize_masks_rle if rle else resize_masks)(maps, resizing, threshold, scored)
    masks = maps.new_empty((len(maps), *resizing.size), dtype=torch.bool)
    boxes = maps.new_zeros((len(maps), 4), dtype=torch.float32)
    scores = boxes.new_zeros(len(maps))
    for part, values in _resized_in_torch(maps, resizing):
        masks[part] = own = values > threshold
        if scored:
            boxes[part] = _boxes(own)
            scores[part] = (values.sigmoid() * own).sum((1, 2)) / (own.sum((1, 2)) + 1e-6)
    return ResizedMasks(masks, boxes, scores)


@torch.no_grad()
def pixel_owners(maps: Tensor, scores: Tensor, resizing: Resizing) -> tuple[Tensor, Tensor]:
    """As `ops.masks.assign_pixels`, on the maps' own device."""
    if not lacks_kernel('assign_pixels', maps):
        return assign_pixels(maps, scores, resizing)
    best = maps.new_full(tuple(resizing.size), -math.inf, dtype=torch.float32)
    owners, areas = torch.zeros_like(best, dtype=torch.int32), []
    for part, values in _resized_in_torch(maps, resizing):
        claims, leaders = (values.sigmoid() * scores[part, None, None]).max(0)
        is_set = values >= 0
        codes = 2 * (leaders + part.start) + is_set.gather(0, leaders[None])[0]
        owners, best = torch.where(claims > best, codes.int(), owners), best.maximum(claims)
        areas.append(is_set.sum((1, 2)))
    owned = (owners >> 1).flatten().bincount(minlength=len(maps))
    return owners, torch.stack([owned, torch.cat(areas)], 1)


def chunks(count: int, each: int, like: Tensor, most: int | None = None) -> list[slice]:
    """Cuts `count` rows of `each` values into slices of at most `most`. A graph gets one slice."""
    if not can_read(like):
        return [slice(None)]
    rows = max((most or _CHUNK) // max(each, 1), 1)
    return [slice(first, first + rows) for first in range(0, max(count, 1), rows)]


def _resized_in_torch(maps: Tensor, resizing: Resizing) -> Iterator[tuple[slice, Tensor]]:
    upsampled, cropped, resized, size, aligned = resizing
    largest = max(math.prod(upsampled), math.prod(resized))
    for part in chunks(len(maps), largest, maps) if len(maps) else ():
        values = maps[None, part].float()
        if aligned:
            values = _aligned_bilinear(values, upsampled[0] // maps.shape[1])
        else:
            values = F.interpolate(values, tuple(upsampled), mode='bilinear')
        values = values[:, :, : cropped[0], : cropped[1]]
        values = F.interpolate(values, tuple(resized), mode='bilinear')
        yield part, values[0, :, : size[0], : size[1]]


def _aligned_bilinear(maps: Tensor, factor: int) -> Tensor:
    height, width = (factor * side for side in maps.shape[2:])
    maps = F.pad(maps, (0, 1, 0, 1), mode='replicate')
    maps = F.interpolate(maps, (height + 1, width + 1), mode='bilinear', align_corners=True)
    return F.pad(maps, (factor // 2, 0) * 2, mode='replicate')[:, :, :height, :width]


def _boxes(masks: Tensor) -> Tensor:
    lows, highs = [], []
    for taken in (masks.any(1), masks.any(2)):
        places = torch.arange(taken.shape[1], device=masks.device)
        lows.append(torch.where(taken, places, taken.shape[1]).amin(1))
        highs.append(torch.where(taken, places + 1, 0).amax(1))
    return (torch.stack(lows + highs, 1) * (highs[0] > 0)[:, None]).float()
