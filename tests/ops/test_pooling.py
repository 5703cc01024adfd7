import math

import numpy as np
import pytest
import torch

from mmdet_asap.errors import InputError
from mmdet_asap.ops import roi_align

STRIDES = (4, 8, 16, 32)
TOLERANCE = 1e-5  # the maps' range is 1


def pyramid(channels=19, levels=4):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, channels, 160 // stride, 200 // stride) for stride in STRIDES[:levels]]
    return [torch.rand(shape, generator=generator) - 0.5 for shape in shapes]


def some_rois(count=30):
    """Of every level at a finest_scale of 14. Some cross the edges, or lie beyond them."""
    draws = torch.rand(count, 5, generator=torch.Generator().manual_seed(1))
    centres, sides = draws[:, :2] * 240 - 30, 2 ** (draws[:, 2:3] * 7 + draws[:, 3:] * 2)
    images = torch.arange(count)[:, None] % 2
    return torch.cat([images, centres - sides / 2, centres + sides / 2], 1)


def levels_of(rois, finest_scale, count):
    # torch's own fp32 root is a last bit off on some processors.
    sizes = (rois[:, 3:] - rois[:, 1:3]).prod(1).double().sqrt().float()
    return (sizes / finest_scale + 1e-6).log2().floor().clamp(0, count - 1).long()


def plain(maps, rois, size, ratio, aligned, factor=1):
    """Interpolates at every sample."""
    pooled = []
    for roi, level in zip(rois, levels_of(rois, 14, len(maps)), strict=True):
        cells = maps[level][int(roi[0])].double()
        centre, sides = (roi[1:3] + roi[3:]).double() / 2, (roi[3:] - roi[1:3]).double() * factor
        starts, sides = (centre - sides / 2) / STRIDES[level] - aligned / 2, sides / STRIDES[level]
        for dim, start, side, bins in zip((2, 1), starts, sides, size[::-1], strict=True):
            side, length = side if aligned else max(side, 1), cells.shape[dim]
            count = bins * (ratio if ratio > 0 else math.ceil(side / bins))
            at = start + (torch.arange(count).double() + 0.5) * side / count
            inside, at = (at >= -1) & (at <= length), at.clamp(0, length - 1)
            cells = cells.movedim(dim, -1)
            samples = cells[..., at.long()].lerp(cells[..., at.ceil().long()], at % 1) * inside
            cells = samples.unflatten(-1, (bins, -1)).mean(-1).movedim(-1, dim)
        pooled.append(cells)
    return torch.stack(pooled).float()


def pool(maps, rois, *settings, **options):
    return roi_align(maps, rois, STRIDES[: len(maps)], *settings, finest_scale=14, **options)


@pytest.mark.parametrize('aligned', [True, False])
@pytest.mark.parametrize(
    ('channels', 'levels', 'size', 'ratio', 'factor'),
    [
        (32, 4, (7, 7), 0, None),
        (19, 4, (14, 14), 2, None),
        (1, 1, (1, 1), -1, None),
        (3, 1, (17, 2), 1, 0.5),
        (40, 3, (3, 9), 0, 1.7),
    ],
)
def test_equals_the_plain_reference(channels, levels, size, ratio, factor, aligned):
    maps, rois = pyramid(channels, levels), some_rois()
    assert len(levels_of(rois, 14, levels).unique()) == levels
    result = pool(maps, rois, size, ratio, aligned, roi_scale_factor=factor)
    expected = plain(maps, rois, size, ratio, aligned, factor or 1)
    assert result.is_contiguous()
    torch.testing.assert_close(result, expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize('aligned', [True, False])
@pytest.mark.parametrize(('ratio', 'factor'), [(0, None), (2, None), (0, 1.3), (3, 1.0)])
def test_equals_stock(ratio, factor, aligned):
    extractors = pytest.importorskip('mmdet.models.roi_heads.roi_extractors')
    layer = dict(type='RoIAlign', output_size=(7, 4), sampling_ratio=ratio, aligned=aligned)
    stock = extractors.SingleRoIExtractor(layer, 19, STRIDES, 14)
    # Whole pixels put samples exactly on cells and on the limits of the map.
    edges = [[0, -2, -2, -2, 9], [0, -4, -4, -4, -4], [1, 202, 150, 202, 162], [1, 9, 9, 9, 9]]
    far = [[0, -3000, -2000, 5000, 4000], [1, -9e4, 5, 9e4, 30], [1, 900, 900, 950, 950]]
    rois = torch.cat([some_rois(200), some_rois(200).round(), torch.tensor(edges + far)])
    result = pool(pyramid(), rois, (7, 4), ratio, aligned, roi_scale_factor=factor)
    torch.testing.assert_close(result, stock(pyramid(), rois, factor), rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize('finest_scale', [56, 20])
def test_levels_change_at_the_same_float_as_in_stock(finest_scale):
    areas = (finest_scale * 2.0 ** torch.arange(1, 6)) ** 2
    areas = (areas.view(torch.int32)[:, None] - torch.arange(-4, 60).int()).view(torch.float32)
    rois = torch.zeros(areas.numel(), 5)
    rois[:, 3], rois[:, 4] = areas.flatten() / 256, 256
    maps = [torch.full((1, 1, 1, 1), float(level)) for level in range(6)]
    found = roi_align(maps, rois, [1e5] * 6, 1, finest_scale=finest_scale).flatten()
    expected = levels_of(rois, finest_scale, 6)
    assert (expected.view(5, -1).diff().sum(1) == -1).all()
    assert found.tolist() == expected.tolist()


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_every_layout_and_type_gives_the_same_bits(dtype):
    maps, rois = [level.to(dtype) for level in pyramid(35)], some_rois()
    expected = pool([level.float() for level in maps], rois)
    layouts = [
        lambda level: level,
        lambda level: level.contiguous(memory_format=torch.channels_last),
        lambda level: level.mT.contiguous().mT,
        lambda level: level.repeat_interleave(2, 3)[..., 1::2],
    ]
    for layout in layouts:
        assert torch.equal(pool([layout(level) for level in maps], rois), expected)


def test_every_half_value_is_read_exactly():
    cells = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(1, 16, 64, 64)
    result = roi_align(cells, [[0, 0, 0, 64, 64]], 1, 64)
    torch.testing.assert_close(result, cells.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
@pytest.mark.parametrize('layout', [torch.contiguous_format, torch.channels_last])
def test_the_result_has_the_layout_and_type_asked_for(layout, dtype):
    maps, rois = pyramid(), some_rois()
    result = pool(maps, rois, channels_last=layout == torch.channels_last, dtype=dtype)
    assert result.is_contiguous(memory_format=layout)
    assert result.dtype == dtype and torch.equal(result, pool(maps, rois).to(dtype))


def test_out_is_filled_or_refused():
    maps, rois = pyramid(), some_rois()
    expected = roi_align(maps, rois, STRIDES)
    out = torch.full_like(expected, math.nan)
    assert roi_align(maps, rois, STRIDES, out=out) is out and out.equal(expected)
    for wrong in (out[1:], out.bfloat16(), out.mT, out.to('meta'), out.numpy()):
        with pytest.raises(InputError, match='^out '):
            roi_align(maps, rois, STRIDES, out=wrong)


def test_two_threads_give_the_same_bits():
    maps, rois, before = pyramid(80), some_rois(600), torch.get_num_threads()
    results = []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            results.append(pool(maps, rois))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.mark.parametrize('ratio', [0, 2, 1024])
@pytest.mark.parametrize('levels', [1, 4])
def test_hostile_rois_give_zeros_and_harm_no_others(levels, ratio):
    maps, rois = pyramid(levels=levels), some_rois(8)
    hostile = [[image, 10, 10, 50, 50] for image in (-1, 2, 1e30, math.nan)]
    hostile += [[0, 50, 10, 10, 50], [0, 50, 50, 10, 10], [0, 900, 10, 950, 50]]
    for far in (1e30, 3e38, math.inf, math.nan):
        hostile += [[0, 10, 10, far, 50], [0, 10, -far, 50, 50], [0, far, far, far, far]]
    result = pool(maps, torch.cat([torch.tensor(hostile), rois]), 7, ratio)
    assert not result[: len(hostile)].any()
    assert torch.equal(result[len(hostile) :], pool(maps, rois, 7, ratio))


def test_a_huge_roi_counts_its_samples_beyond_the_map():
    side = 2.0**22
    result = roi_align(torch.ones(1, 1, 8, 8), [[0, -side, -side, side, side]] * 1000, 1, 1)
    assert result.unique().tolist() == [pytest.approx((10 / 2 / side) ** 2, rel=1e-6, abs=0)]


@pytest.mark.parametrize('value', [math.nan, math.inf])
@pytest.mark.parametrize(('ratio', 'spoiled'), [(0, [[0, 0], [1, 2]]), (1, [])])
def test_a_bad_cell_reaches_only_the_bins_that_read_it(value, ratio, spoiled):
    cells = torch.ones(1, 16, 20, 20)
    cells[0, 3, 0, 0] = cells[0, 3, 5, 10] = value
    result = roi_align(cells, [[0, 0, 0, 25, 25]], 1, 5, ratio)[0]
    assert (~result.isfinite()).nonzero().tolist() == [[3, *at] for at in spoiled]


def test_empty_input():
    assert pool(pyramid(), torch.zeros(0, 5), (3, 2)).shape == (0, 19, 3, 2)
    assert pool(pyramid(0), some_rois(4)).shape == (4, 0, 7, 7)
    for shape in ((0, 16, 5, 5), (2, 16, 0, 5), (2, 16, 5, 0)):
        assert torch.equal(pool([torch.ones(shape)], some_rois(4)), torch.zeros(4, 16, 7, 7))


def test_arguments_as_users_have_them():
    (level,), rois = pyramid(levels=1), some_rois().round()
    expected = pool([level], rois)
    assert torch.equal(roi_align(level, rois.long(), 4), expected)
    assert torch.equal(roi_align([level.numpy()], rois.numpy(), np.array([4]), 7.0), expected)
    with torch.no_grad():
        assert torch.equal(pool([level.requires_grad_()], rois.T.contiguous().T), expected)


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (dict(maps=[]), 'no maps'),
        (dict(maps=[torch.ones(3, 5, 5)] * 2), r'maps\[0\] has shape'),
        (dict(maps=[torch.ones(1, 3, 5, 5), torch.ones(1, 4, 5, 5)]), r'maps\[1\] has shape'),
        (dict(maps=[torch.ones(1, 3, 5, 5), torch.ones(2, 3, 5, 5)]), r'maps\[1\] has shape'),
        (dict(maps=[torch.ones(1, 1, 1, 16385)] * 2), 'limit of 16384'),
        (dict(maps=[torch.ones(1).expand(1, 8, 16384, 16384)] * 2), '2147483647 values'),
        (dict(maps=[torch.ones(1, 3, 5, 5, requires_grad=True)] * 2), 'need a gradient'),
        (dict(rois=torch.ones(3, 4)), r'rois has shape \[3, 4\]'),
        (dict(rois=torch.ones(5).expand(2**31, 5)), 'rois has 2147483648 rows'),
        (dict(strides=[4, 8, 16]), '3 strides for 2 maps'),
        (dict(strides=[4, 0]), 'strides is 0'),
        (dict(strides=[4, math.inf]), 'strides is inf'),
        (dict(output_size=0), 'output_size is'),
        (dict(output_size=(7, 1025)), 'output_size is .* 1024'),
        (dict(output_size=2.5), 'output_size is 2.5'),
        (dict(output_size=(7, 7, 7)), 'output_size has 3'),
        (dict(sampling_ratio=10**9), 'sampling_ratio is .* 1024'),
        (dict(aligned='no'), 'aligned is'),
        (dict(finest_scale=math.nan), 'finest_scale is nan'),
        (dict(roi_scale_factor=-1), 'roi_scale_factor is -1'),
        (dict(dtype=torch.int8), 'dtype is'),
    ],
)
def test_a_bad_argument_is_named(change, message):
    arguments = dict(maps=[torch.ones(1, 3, 5, 5)] * 2, rois=torch.ones(3, 5), strides=[4, 8])
    with pytest.raises(InputError, match=message):
        roi_align(**arguments | change)


@pytest.mark.skipif(not hasattr(torch.library, 'opcheck'), reason='needs torch 2.4')
@pytest.mark.parametrize('other', [False, True])
def test_opcheck_and_compile(other):
    maps, rois = pyramid(3, 2), some_rois(4)
    dtype = torch.bfloat16 if other else torch.float32
    options = dict(roi_scale_factor=1.5 if other else None, channels_last=other, dtype=dtype)
    expected = pool(maps, rois, **options)
    compiled = torch.compile(pool, backend='aot_eager', fullgraph=True)
    assert torch.equal(compiled(maps, rois, **options), expected)
    arguments = (maps, rois, [4.0, 8.0], 7, 3, 0, True, 14.0, None, other, other)
    results = torch.library.opcheck(torch.ops.mmdet_asap.roi_align.default, arguments)
    assert set(results.values()) == {'SUCCESS'}
