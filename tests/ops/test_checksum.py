import numpy as np
import pytest
import torch

from mmdet_asap.ops.layers import checksum

PIECE, MASK = 1 << 18, 2**64 - 1
TYPE_CODES = {  # c10::ScalarType
    torch.uint8: 0,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.complex64: 9,
    torch.bool: 11,
    torch.bfloat16: 15,
}


def hash_bytes(data):
    words = np.frombuffer(data + bytes(-len(data) % 4), np.uint32)
    words = words + np.arange(len(words), dtype=np.uint32) * np.uint32(0x9E3779B9)
    words = (words ^ words >> 16) * np.uint32(0x7FEB352D)
    low = words ^ words >> 15
    high = low * np.uint32(0x846CA68B)
    return int((high ^ high >> 16).sum(dtype=np.uint32)) << 32 | int(low.sum(dtype=np.uint32))


def reference(tensors):
    headers, pieces = [], []
    for tensor in (tensor.detach().clone() for tensor in tensors):
        headers.append(TYPE_CODES[tensor.dtype] << 32 | tensor.ndim)
        headers += [n for pair in zip(tensor.shape, tensor.stride(), strict=True) for n in pair]
        data = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().tobytes()
        pieces += [hash_bytes(data[at : at + PIECE]) for at in range(0, len(data), PIECE)]
    state = 0
    for value in headers + pieces:
        state = (state + value + 0x9E3779B97F4A7C15) & MASK
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & MASK
        state = (state ^ state >> 27) * 0x94D049BB133111EB & MASK
        state ^= state >> 31
    return state


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def every_kind():
    with torch.inference_mode():
        inferred = normal(9) + 1
    return [
        *(normal(3, 37).abs().to(dtype) for dtype in TYPE_CODES),
        *((normal(size + 1).abs() * 50).byte()[1:] for size in range(140)),  # unaligned, any tail
        normal(4, 5, 3, 3).to(memory_format=torch.channels_last),
        normal(1, 7).expand(5, 7),
        normal(8, 9)[::2, 1:].T,
        normal(0, 3),
        normal(),
        torch.nn.Parameter(normal(6, 6)),
        inferred,
        normal(PIECE + 3),
    ]


@pytest.mark.parametrize('threads', [1, 2, 3])
def test_it_equals_the_reference(threads):
    tensors, before = every_kind(), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for some in (tensors, tensors[:5], tensors[-1:], ()):
            assert checksum(some) & MASK == reference(some)
    finally:
        torch.set_num_threads(before)


def test_every_bit_counts():
    data, seen = torch.zeros(135, dtype=torch.uint8), set()
    for byte in range(len(data)):
        for bit in range(8):
            data[byte] = 1 << bit
            seen.add(checksum([data]))
        data[byte] = 0
    assert len(seen | {checksum([data])}) == 8 * len(data) + 1


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
def test_changes_that_a_sum_or_an_xor_would_miss(dtype):
    a, b = normal(2, 512, 512).to(dtype)
    swapped = a.clone()
    swapped[0, [0, 64]] = a[0, [64, 0]]
    changes = [a, swapped, a[[1, 0, *range(2, 512)]], a.roll(256, 0), a.T, -a, a * 2, a.flatten()]
    lists = [[changed, b] for changed in changes]
    lists += [[b, a], [-a, -b], [a, a], [b, b], [a], [a, b, a[:0]], [a.view(torch.int16), b]]
    assert len(set(map(checksum, lists))) == len(lists)


def test_flipping_any_two_signs_gives_another_value():
    values, seen = torch.ones(64), []
    for pair in torch.combinations(torch.arange(64)):
        seen.append(checksum([values.index_fill(0, pair, -1)]))
    assert len(set(seen)) == len(seen)


def test_a_write_through_data_is_seen():
    weight = torch.nn.Parameter(normal(8, 8))
    before = checksum([weight])
    assert checksum([weight.detach().clone()]) == before
    weight.data[3, 3] += 1e-6
    assert checksum([weight]) != before


@pytest.mark.skipif(not hasattr(torch.library, 'opcheck'), reason='needs torch 2.4')
def test_opcheck():
    tensors = [normal(3, 4), normal(5)]
    checksum(tensors)
    results = torch.library.opcheck(torch.ops.mmdet_asap.checksum.default, (tensors,))
    assert set(results.values()) == {'SUCCESS'}
