"""The ops of masks over the whole picture, and the torch code that other devices run instead."""

import importlib
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from mmdet_asap import stages
from mmdet_asap.errors import InputError
from mmdet_asap.ops import Resizing, resize_masks, resize_masks_rle
from mmdet_asap.ops.mask_bits import mask_overlaps, pack_masks
from mmdet_asap.ops.masks import assign_pixels

whole_masks = importlib.import_module('mmdet_asap.stages.whole_masks')

CASES = {
    'enlarged': ((12, 20), Resizing((48, 80), (45, 77), (101, 203), (101, 203))),
    'shrunk': ((30, 40), Resizing((120, 160), (120, 131), (17, 65), (17, 65))),
    'cropped last': ((9, 9), Resizing((72, 72), (72, 72), (150, 149), (99, 128))),
    'uneven': ((13, 17), Resizing((50, 67), (50, 67), (50, 67), (50, 67))),
    'not upsampled': ((21, 70), Resizing((21, 70), (20, 69), (33, 64), (33, 64))),
    'aligned': ((12, 20), Resizing((48, 80), (47, 80), (70, 131), (70, 131), True)),
    'one pixel': ((8, 8), Resizing((32, 32), (30, 30), (1, 1), (1, 1))),
    'one cell': ((1, 1), Resizing((4, 4), (1, 3), (5, 70), (5, 70))),
}
USUAL = CASES['enlarged'][1]


def logits(cells=(12, 20), count=7):
    """Noise, blobs with wide flat areas, and an empty and a full mask."""
    noise = 4 * torch.randn(count, *cells, generator=torch.Generator().manual_seed(0))
    noise[2:] = interpolate(noise[None, 2:, :3, :3], cells, mode='bilinear')[0]
    noise[-2], noise[-1] = -1 - noise[0].abs(), 1 + noise[1].abs()
    return noise


def resized(maps, resizing):
    """The full-size floats."""
    upsampled, cropped, second, size, aligned = resizing
    if aligned:
        maps = maps.numpy()
        for axis, (cells, pixels) in enumerate(zip(maps.shape[1:], upsampled, strict=True), 1):
            factor = pixels // cells
            at = (np.arange(pixels) - factor // 2) / factor
            maps = np.apply_along_axis(lambda x, at=at: np.interp(at, range(len(x)), x), axis, maps)
        maps = torch.from_numpy(maps).float()
    maps = interpolate(maps[None], upsampled, mode='bilinear')[..., : cropped[0], : cropped[1]]
    return interpolate(maps, second, mode='bilinear')[0, :, : size[0], : size[1]]


def check_masks(found, values, threshold):
    masks, boxes, scores = found
    assert masks.dtype == torch.bool and masks.shape == values.shape
    assert ((masks == (values > threshold)) | ((values - threshold).abs() < 1e-4)).all()
    for mask, box, score, own in zip(masks, boxes.tolist(), scores, values, strict=True):
        ys, xs = mask.nonzero().T.tolist()
        assert box == ([min(xs), min(ys), max(xs) + 1, max(ys) + 1] if xs else [0] * 4)
        assert abs(score - own[mask].sigmoid().sum() / (len(xs) + 1e-6)) < 1e-5


def check_owners(found, values, scores):
    owners, areas = found
    claims, winners = values.sigmoid() * scores[:, None, None], owners[None].long() // 2
    assert owners.dtype == torch.int32
    assert (claims.gather(0, winners)[0] > claims.amax(0) - 1e-5).all()
    own = values.gather(0, winners)[0]
    assert ((owners % 2 == (own >= 0)) | (own.abs() < 1e-4)).all()
    assert areas[:, 0].equal(winners.flatten().bincount(minlength=len(values)))
    assert ((areas[:, 1] - (values >= 0).sum((1, 2))).abs() <= (values.abs() < 1e-4).sum()).all()


@pytest.mark.parametrize('threshold', [0, 0.7, -2])
@pytest.mark.parametrize('name', CASES)
def test_it_equals_two_resizes_and_pycocotools(name, threshold):
    cells, resizing = CASES[name]
    maps = logits(cells)
    found = resize_masks(maps, resizing, threshold, scored=True)
    check_masks(found, resized(maps, resizing), threshold)
    plain, encoded = (op(maps, resizing, threshold) for op in (resize_masks, resize_masks_rle))
    assert plain.masks.equal(found.masks) and plain.boxes.equal(found.boxes)
    assert encoded.boxes.equal(found.boxes) and not plain.scores.any()
    encode = pytest.importorskip('pycocotools.mask').encode
    assert encoded.masks == encode(np.asfortranarray(found.masks.permute(1, 2, 0), np.uint8))


@pytest.mark.parametrize('name', CASES)
def test_each_pixel_goes_to_the_strongest_claim(name):
    cells, resizing = CASES[name]
    maps, scores = logits(cells), torch.linspace(1, 0.6, 7)
    check_owners(assign_pixels(maps, scores, resizing), resized(maps, resizing), scores)


def test_the_first_of_equal_claims_wins():
    assert assign_pixels(torch.ones(3, 12, 20), torch.ones(3), USUAL)[0].unique().tolist() == [1]


@pytest.mark.parametrize('name', ['enlarged', 'cropped last', 'aligned'])
def test_other_devices_resize_a_few_maps_at_a_time(name, monkeypatch):
    def spy(values, *arguments, **options):
        counts.append(values.shape[1])
        return interpolate(values, *arguments, **options)

    cells, resizing = CASES[name]
    maps, scores, counts = logits(cells), torch.linspace(1, 0.6, 7), []
    monkeypatch.setattr(whole_masks, 'lacks_kernel', lambda *_: True)
    monkeypatch.setattr(whole_masks, '_CHUNK', 2 * math.prod(resizing.resized))
    monkeypatch.setattr(whole_masks.F, 'interpolate', spy)
    settings, values = stages.WholeMaskSettings(0.7, 4, scored=True), resized(maps, resizing)
    check_masks(stages.whole_masks(maps, resizing, settings), values, 0.7)
    check_owners(whole_masks.pixel_owners(maps, scores, resizing), values, scores)
    assert stages.whole_masks(maps[:0], resizing, settings).masks.shape == (0, *resizing.size)
    assert set(counts) == {1, 2}


def test_masks_stay_on_their_device_and_rle_leaves_it(lazy):
    maps, settings = logits(), stages.WholeMaskSettings(0, 4, scored=True)
    found = stages.whole_masks(maps.to(lazy), USUAL, settings)
    assert {own.device for own in found} == {lazy}
    check_masks([own.cpu() for own in found], resized(maps, USUAL), 0)
    encoded = stages.whole_masks(maps.to(lazy), USUAL, settings, rle=True)
    assert encoded.masks == resize_masks_rle(maps, USUAL).masks


def test_a_nan_harms_only_the_pixels_near_it():
    maps = logits()
    clean = resize_masks(maps, USUAL).masks
    maps[:, 0, 0] = math.nan
    found = resize_masks(maps, USUAL, scored=True)
    assert not found.masks[:, 0, 0].any() and found.scores.isfinite().all()
    assert found.masks[:, 30:].equal(clean[:, 30:]) and found.masks[..., 30:].equal(clean[..., 30:])


def test_layout_type_and_threads_change_no_bit():
    maps, before = logits().bfloat16(), torch.get_num_threads()
    expected = resize_masks(maps.float(), USUAL, scored=True)
    try:
        torch.set_num_threads(2)
        for own in (maps, maps.double().mT.contiguous().mT.requires_grad_(), maps.float().numpy()):
            assert all(map(torch.equal, resize_masks(own, USUAL, scored=True), expected))
    finally:
        torch.set_num_threads(before)
    assert resize_masks(maps[:0], USUAL).masks.shape == (0, *USUAL.size)
    assert resize_masks_rle(maps[:0], USUAL).masks == []


def test_rle_of_a_huge_picture_needs_no_pixels():
    side = (60000, 60000)
    resizing = Resizing((4, 4), (4, 4), side, side)
    assert resize_masks_rle(-torch.ones(5, 1, 1), resizing).masks[0]['size'] == list(side)
    with pytest.raises(InputError, match='16 GiB.*resize_masks_rle'):
        resize_masks(torch.ones(5, 1, 1), resizing)


@pytest.mark.parametrize(
    ('changes', 'cause'),
    [
        (dict(upsampled=(11, 80)), 'upsample to no less'),
        (dict(cropped=(49, 77)), 'crop to no more'),
        (dict(cropped=(0, 77)), 'crop to no more'),
        (dict(size=(102, 203)), 'crop to no more'),
        (dict(resized=(2**40, 203)), 'keep each side'),
        (dict(size=(0, 203)), '^image_size'),
        (dict(size=101), '^size'),
        (dict(upsampled=(50, 80), aligned=True), 'whole factor'),
    ],
)
def test_sizes_that_do_not_fit_are_named(changes, cause):
    with pytest.raises(InputError, match=cause):
        resize_masks(logits(), USUAL._replace(**changes))


@pytest.mark.parametrize('cells', [0, 1, 63, 64, 65, 1000])
def test_bits_give_areas_sums_and_overlaps(cells):
    maps = torch.rand(9, cells, generator=torch.Generator().manual_seed(cells))
    maps[0], maps[1, : cells // 2], maps[2, cells // 3 :] = 0, 0, 0
    labels, masks = torch.tensor([0, 1, 1, 0, 1, 2, 0, 1, 0]), (maps > 0.4).float()
    bits, areas, sums = pack_masks(maps, 0.4)
    assert areas.equal(masks.sum(1))
    torch.testing.assert_close(sums, (maps * masks).sum(1))
    expected = (masks @ masks.T * (labels[:, None] == labels)).triu(1)
    assert mask_overlaps(bits, labels).equal(expected)


def test_other_devices_give_the_same_matrix_nms(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    scores = [torch.rand(2, 3, side, side, generator=generator) for side in (4, 3)]
    scores[0][1] = 0  # so that one image has fewer candidates
    maps = logits(count=50).sigmoid().unflatten(0, (2, 25))
    masks = stages.WholeMaskSettings(0.5, 4)
    usual = stages.SOLOSettings(masks, (8, 100), 0.6, 20, 'gaussian', 2, 0.3, 15)

    def run(settings):
        def maps_of(cells):
            return maps[torch.arange(2)[:, None], cells]

        found, own = stages.solo_detections(scores, maps_of, (12, 20), settings)
        return stages.per_image(found.counts, found.scores, found.labels, own)

    cases = usual, replace(usual, kernel='linear')
    expected = list(map(run, cases))
    assert len(expected[0][0][0]) > len(expected[0][1][0]) > 1
    monkeypatch.setattr(stages.solo, 'can_read', lambda _: False)
    monkeypatch.setattr(stages.solo, 'pack_masks', None)
    monkeypatch.setattr(whole_masks, '_CHUNK', 2000)
    torch.testing.assert_close(list(map(run, cases)), expected)


@pytest.mark.skipif(not hasattr(torch.library, 'opcheck'), reason='needs torch 2.4')
def test_opcheck():
    maps, sizes = logits(), [side for pair in USUAL[:4] for side in pair]
    bits = pack_masks(maps.flatten(1), 0)[0]
    for name, arguments in {
        'resize_masks': (maps, sizes, False, 0.0, True),
        'resize_masks_rle': (maps, sizes, False, 0.0, True),
        'assign_pixels': (maps, torch.rand(7), sizes, False),
        'pack_masks': (maps.flatten(1), 0.0),
        'mask_overlaps': (bits, torch.arange(7) % 2),
    }.items():
        checks = torch.library.opcheck(getattr(torch.ops.mmdet_asap, name).default, arguments)
        assert set(checks.values()) == {'SUCCESS'}
