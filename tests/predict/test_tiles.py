"""Tiles, on a perfect detector of coloured shapes, and on a real one."""

import cv2
import numpy as np
import pytest
from pycocotools.mask import decode, encode

from mmdet_asap import Detector
from mmdet_asap.errors import InputError
from mmdet_asap.predict.found import Found
from mmdet_asap.predict.tiles import detect_in_tiles, tile_windows
from tests.predict.models import assert_same, mask_rcnn, retinanet, scene

TILE = 100


class Shapes:
    """Finds the pixels of each value above 0, with a score of 0.9, in views up to `largest`."""

    def __init__(self, largest=TILE, least=0, boxes=True, final_score_thr=None):
        self.sides, self.boxes, self.final_score_thr = (least, largest), boxes, final_score_thr

    def __call__(self, pictures, rle):
        (plane,) = (picture[:, :, 0] for picture in pictures)
        sees = self.sides[0] <= max(plane.shape) <= self.sides[1]
        values = [value for value in np.unique(plane) if value and sees]
        masks = [np.asfortranarray(plane == value, np.uint8) for value in values]
        boxes = np.float32([box_of(mask) for mask in masks]).reshape(-1, 4) * self.boxes
        scores, labels = np.full(len(values), 0.9, np.float32), np.int64(values) % 2
        return [Found(boxes, scores, labels, [encode(mask) for mask in masks])]


def box_of(mask):
    x, y, width, height = cv2.boundingRect(np.ascontiguousarray(mask, np.uint8))
    return [x, y, x + width, y + height]


def picture_of(*boxes, size=(340, 420)):
    picture = np.zeros((*size, 3), np.uint8)
    for value, (x1, y1, x2, y2) in enumerate(boxes, 1):
        picture[y1:y2, x1:x2] = value
    return picture


@pytest.mark.parametrize('size', [(100, 100), (30, 101), (340, 420), (1000, 77)])
@pytest.mark.parametrize('overlap', [0.05, 0.2, 0.5])
def test_tiles_cover_the_picture_and_overlap(size, overlap):
    windows = tile_windows(size, TILE, overlap)
    for axis, side in enumerate(size[::-1]):
        starts, ends = np.unique(windows[:, axis::2], axis=0).T
        assert starts[0] == 0 and ends[-1] == side and (ends - starts == min(TILE, side)).all()
        assert (ends[:-1] - starts[1:] >= overlap * TILE).all()
        assert (len(starts) - 2) * TILE * (1 - overlap) + TILE < side or len(starts) == 1


@pytest.mark.parametrize('has_boxes', [True, False])
def test_each_object_is_found_once_and_whole(has_boxes):
    joined = 4.5 / 5.5  # half the odds of 0.9
    # Tiles start at multiples of 80.
    objects = {
        (0, 0, 20, 30): 0.9,  # at the picture's edge, which cuts nothing
        (85, 85, 95, 95): 0.9,  # whole in four tiles
        (150, 20, 175, 40): 0.9,  # whole in one, and cut in the next
        (230, 10, 270, 30): joined,  # cut in both
        (230, 32, 270, 50): joined,
        (230, 52, 270, 70): joined,  # of the same class as its neighbour but one
        (30, 130, 400, 330): joined,  # over 15 tiles
    }
    picture = picture_of(*objects)
    found = detect_in_tiles(Shapes(boxes=has_boxes), picture, TILE, 0.2, rle=False)
    assert len(found.scores) == len(objects) and (np.diff(found.scores) <= 0).all()
    assert [part.dtype for part in found] == [np.float32, np.float32, np.int64, bool]
    for box, score, label, mask in zip(*found, strict=True):
        value = list(objects).index(tuple(box)) + 1
        assert score == pytest.approx(objects[tuple(box)]) and label == value % 2
        assert np.array_equal(mask, picture[:, :, 0] == value)


def test_boxes_of_one_tile_or_of_two_classes_are_not_merged():
    picture = picture_of((10, 10, 50, 50), (0, 0, 0, 0), (12, 12, 48, 48))
    picture[110:140, 70:90], picture[112:138, 90:110] = 5, 6
    picture[110:140:2, 82:98], picture[111:140:2, 82:98] = 5, 6
    found = detect_in_tiles(Shapes(), picture, TILE, 0.2, rle=True)
    assert sorted(found.boxes[:, 0]) == [10, 12, 70, 82]


def test_a_piece_that_nothing_completes_is_lowered_and_meets_the_threshold_again():
    class FirstTileOnly(Shapes):
        def __call__(self, pictures, rle):
            return super().__call__([pictures[0] * (pictures[0][0, 0, 0] > 0)], rle)

    picture = picture_of((0, 0, 9, 9), (50, 20, 150, 40))
    found = detect_in_tiles(FirstTileOnly(), picture, TILE, 0.2, rle=True)
    assert found.scores == pytest.approx([0.9, 2.7 / 3.7])
    found = detect_in_tiles(FirstTileOnly(final_score_thr=[0.8, 0]), picture, TILE, 0.2, rle=True)
    assert found.boxes.tolist() == [[0, 0, 9, 9]] and len(found.masks) == 1


def test_the_whole_picture_adds_only_large_objects():
    picture = picture_of((1000, 20, 3000, 180), (10, 10, 40, 40), size=(200, 4000))
    found = detect_in_tiles(Shapes(2048, least=TILE + 1), picture, TILE, 0.2, rle=True)
    assert found.boxes.tolist() == [[1000, 20, 3000, 180]]
    assert np.array_equal(decode(found.masks[0]), picture[:, :, 0] == 1)
    both = detect_in_tiles(Shapes(2048), picture, TILE, 0.2, rle=True)
    assert both.boxes.tolist() == [[10, 10, 40, 40], [1000, 20, 3000, 180]]


def test_an_empty_picture():
    found = detect_in_tiles(Shapes(), picture_of(), TILE, 0.2, rle=False)
    assert [part.shape for part in found] == [(0, 4), (0,), (0,), (0, 340, 420)]


def test_a_real_detector_finds_in_tiles_what_it_finds_in_each_scene(tmp_path):
    model = Detector(*mask_rcnn(tmp_path)).backend.model
    picture = np.hstack([scene(0), scene(1)])
    found = Detector(model, tile=256)(picture).above(0.5)
    sure = Detector(model)(scene(1)).above(0.9)
    distances = abs(sure.boxes[:, None] + [256, 0, 256, 0] - found.boxes).max(2)
    assert len(sure.scores) > 5 and distances.min(1).max() < 6
    encoded = Detector(model, tile=256, masks='rle')(picture).above(0.5)
    assert found.masks.any() and np.array_equal(
        decode(encoded.masks), found.masks.transpose(1, 2, 0)
    )


def test_a_small_picture_is_not_cut_and_absurd_tiles_are_refused():
    model = retinanet().backend.model
    assert_same(Detector(model, tile=256)(scene()), retinanet()(scene()))
    for options in (dict(tile=0), dict(tile=64.5), dict(tile=True), dict(tile=64, overlap=1)):
        with pytest.raises(InputError, match='give a'):
            Detector(model, **options)
    with pytest.raises(InputError, match='more than 20,000 tiles'):
        Detector(model, tile=32)(np.broadcast_to(np.uint8(0), (9000, 9000, 3)))
