import pytest

from mmdet_asap.coco.annotations import AnnotationFile
from tests.rescoring.made_up import save, scenes


@pytest.mark.parametrize(
    ('area', 'mask', 'expected'),
    [
        (123, [], 123),
        (None, [], 800),
        (0.013, [], 800),
        (60_000, [[0, 0, 20, 0, 20, 10, 0, 10]], 200),
        (0, [0, 0, 20, 0, 20, 10, 0, 10], 200),
        (None, dict(size=[200, 300], counts=[0, 15, 59_985]), 15),
    ],
)
def test_an_unusable_area_is_that_of_the_mask_or_the_box(tmp_path, area, mask, expected):
    coco = scenes([1])[0]
    entry = dict(image_id=1, category_id=7, bbox=[0, 0, 40, 20], area=area, segmentation=mask)
    file = AnnotationFile(save(tmp_path / 'a.json', {**coco, 'annotations': [entry]}))
    assert file.objects[0]['area'] == expected
