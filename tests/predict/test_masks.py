"""The work on RLEs, against pycocotools on full-size pixels."""

import tracemalloc

import numpy as np
import pytest
from pycocotools.mask import encode

from mmdet_asap.errors import InputError
from mmdet_asap.predict.masks import decode, fit_masks, paste_masks, place


def rles(masks):
    return [encode(np.asfortranarray(mask, np.uint8)) for mask in masks]


def varied(height, width):
    """Empty, full, noise, and blocks with long runs that go on from column to column."""
    random = np.random.default_rng(height)
    masks = np.zeros((6, height, width), bool)
    masks[1], masks[2] = True, random.random((height, width)) < 0.5
    masks[3, :, width // 3 : width // 2] = masks[3, 0, 0] = masks[4, -1, -1] = True
    masks[5] = random.random((height, width)) < 0.002
    return masks


@pytest.mark.parametrize('size', [(1, 1), (1, 9), (9, 1), (150, 310)])
def test_decoding_and_padding(size):
    masks, larger = varied(*size), (size[0] + 1, size[1] + 2)
    assert np.array_equal(decode(rles(masks), size), masks)
    padded = np.pad(masks, [(0, 0), (0, 1), (0, 2)])
    assert np.array_equal(fit_masks(masks, larger), padded)
    assert fit_masks(rles(masks), larger) == rles(padded)


def test_placing_joins_and_stretches():
    for one in varied(40, 30):
        for other in varied(10, 12):
            expected = np.zeros((40, 70), bool)
            expected[:, 5:35] = one
            expected[10:, 22:] |= other.repeat(3, 0).repeat(4, 1)
            parts = zip(rles([one, other]), [(5, 0, 35, 40), (22, 10, 70, 40)], strict=True)
            assert [place(parts, (40, 70))] == rles([expected])


def test_box_masks_as_rle_are_the_pasted_ones():
    masks = np.random.default_rng(0).random((4, 7, 7), np.float32)
    boxes = np.float32([[-9, -9, 700, 70], [3.5, 4.5, 30.2, 41], [5, 5, 5, 5], [800, 0, 900, 9]])
    pixels = paste_masks(masks, boxes, (50, 600), 0.5)
    assert pixels[:2].any((1, 2)).all()
    assert paste_masks(masks, boxes, (50, 600), 0.5, rle=True) == rles(pixels)


def test_no_full_size_mask_is_made():
    size, box = (20_000, 20_000), np.float32([[9000, 9000, 9500, 9500]])
    tracemalloc.start()
    try:
        (mask,) = paste_masks(np.ones((1, 7, 7), np.float32), box, size, 0.5, rle=True)
        place([(mask, (0, 0, *size))], size)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
    with pytest.raises(InputError, match="Give masks='rle'"):
        decode([mask] * 50, size)
