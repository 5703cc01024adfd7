"""Winograd's convolution and quantisation, against plain torch."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from mmdet_asap.errors import InputError
from mmdet_asap.ops.layers import quantize, winograd, winograd_weights

ACTIVATIONS = {
    ('none',): lambda y: y,
    ('relu',): F.relu,
    ('hardtanh', 0.0, 0.6): lambda y: y.clamp(0, 0.6),
    ('leaky_relu', 0.2): lambda y: F.leaky_relu(y, 0.2),
    ('swish',): F.silu,
    ('hardswish',): F.hardswish,
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def layer(inputs, outputs):
    return torch.randn(outputs, inputs, 3, 3) / inputs**0.5, torch.randn(outputs)


def assert_near(found, expected):
    assert found.shape == expected.shape and found.is_contiguous(memory_format=torch.channels_last)
    assert (found - expected).abs().max() < 5e-5 * expected.abs().max()


@pytest.mark.parametrize('channels', [(1, 1), (3, 17), (16, 64), (37, 49), (48, 150)])
def test_winograd_equals_a_convolution_in_fp64_at_odd_sizes(channels):
    weight, bias = layer(*channels)
    packed = winograd_weights(weight, bias)
    for batch, *size in [(1, 1, 1), (1, 2, 9), (3, 7, 7), (2, 8, 12), (1, 13, 30), (5, 14, 14)]:
        x = torch.randn(batch, channels[0], *size)
        assert_near(winograd(x, packed), F.conv2d(x.double(), weight.double(), bias.double(), 1, 1))


@pytest.mark.parametrize('activation', ACTIVATIONS)
def test_winograd_adds_a_shortcut_before_the_activation(activation):
    (weight, _), x = layer(20, 21), torch.randn(2, 20, 9, 11)
    shortcut = torch.randn(2, 21, 9, 11).contiguous(memory_format=torch.channels_last)
    expected = ACTIVATIONS[activation](F.conv2d(x, weight, padding=1) + shortcut)
    arguments = x, winograd_weights(weight, None), activation[0], activation[1:], shortcut
    assert_near(winograd(*arguments), expected)
    assert winograd(*arguments, out=shortcut) is shortcut
    assert_near(shortcut, expected)


@pytest.mark.parametrize('size', [(5, 5), (40, 60)])
def test_threads_and_the_batch_change_no_bit(size, set_threads):
    packed, x = winograd_weights(*layer(16, 200)), torch.randn(3, 16, *size)
    rows, results = torch.randn(3, 200_000), []
    for threads in (1, 2, 3):
        set_threads(threads)
        results.append((winograd(x, packed), *quantize(rows)))
    results.append((winograd(x[1:2], packed), *quantize(rows[1:2])))
    for first, *others, alone in zip(*results, strict=True):
        assert all(map(first.equal, others)) and first[1:2].equal(alone)


def test_winograd_takes_no_maps_and_names_a_misfit():
    packed = winograd_weights(*layer(4, 5))
    assert winograd(torch.ones(0, 4, 6, 6), packed).shape == (0, 5, 6, 6)
    with pytest.raises(InputError, match='not packed for 3 to 5 channels'):
        winograd(torch.ones(1, 3, 6, 6), packed)
    with pytest.raises(InputError, match='fp32 maps'):
        winograd(torch.ones(1, 4, 6, 6).double(), packed)
    with pytest.raises(InputError, match='need the shape'):
        winograd(torch.ones(1, 4, 6, 6), packed, shortcut=torch.ones(1, 5, 6, 7))


@pytest.mark.parametrize('shape', [(1, 1), (3, 7), (700, 129), (2, 70_001)])
def test_quantize_rounds_each_row_within_its_own_range(shape):
    for spread, offset in itertools.product((1e-20, 1, 1e37), (0, 5, -5)):
        rows = (torch.randn(shape) + offset) * spread * torch.rand(shape[0], 1)
        values, scales, zero_points = quantize(rows)
        low, high = rows.double().amin(1).clamp(max=0), rows.double().amax(1).clamp(min=0)
        torch.testing.assert_close(scales.double(), (high - low) / 255, rtol=1e-5, atol=1e-30)
        steps = rows.double() / scales[:, None] + zero_points[:, None]
        assert (values - steps).abs().max() < 0.501


def test_quantize_keeps_zeros_and_marks_what_is_not_finite():
    rows = torch.zeros(4, 100)
    rows[1, 3], rows[2, 99], rows[3, 0] = torch.nan, torch.inf, -1
    values, scales, zero_points = quantize(rows)
    assert scales.isnan().tolist() == [False, True, True, False]
    assert (values[:, 50] == zero_points).all() and zero_points[3] == 255
    assert [part.shape for part in quantize(torch.ones(0, 5))] == [(0, 5), (0,), (0,)]


@pytest.mark.skipif(torch.__version__ < '2.4', reason='opcheck came later')
def test_opcheck():
    x = torch.randn(1, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    packed, ops = winograd_weights(*layer(4, 4)), torch.ops.mmdet_asap
    arguments = winograd(x, packed), x, packed.weights, packed.bias, None, 0, 0.0, 1.0
    torch.library.opcheck(ops.winograd_into.default, arguments)
    torch.library.opcheck(ops.quantize.default, (torch.randn(3, 9),))
