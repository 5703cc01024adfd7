"""Full-size masks from a mask head's output. Images differ in size, so it takes one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.masks import paste_masks, paste_masks_rle

# (K, height, width) pixels or, where `rle` is set, a dict of COCO's run-length encoding for each.
Masks = Tensor | list[dict[str, Any]]


@dataclass(frozen=True)
class MaskSettings:
    threshold: float = 0.5  # the least probability of a pixel that is set
    class_agnostic: bool = False  # the first channel serves every class


def final_masks(
    maps: Tensor,
    boxes: Tensor,
    labels: Tensor,
    image_size: tuple[int, int],
    settings: MaskSettings,
    are_logits: bool = True,
    rle: bool = False,
) -> Masks:
    """(K, height, width) bool masks, from (K, C, h, w) maps, (K, 4) corners and (K,) labels."""
    rows = torch.arange(len(maps), device=maps.device)
    own = maps[:, 0] if settings.class_agnostic else maps[rows, labels]
    own = own.detach().float()
    paste = paste_masks_rle if rle else paste_masks
    return paste(own.sigmoid() if are_logits else own, boxes, image_size, settings.threshold)


@dataclass(frozen=True)
class SoftMaskSettings:
    padding: int = 1  # cells of zeros around a mask, by which its box grows too


@torch.no_grad()
def soft_masks(
    masks: Tensor,
    boxes: Tensor,
    image_size: Sequence[int],
    settings: SoftMaskSettings,
    rle: bool = False,
) -> Masks:
    """(K, height, width) probabilities, from (K, h, h) ones and (K, 4) corners.

    Each mask is resized to its box in whole pixels, the last of which counts as inside. Writing
    the result is nearly all of the work, so torch's own resizing serves. RLE has the pixels
    that reach 0.5.
    """
    padding, (height, width) = settings.padding, image_size
    low, high = boxes.chunk(2, dim=1)
    growth = (masks.shape[2] + 2 * padding) / masks.shape[2]
    centre, half = (high + low) * 0.5, (high - low) * 0.5 * growth
    pixels = torch.cat([centre - half, centre + half], 1).long()
    padded = F.pad(masks, (padding,) * 4)
    if rle:
        return paste_masks_rle(padded, pixels + pixels.new_tensor([0, 0, 1, 1]), image_size)
    result = masks.new_zeros(len(masks), height, width)
    for whole, mask, (x1, y1, x2, y2) in zip(result, padded, pixels.tolist(), strict=True):
        left, top, right, bottom = max(x1, 0), max(y1, 0), min(x2 + 1, width), min(y2 + 1, height)
        if left < right and top < bottom:
            size = y2 - y1 + 1, x2 - x1 + 1
            resized = F.interpolate(mask[None, None], size, mode='bilinear')[0, 0]
            whole[top:bottom, left:right] = resized[top - y1 : bottom - y1, left - x1 : right - x1]
    return result
