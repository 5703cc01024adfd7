"""Pastes a mask head's small masks into the image, as pixels or as COCO's run-length encoding."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .arguments import as_numbers, as_tensor, as_whole, check_fraction
from .runtime.dispatch import declare


def paste_masks(
    masks: Tensor, boxes: Tensor, image_size: Sequence[int], threshold: float = 0.5
) -> Tensor:
    """Stretches each mask over its box, as MMDetection's FCNMaskHead does on the CPU.

    A pixel is set if its bilinear sample is at least `threshold`, and it lies within one pixel of
    the box rounded outwards. A box without width or height shows its mask's middle. One that is
    not finite, or so inverted that no pixel is left, gives an empty mask. A sample next to a NaN
    sets no pixel.

    Args:
        masks: (N, h, w) probabilities, with N up to 2**20 and sides up to 4,096.
        boxes: (N, 4) corners, in the image's pixels.
        image_size: (height, width), each up to 65,535.
        threshold: from 0 to 1.

    Returns:
        (N, height, width) bool, of at most 16 GiB.
    """
    return _paste_masks(**_arguments(masks, boxes, image_size, threshold))


def paste_masks_rle(
    masks: Tensor, boxes: Tensor, image_size: Sequence[int], threshold: float = 0.5
) -> list[dict[str, Any]]:
    """What `pycocotools.mask.encode` gives for each of `paste_masks`, without making them.

    Each dict has 'size', which is [height, width], and 'counts', which is bytes.
    """
    arguments = _arguments(masks, boxes, image_size, threshold)
    text = _paste_masks_rle(**arguments).cpu()
    lines = ctypes.string_at(text.data_ptr(), text.numel()).splitlines()
    return [{'size': [arguments['height'], arguments['width']], 'counts': line} for line in lines]


def _arguments(masks: Any, boxes: Any, image_size: Any, threshold: Any) -> dict[str, Any]:
    masks = as_tensor('masks', masks)
    boxes = as_tensor('boxes', boxes, masks, 4)
    height, width = (as_whole('image_size', n) for n in as_numbers('image_size', image_size, 2))
    threshold = check_fraction('threshold', threshold)
    return dict(masks=masks, boxes=boxes, height=height, width=width, threshold=threshold)


def _fake_pixels(masks: Tensor, height: int, width: int, **_: Any) -> Tensor:
    return masks.new_empty((masks.shape[0], height, width), dtype=torch.bool)


def _fake_text(masks: Tensor, **_: Any) -> Tensor:
    return masks.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.uint8)


_paste_masks = declare('paste_masks', _fake_pixels)
_paste_masks_rle = declare('paste_masks_rle', _fake_text)
