import math
import re

import numpy as np
import pytest
from pycocotools import mask as mask_api

from mmdet_asap.errors import InputError
from mmdet_asap.rescoring.coco import doubts
from mmdet_asap.rescoring.precision import BoxAP
from tests.coco.exports import DOUBTED, REFUSED, SAME, parent
from tests.rescoring.made_up import mean_ap, read_back, scenes


def from_one():
    return scenes(range(1, 25), 4, [dict(id=i + 1, name=name) for i, name in enumerate('abc')])


@pytest.mark.parametrize('export', SAME)
def test_an_export_has_the_clean_files_ap(tmp_path, export):
    truth, detections = from_one()
    expected = mean_ap(truth, detections)
    SAME[export](truth)
    found, annotations = read_back(tmp_path, truth, detections)
    assert BoxAP(found, annotations)(found.scores) == pytest.approx(expected)


@pytest.mark.parametrize('message', DOUBTED)
def test_a_doubtful_export_gets_a_line(tmp_path, message):
    truth, detections = from_one()
    assert not doubts('found.json', *read_back(tmp_path, truth, detections))
    DOUBTED[message](truth)
    assert re.search(message, doubts('found.json', *read_back(tmp_path, truth, detections))[0])


@pytest.mark.parametrize('message', REFUSED)
def test_a_faulty_export_is_refused(tmp_path, message):
    truth, detections = from_one()
    REFUSED[message](truth)
    with pytest.raises(InputError, match=message):
        read_back(tmp_path, truth, detections)


@pytest.mark.parametrize(
    ('relabel', 'message'),
    [
        (lambda key: key - 1, 'shifted by one.* lie on objects of'),
        (lambda key: key + 1, 'unknown category 4.* shifted by one'),
        (lambda key: key % 3 + 1, 'shifted by one|numbered in another way'),
    ],
)
def test_detections_under_other_labels_are_refused(tmp_path, relabel, message):
    truth, detections = from_one()
    parent('things')(truth)
    for entry in detections:
        entry['category_id'] = relabel(entry['category_id'])
    with pytest.raises(InputError, match=message):
        read_back(tmp_path, truth, detections)


def test_a_shift_among_a_few_objects_gets_a_line(tmp_path):
    truth, detections = scenes(range(4), 4, [dict(id=1, name='cat')])
    parent('things')(truth)
    assert not doubts('found.json', *read_back(tmp_path, truth, detections))
    from_zero = [dict(entry, category_id=0) for entry in detections]
    (line,) = doubts('found.json', *read_back(tmp_path, truth, from_zero))
    assert 'shifted by one' in line


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (lambda e: dict(e, bbox=[3 * side for side in e['bbox']]), 'far outside their image'),
        (lambda e: dict(e, bbox=[side / 300 for side in e['bbox']]), 'at most a pixel wide'),
        (lambda e: dict(e, image_id=e['image_id'] + 100 * (e['image_id'] > 9)), 'no detection on'),
    ],
)
def test_doubtful_results_get_a_line(tmp_path, change, message):
    truth, detections = from_one()
    (line,) = doubts('found.json', *read_back(tmp_path, truth, list(map(change, detections))))
    assert message in line


@pytest.mark.parametrize('spell', [str, float, '{:06}'.format])
def test_ids_of_another_type_are_the_same_ids(tmp_path, spell):
    truth, detections = scenes(range(12))
    clean, _ = read_back(tmp_path, truth, detections)
    for entry in detections:
        entry.update(image_id=spell(entry['image_id']), category_id=spell(entry['category_id']))
    found, _ = read_back(tmp_path, truth, detections)
    np.testing.assert_equal(vars(found), vars(clean))


def test_ids_may_be_names(tmp_path):
    truth, detections = scenes(['b.jpg', 'a.jpg', 3], categories=[{'id': 'n01', 'name': 'fish'}])
    found, annotations = read_back(tmp_path, truth, detections)
    assert annotations.image_ids == [3, 'a.jpg', 'b.jpg']
    assert len(found.scores) == len(detections)


def test_a_mask_gives_its_box(tmp_path):
    mask = np.zeros((200, 300), np.uint8, order='F')
    mask[10:30, 5:45] = 1
    rle = mask_api.encode(mask)
    rle['counts'] = rle['counts'].decode()
    entry = dict(image_id=1, category_id=7, score=0.5, segmentation=rle)
    assert read_back(tmp_path, scenes([1])[0], [entry])[0].boxes.tolist() == [[5, 10, 40, 20]]


@pytest.mark.parametrize(
    ('part', 'key', 'value', 'message'),
    [
        ('results', 'score', math.nan, r'entry 1 \(image_id \d+\) has the score nan'),
        ('results', 'score', 87, 'entry 1 .* from 0 to 1'),
        ('results', 'score', ..., "entry 1 .* has no 'score'"),
        ('results', 'bbox', [0, 0, math.inf, 1], 'entry 1 .* four finite numbers'),
        ('results', 'bbox', [0, 0, 1], 'entry 1 .* four finite numbers'),
        ('results', 'category_id', 3, 'entry 1 .* unknown category 3'),
        ('results', 'image_id', None, 'entry 1 .* has the id None'),
        ('images', 'width', ..., r'image 1 \(id 1\) has no usable size'),
        ('images', 'height', 0, r'image 1 \(id 1\) has no usable size'),
        ('images', 'id', '0', 'image 1 .* repeats an id'),
        ('categories', 'id', 7, 'category 1 .* repeats an id'),
        ('annotations', 'category_id', 3, r'annotation 1 \(id 2\) has the unknown category 3'),
        ('annotations', 'bbox', [math.nan, 0, 1, 1], r'annotation 1 \(id 2\) has the bbox'),
        ('annotations', 'iscrowd', 'no', 'annotation 1 .* Give 0 or 1'),
    ],
)
def test_an_error_names_the_entry(tmp_path, part, key, value, message):
    truth, detections = scenes(range(12))
    entry = truth.get(part, detections)[1]
    entry[key] = value
    if value is ...:
        del entry[key]
    with pytest.raises(InputError, match=message):
        read_back(tmp_path, truth, detections)


def test_results_for_other_images_are_refused(tmp_path):
    with pytest.raises(InputError, match='no detection is on an image of .* image_id 5'):
        read_back(tmp_path, scenes([1])[0], scenes([5])[1])
