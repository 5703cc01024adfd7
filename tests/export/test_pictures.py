"""What `load` does before and after the graph, against MMDetection, OpenCV and our op."""

import cv2
import numpy as np
import pytest
import torch
from mmcv.transforms import Compose
from mmengine import Config, DefaultScope

from mmdet_asap.errors import InputError
from mmdet_asap.export.configs import resize_rule
from mmdet_asap.export.writing import size_advice
from mmdet_asap.ops import paste_masks
from mmdet_asap.predict import masks as numpy_masks
from mmdet_asap.predict.metadata import Metadata
from mmdet_asap.predict.resizing import resize

SHAPES = (48, 64), (97, 33), (60, 60), (3, 100), (120, 200)
KEEP = dict(type='Resize', scale=(100, 60), keep_ratio=True)
SQUARE = dict(type='Resize', scale=(64, 64), keep_ratio=True)


@pytest.fixture(autouse=True)
def _in_mmdets_scope():
    with DefaultScope.overwrite_default_scope('mmdet'):
        yield


def noise(shape):
    return np.random.default_rng(shape).integers(0, 256, (*shape, 3), np.uint8)


def rule_of(steps, multiple=1, size=None):
    cfg = Config(dict(test_dataloader=dict(dataset=dict(pipeline=steps))))
    text = Metadata([], resize_rule(cfg, multiple, size)).to_json()
    return Metadata.from_json(text.encode(), 'file').resize


@pytest.mark.parametrize('shape', [*SHAPES, (1, 1), (427, 640)])
def test_resizing_gives_opencvs_pixels(shape):
    for size in (*SHAPES, (1, 1), (24, 32), (800, 1199)):
        assert np.array_equal(resize(noise(shape), size), cv2.resize(noise(shape), size[::-1]))


@pytest.mark.parametrize(
    ('steps', 'size'),
    [
        ([KEEP], None),
        ([dict(type='Resize', scale=(40, 24))], (24, 40)),
        ([dict(type='Resize', scale_factor=0.7)], None),
        ([dict(type='Resize', scale_factor=(1.5, 0.6))], None),
        ([dict(type='Resize', scale_factor=(1.5, 0.6), keep_ratio=True)], None),
        ([KEEP, dict(type='Pad', size_divisor=16, pad_val=7)], None),
        ([SQUARE, dict(type='Pad', pad_to_square=True, pad_val=dict(img=(1.0, 2, 3)))], (64, 64)),
        ([SQUARE, dict(type='Pad', size=(80, 72), pad_val=dict(img=114))], (72, 80)),
    ],
)
def test_the_rule_does_what_the_pipeline_does(steps, size):
    rule = rule_of(steps, multiple=8)
    assert (rule.size and tuple(rule.size)) == size
    for picture in map(noise, SHAPES):
        expected, (pixels, shape, scale) = Compose(steps)(dict(img=picture)), rule.apply(picture)
        assert (shape, scale) == (expected['img_shape'], expected['scale_factor'])
        assert np.array_equal(pixels[: shape[0], : shape[1]], expected['img'])
        assert pixels.shape[:2] == tuple(side + -side % 8 for side in shape)


@pytest.mark.parametrize('floats', [False, True])
@pytest.mark.parametrize('grey', [False, True])
def test_grey_and_float_pictures_are_resized_as_the_pipeline_does(grey, floats):
    steps = [KEEP, dict(type='Pad', size_divisor=16, pad_val=7)]
    kind = 'grayscale' if grey else 'color'
    rule = rule_of([dict(type='LoadImageFromFile', color_type=kind, to_float32=floats), *steps])
    for picture in map(noise, SHAPES):
        loaded = cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY) if grey else picture
        expected = Compose(steps)(dict(img=loaded.astype('f') if floats else loaded))['img']
        pixels = rule.apply(picture).pixels
        assert pixels.dtype == expected.dtype
        np.testing.assert_allclose(pixels, np.atleast_3d(expected), atol=0.01)


def test_a_pipeline_without_resize_keeps_the_picture():
    assert np.array_equal(rule_of([]).apply(picture := noise((37, 50))).pixels, picture)


@pytest.mark.parametrize(('pipeline', 'model'), [(48, 32), (32, 48), (64, 32), (24, 1), (20, 16)])
def test_two_multiples_give_inputs_that_the_graph_takes_and_advice_that_works(pipeline, model):
    steps = [dict(KEEP, scale=(200, 140)), dict(type='Pad', size_divisor=pipeline)]
    rule = rule_of(steps, model)
    assert not np.any([np.mod(rule.sizes(*shape)[-1], rule.input_multiple) for shape in SHAPES])
    size = tuple(map(int, size_advice(rule).split()[1:]))
    fixed = rule_of(steps, model, size)
    assert {fixed.apply(noise(shape)).pixels.shape[:2] for shape in SHAPES} == {size}


def test_padding_that_only_a_very_long_picture_exceeds_fixes_no_size():
    rule = rule_of([dict(KEEP, scale=(200, 20)), dict(type='Pad', size=(96, 96))])
    assert rule.apply(noise((3, 100))).pixels.shape == (96, 200, 3)


def test_one_size_holds_any_picture():
    rule = rule_of([KEEP], 8, (48, 96))
    assert rule.sizes(200, 100) == ((48, 24), (48, 24), (48, 96))
    assert rule.sizes(1, 1000)[0] == (1, 96)
    with pytest.raises(InputError, match='multiples of 8'):
        rule_of([KEEP], 8, (48, 100))


@pytest.mark.parametrize(
    ('steps', 'cause'),
    [
        ([dict(type='Pad', size_divisor=8), KEEP], 'has Resize'),
        ([KEEP, KEEP], 'has Resize'),
        ([dict(KEEP, backend='pillow')], "backend='pillow'"),
        ([KEEP, dict(type='RandomFlip', prob=1.0)], 'RandomFlip'),
        ([dict(type='LoadImageFromFile', color_type='unchanged'), KEEP], 'unchanged'),
        ([KEEP, dict(type='Pad', size_divisor=8, padding_mode='edge')], 'edge'),
    ],
)
def test_another_pipeline_is_refused_by_name(steps, cause):
    with pytest.raises(InputError, match=cause):
        rule_of(steps)


@pytest.mark.parametrize('threshold', [0.1, 0.5])
def test_pasting_gives_the_ops_masks(threshold):
    rng = np.random.default_rng(0)
    masks = rng.random((40, 7, 5), 'f')
    boxes = np.sort(rng.uniform(-20, 90, (40, 2, 2)).astype('f'), 1).reshape(-1, 4)
    boxes[0] = 10, 10, 10, 30
    expected = paste_masks(*map(torch.from_numpy, (masks, boxes)), (60, 70), threshold).numpy()
    assert (
        (numpy_masks.paste_masks(masks, boxes, (60, 70), threshold) != expected).sum()
        <= 2
        < expected.sum()
    )
