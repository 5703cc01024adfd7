import math
import re

import numpy as np
import pytest
from pycocotools import mask as mask_api

from mmdet_asap.coco.arrays import notes_on
from mmdet_asap.coco.matching import BoxAP
from mmdet_asap.errors import InputError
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
    assert not notes_on('found.json', *read_back(tmp_path, truth, detections))
    DOUBTED[message](truth)
    assert re.search(message, notes_on('found.json', *read_back(tmp_path, truth, detections))[0])


@pytest.mark.parametrize('message', REFUSED)
def test_a_faulty_export_is_refused(tmp_path, message):
    truth, detections = from_one()
    REFUSED[message](truth)
    with pytest.raises(InputError, match=message):
        read_back(tmp_path, truth, detections)


@pytest.mark.parametrize(
    ('relabel', 'message'),
    [
        (lambda key: key - 1, 'shifted or in another order.* lie on'),
        (lambda key: key + 1, 'unknown category 4'),
        (lambda key: key % 3 + 1, 'shifted or in another order'),
    ],
)
def test_detections_under_other_labels_are_refused(tmp_path, relabel, message):
    truth, detections = from_one()
    parent('things')(truth)
    for entry in detections:
        entry['category_id'] = relabel(entry['category_id'])
    with pytest.raises(InputError, match=message):
        read_back(tmp_path, truth, detections)


@pytest.mark.parametrize(('scale', 'message'), [(3, 'far outside'), (1 / 300, 'at most a pixel')])
def test_results_in_other_units_are_refused(tmp_path, scale, message):
    truth, detections = from_one()
    scaled = [dict(entry, bbox=[scale * side for side in entry['bbox']]) for entry in detections]
    with pytest.raises(InputError, match=message):
        read_back(tmp_path, truth, scaled)


def test_images_without_detections_are_counted(tmp_path):
    truth, detections = from_one()
    some = [entry for entry in detections if entry['image_id'] < 9]
    (line,) = notes_on('found.json', *read_back(tmp_path, truth, some))
    assert 'no detection on' in line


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
        ('images', 'width', ..., 'image 1.* has no usable size'),
        ('images', 'height', 0, 'image 1.* has no usable size'),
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


def test_results_must_be_a_list(tmp_path):
    with pytest.raises(InputError, match='not a JSON list'):
        read_back(tmp_path, scenes([1])[0], {'annotations': []})
