"""Full-size masks from a mask head's output. Images differ in size, so it takes one at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..ops.masks import paste_masks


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
) -> Tensor:
    """(K, height, width) bool masks, from (K, C, h, w) maps, (K, 4) corners and (K,) labels."""
    own = maps[:, 0] if settings.class_agnostic else maps[torch.arange(len(maps)), labels]
    own = own.detach().float()
    return paste_masks(own.sigmoid() if are_logits else own, boxes, image_size, settings.threshold)
