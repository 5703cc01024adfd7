"""Deformable attention, against `grid_sample`."""

import pytest
import torch
import torch.nn.functional as F

from mmdet_asap.errors import InputError
from mmdet_asap.ops import deformable_attention

SHAPES = [[9, 13], [1, 1], [4, 2]]


def reference(value, shapes, locations, weights):
    total, levels = 0, value.double().split([height * width for height, width in shapes], 1)
    for level, (maps, shape) in enumerate(zip(levels, shapes, strict=True)):
        maps = maps.permute(0, 2, 3, 1).flatten(0, 1).unflatten(2, shape)
        grid = 2 * locations[:, :, :, level].double().transpose(1, 2).flatten(0, 1) - 1
        samples = F.grid_sample(maps, grid, align_corners=False).unflatten(0, (len(value), -1))
        total += torch.einsum('bhcqp,bqhp->bqhc', samples, weights[:, :, :, level].double())
    return total.flatten(2)


def case(heads=2, channels=32, points=4, queries=300, shapes=SHAPES):
    torch.manual_seed(0)
    value = torch.randn(2, sum(height * width for height, width in shapes), heads, channels)
    locations = torch.rand(2, queries, heads, len(shapes), points, 2) * 1.6 - 0.3
    return value, shapes, locations, torch.rand(locations.shape[:5])


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
@pytest.mark.parametrize('sizes', [(8, 32, 4), (1, 1, 1), (3, 21, 5), (2, 55, 3)])
def test_it_equals_the_reference(sizes, dtype):
    value, *rest = case(*sizes)
    found, expected = (
        deformable_attention(value.to(dtype), *rest),
        reference(value.to(dtype), *rest),
    )
    assert found.dtype == dtype
    rounding = 2**-8 if dtype == torch.bfloat16 else 0
    torch.testing.assert_close(found.double(), expected, atol=2e-5, rtol=rounding)


@pytest.mark.parametrize('where', [torch.nan, torch.inf, -torch.inf, 3e38, -7.0])
def test_a_point_that_is_outside_or_not_finite_adds_nothing(where):
    value, shapes, locations, weights = case()
    spoilt, unweighted = locations.clone(), weights.clone()
    spoilt[:, ::3, :, 0, 1, 0] = spoilt[:, ::3, :, 2, 0, 1] = where
    unweighted[:, ::3, :, 0, 1] = unweighted[:, ::3, :, 2, 0] = 0
    expected = deformable_attention(value, shapes, locations, unweighted)
    assert deformable_attention(value, shapes, spoilt, weights).equal(expected)


@pytest.mark.parametrize('corners', [2, 4])
@pytest.mark.parametrize('sizes', [(8, 32, 4), (3, 21, 5)])
def test_with_references_it_takes_offsets_and_logits(sizes, corners):
    value, shapes, offsets, logits = case(*sizes)
    offsets, logits, references = 3 * offsets - 1, 200 * logits**9, torch.rand(2, 300, 3, corners)
    own = references[:, :, None, :, None]
    steps = (
        own[..., 2:] / 2 / sizes[2] if corners == 4 else 1 / torch.tensor(shapes).flip(1)[:, None]
    )
    weights = logits.flatten(3).softmax(3).view_as(logits)
    expected = reference(value, shapes, own[..., :2] + offsets * steps, weights)
    found = deformable_attention(value, shapes, offsets, logits, references)
    torch.testing.assert_close(found.double(), expected, atol=2e-5, rtol=0)


def test_a_value_that_is_not_finite_reaches_only_the_points_beside_it():
    value, shapes, locations, weights = case(shapes=[[9, 13]])
    value[:, 0], locations = torch.nan, locations.abs() + 0.3
    assert deformable_attention(value, shapes, locations, weights).isfinite().all()


def test_threads_and_layouts_change_no_bit():
    value, shapes, locations, weights = case()
    expected, before = (
        deformable_attention(value, shapes, locations, weights),
        torch.get_num_threads(),
    )
    turned = value.transpose(0, 1).contiguous().transpose(0, 1)
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found = deformable_attention(turned, torch.tensor(shapes), locations.numpy(), weights)
            assert found.equal(expected)
    finally:
        torch.set_num_threads(before)


def test_nothing_to_sample_and_misfits():
    assert deformable_attention(*case(queries=0)).shape == (2, 0, 64)
    assert not deformable_attention(*case(shapes=[[0, 5]])).any()
    value, shapes, locations, weights = case()
    for message, arguments in {
        'they must agree': (value[:, 1:], shapes, locations, weights),
        'locations has shape': (value, shapes, locations[:, :, :1], weights),
        'weights has shape': (value, shapes, locations, weights[:, 1:]),
        'references has shape': (value, shapes, locations, weights, torch.rand(2, 300, 3, 3)),
        'each side is 0 to': (value, [[-9, -13], *shapes[1:]], locations, weights),
        'no gradient': (value.clone().requires_grad_(), shapes, locations, weights),
    }.items():
        with pytest.raises(InputError, match=message):
            deformable_attention(*arguments)


@pytest.mark.skipif(torch.__version__ < '2.4', reason='opcheck came later')
def test_opcheck():
    value, shapes, *rest = case(queries=3)
    deformable_attention(value, shapes, *rest)
    op = torch.ops.mmdet_asap.deformable_attention.default
    torch.library.opcheck(op, (value, torch.tensor(shapes), *rest))
