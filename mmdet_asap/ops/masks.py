"""Makes full-size masks from a head's small maps, as pixels or as COCO's run-length encoding."""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import as_numbers, as_tensor, as_whole, check_fraction, check_threshold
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
    return _as_dicts(_paste_masks_rle(**arguments), (arguments['height'], arguments['width']))


class Resizing(NamedTuple):
    """The (height, width) of a map after each step to its mask. Both resizes are bilinear."""

    upsampled: Sequence[int]  # no smaller than the map
    cropped: Sequence[int]  # from the top left
    resized: Sequence[int]
    size: Sequence[int]  # cropped again. Each side is up to 65,535.
    aligned: bool = False  # the upsampling is CondInst's `aligned_bilinear`, by a whole factor


class ResizedMasks(NamedTuple):
    masks: Any  # (N, height, width) bool, or N dicts of RLE
    boxes: Tensor  # (N, 4) corners around each mask, or zeros for an empty one
    scores: Tensor  # (N,) the mean sigmoid of each mask's values if it is `scored`, or else 0


def resize_masks(
    maps: Tensor, resizing: Resizing, threshold: float = 0, scored: bool = False
) -> ResizedMasks:
    """Resizes (N, h, w) maps of the whole picture, and sets the pixels that exceed `threshold`.

    It gives what two calls of torch's `interpolate` would, but for rounding, and holds no full-size
    floats. A pixel within two cells of a NaN may be left unset. The masks may take up to 16 GiB.
    """
    return ResizedMasks(*_resize_masks(**_resizing(maps, resizing, threshold), scored=scored))


def resize_masks_rle(
    maps: Tensor, resizing: Resizing, threshold: float = 0, scored: bool = False
) -> ResizedMasks:
    """As `resize_masks`, with the masks in the form of `paste_masks_rle`."""
    arguments = _resizing(maps, resizing, threshold)
    text, boxes, scores = _resize_masks_rle(**arguments, scored=scored)
    return ResizedMasks(_as_dicts(text, arguments['sizes'][6:]), boxes, scores)


def assign_pixels(maps: Tensor, scores: Tensor, resizing: Resizing) -> tuple[Tensor, Tensor]:
    """Gives each pixel to the first of N resized maps whose score times sigmoid is greatest.

    Returns:
        (height, width) int32: twice that map's number, plus 1 if its logit there is at least 0.
        (N, 2) int64: the pixels that each map wins, and those at which its logit is at least 0.
    """
    return _assign_pixels(**_resizing(maps, resizing, 0), scores=scores)


def _as_dicts(text: Tensor, size: Sequence[int]) -> list[dict[str, Any]]:
    text = text.cpu()
    lines = ctypes.string_at(text.data_ptr(), text.numel()).splitlines()
    return [{'size': list(size), 'counts': line} for line in lines]


def _resizing(maps: Any, resizing: Resizing, threshold: Any) -> dict[str, Any]:
    *pairs, aligned = Resizing(*resizing)
    named = zip(Resizing._fields, pairs, strict=False)
    sizes = [as_whole(name, n) for name, pair in named for n in as_numbers(name, pair, 2)]
    maps, threshold = as_tensor('maps', maps), check_threshold('threshold', threshold)
    return dict(maps=maps, sizes=sizes, aligned=bool(aligned), threshold=threshold)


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


def _fake_resized(maps: Tensor, sizes: Sequence[int], rle: bool, **_: Any) -> tuple[Tensor, ...]:
    masks = _fake_text(maps) if rle else _fake_pixels(maps, *sizes[6:])
    shapes = (maps.shape[0], 4), (maps.shape[0],)
    return masks, *(maps.new_empty(shape, dtype=torch.float32) for shape in shapes)


def _fake_owners(maps: Tensor, sizes: Sequence[int], **_: Any) -> tuple[Tensor, Tensor]:
    areas = maps.new_empty((maps.shape[0], 2), dtype=torch.int64)
    return maps.new_empty(sizes[6:], dtype=torch.int32), areas


_resize_masks = declare('resize_masks', partial(_fake_resized, rle=False))
_resize_masks_rle = declare('resize_masks_rle', partial(_fake_resized, rle=True))
_assign_pixels = declare('assign_pixels', _fake_owners)
_paste_masks = declare('paste_masks', _fake_pixels)
_paste_masks_rle = declare('paste_masks_rle', _fake_text)
