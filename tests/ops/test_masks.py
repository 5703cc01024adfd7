import math

import numpy as np
import pytest
import torch
from torch.nn.functional import grid_sample

from mmdet_asap.errors import InputError
from mmdet_asap.ops import paste_masks, paste_masks_rle

SIZE = 70, 150
NAN, INF = math.nan, math.inf
ODD_BOXES = [
    [20, 10, 20, 40],  # no width
    [10, 20.5, 90, 20.5],  # no height, through pixels' centres
    [30.5, 30.5, 30.5, 30.5],
    [41.2, 12.9, 40.1, 12.2],  # inverted by less than the margin
    [5.1, 5.1, 5.3, 5.2],
    [-40, -30, 20, 25],
    [0, 0, 150, 70],
    [-1e6, -1e6, 1e6, 1e6],
    [-3e38, 0, 3e38, 70],  # its width overflows
]
LOST_BOXES = [
    [90, 50, 10, 5],
    [200, 10, 300, 50],
    [-90, -90, -9, -9],
    [3e38, 3e38, 3.1e38, 3.1e38],
    [NAN, 0, 50, 50],
    [0, 0, INF, 50],
    [-INF, -INF, INF, INF],
]


def scene(seed=0, shape=(28, 28), size=SIZE, count=12):
    generator = torch.Generator().manual_seed(seed)
    corners = torch.rand(count, 2, 2, generator=generator).sort(1).values * 1.2 - 0.1
    boxes = (corners * torch.tensor(size[::-1])).flatten(1)
    return torch.rand(count, *shape, generator=generator), boxes


def odd_scene(shape=(28, 28)):
    masks, boxes = scene(1, shape, count=20)
    boxes[: len(ODD_BOXES)] = torch.tensor(ODD_BOXES)
    return masks, boxes.clamp(max=torch.tensor([148, 68, INF, INF]))


def sampled(masks, boxes, size):
    """Each pixel's probability, and NaN outside the box's margin."""

    def axis(pixels, low, high):
        at = torch.arange(pixels)
        grid = ((at + 0.5 - low) / (high - low) * 2 - 1).nan_to_num(NAN, 0, 0)
        return torch.where((at >= low.floor() - 1) & (at < high.ceil() + 1), grid, NAN)

    x1, y1, x2, y2 = boxes.T[..., None]
    x, y = axis(size[1], x1, x2)[:, None], axis(size[0], y1, y2)[..., None]
    grid = torch.stack(torch.broadcast_tensors(x, y), -1)
    values = grid_sample(masks[:, None], grid.nan_to_num(), align_corners=False)[:, 0]
    return torch.where(grid.isnan().any(-1), NAN, values)


def assert_same_but_for_rounding(pasted, expected, values, threshold):
    assert (pasted.dtype, pasted.shape) == (torch.bool, expected.shape)
    assert ((values[pasted != expected] - threshold).abs() < 1e-5).all()
    assert (pasted != expected).sum() <= 5


@pytest.mark.parametrize('shape', [(28, 28), (1, 1), (3, 14), (112, 200)])
@pytest.mark.parametrize('size', [SIZE, (1, 1), (200, 3), (9, 64), (17, 129)])
def test_it_equals_plain_sampling(shape, size):
    masks, boxes = scene(0, shape, size)
    values = sampled(masks, boxes, size)
    for threshold in (0, 0.3, 0.5, 1):
        pasted = paste_masks(masks, boxes, size, threshold)
        assert_same_but_for_rounding(pasted, values >= threshold, values, threshold)


@pytest.mark.parametrize('threshold', [0, 0.2, 0.5])
def test_it_equals_mmdetection_on_odd_boxes_and_nan(threshold):
    heads = pytest.importorskip('mmdet.models.roi_heads', exc_type=ImportError)
    from mmengine import ConfigDict

    logits, boxes = odd_scene()
    logits = 8 * logits - 4
    logits[5:8, 3::7, ::9] = NAN
    stock = heads.FCNMaskHead(num_convs=0, class_agnostic=True)._predict_by_feat_single(
        logits[:, None],
        boxes,
        None,
        dict(ori_shape=SIZE, scale_factor=(1, 1)),
        ConfigDict(mask_thr_binary=threshold),
    )
    masks = logits.sigmoid()
    pasted = paste_masks(masks, boxes, SIZE, threshold)
    assert_same_but_for_rounding(pasted, stock, sampled(masks, boxes, SIZE), threshold)


def test_a_sample_equal_to_the_threshold_is_set():
    pasted = paste_masks(torch.full((1, 4, 4), 0.3), torch.tensor([[0, 0, 40, 40]]), (50, 50), 0.3)
    assert pasted[0, 5:35, 5:35].all() and pasted.sum() == 30 * 30


def test_lost_boxes_and_nan_give_empty_masks_and_harm_no_other():
    masks, boxes = scene(count=20)
    clean, lost = paste_masks(masks, boxes, SIZE, 0), len(LOST_BOXES)
    boxes[:lost], masks[lost] = torch.tensor(LOST_BOXES), NAN
    boxes[lost] = torch.tensor([0, 0, 150, 70])
    pasted = paste_masks(masks, boxes, SIZE, 0)
    assert not pasted[: lost + 1].any()
    assert torch.equal(pasted[lost + 1 :], clean[lost + 1 :]) and clean[lost + 1 :].any()


@pytest.mark.parametrize('threshold', [0, 0.1, 0.5, 1])
@pytest.mark.parametrize('size', [SIZE, (1, 1), (1, 130), (70, 1), (700, 640)])
def test_rle_is_pycocotools_encoding(size, threshold):
    coco = pytest.importorskip('pycocotools.mask')
    masks, boxes = odd_scene((5, 9))
    boxes[-len(LOST_BOXES) :] = torch.tensor(LOST_BOXES)
    pasted = paste_masks(masks, boxes, size, threshold).permute(1, 2, 0).numpy()
    expected = coco.encode(np.asfortranarray(pasted, np.uint8))
    assert paste_masks_rle(masks, boxes, size, threshold) == expected


def test_rle_reaches_the_largest_image():
    coco, side = pytest.importorskip('pycocotools.mask'), 65535
    corner = torch.tensor([[side - 8, side - 8, side, side]]).expand(100, 4)
    encoded = paste_masks_rle(torch.ones(100, 8, 8), corner, (side, side))
    runs = [(side - 8) * (side + 1), 8, *[side - 8, 8] * 7]
    assert encoded == [coco.frPyObjects(dict(size=[side, side], counts=runs), side, side)] * 100


@pytest.mark.parametrize('dtype', [torch.half, torch.bfloat16, torch.float, torch.double])
def test_any_type_and_strides_give_the_result_of_their_values(dtype):
    masks, boxes = (tensor.to(dtype) for tensor in scene(shape=(14, 40)))
    masks, boxes = masks.transpose(1, 2)[::2, 1::2], boxes[::2]
    plain = masks.float().contiguous(), boxes.float().contiguous(), SIZE
    assert torch.equal(paste_masks(masks.requires_grad_(), boxes, SIZE), paste_masks(*plain))
    assert paste_masks_rle(masks, boxes, SIZE) == paste_masks_rle(*plain)


def test_arrays_serve_as_tensors_and_no_masks_give_none():
    masks, boxes = scene()
    pasted = paste_masks(masks.numpy(), boxes.tolist(), np.int32(SIZE), np.float32(0.5))
    assert torch.equal(pasted, paste_masks(masks, boxes, SIZE))
    assert paste_masks(masks[:0], boxes[:0], SIZE).shape == (0, *SIZE)
    assert paste_masks_rle(masks[:0], boxes[:0], SIZE) == []


def test_two_threads_give_the_bits_of_one():
    arguments, before, results = (*odd_scene(), SIZE), torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            results.append((paste_masks(*arguments).numpy().tobytes(), paste_masks_rle(*arguments)))
    finally:
        torch.set_num_threads(before)
    assert results[0] == results[1]


@pytest.mark.parametrize('op', [paste_masks, paste_masks_rle])
@pytest.mark.parametrize(
    ('name', 'value'),
    [
        ('masks', None),
        ('masks', torch.ones(2, 1, 4, 4)),
        ('masks', torch.ones(2, 0, 4)),
        ('masks', torch.ones(1).expand(2, 4, 4097)),
        ('masks', torch.ones(1).expand(2**20 + 1, 4, 4)),
        ('masks', torch.ones(2, 4, 4, dtype=torch.cfloat)),
        ('boxes', torch.ones(3, 4)),
        ('boxes', torch.ones(2, 5)),
        ('image_size', 64),
        ('image_size', (64, 64, 3)),
        ('image_size', (64.5, 64)),
        ('image_size', (0, 64)),
        ('image_size', (64, 65536)),
        ('threshold', -1),
        ('threshold', 128),
        ('threshold', NAN),
    ],
)
def test_a_bad_argument_is_named(op, name, value):
    good = dict(masks=torch.ones(2, 4, 4), boxes=torch.ones(2, 4), image_size=(64, 64))
    with pytest.raises(InputError, match=f'^{name} '):
        op(**{**good, name: value})


def test_too_large_a_result_is_refused():
    with pytest.raises(InputError, match='16 GiB.*paste_masks_rle'):
        paste_masks(torch.ones(5, 4, 4), torch.ones(5, 4), (60000, 60000))


@pytest.mark.skipif(not hasattr(torch.library, 'opcheck'), reason='needs torch 2.4')
def test_opcheck_and_torch_compile():
    masks, boxes = scene()
    expected = paste_masks(masks, boxes, SIZE)
    for op in (torch.ops.mmdet_asap.paste_masks, torch.ops.mmdet_asap.paste_masks_rle):
        checks = torch.library.opcheck(op.default, (masks, boxes, *SIZE, 0.5))
        assert set(checks.values()) == {'SUCCESS'}
    compiled = torch.compile(paste_masks, backend='aot_eager', fullgraph=True)
    assert torch.equal(compiled(masks, boxes, SIZE), expected)
