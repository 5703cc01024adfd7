import numpy as np
import pytest

from mmdet_asap.coco.matching import BoxAP
from tests.rescoring.made_up import coco_ap, read_back, scenes


@pytest.mark.parametrize('num_images', [120, 7, 1], ids=['sparse', 'crowded', 'over 100 a class'])
def test_ap_is_that_of_pycocotools(tmp_path, num_images):
    truth, detections = scenes(range(120), seed=num_images)
    truth['categories'].append({'id': 5, 'name': 'never seen'})
    for entry in truth['annotations'] + detections:
        entry['image_id'] %= num_images
    detections[0]['bbox'][2] *= -1
    found, annotations = read_back(tmp_path, truth, detections)
    box_ap = BoxAP(found, annotations)
    tied = np.random.default_rng(0).integers(5, size=len(detections)) / 5
    for scores in found.scores, tied:
        for entry, score in zip(found.entries, scores, strict=True):
            detections[entry]['score'] = score
        ours = dict(zip(annotations.categories, box_ap.per_class(scores), strict=True))
        assert np.isnan(ours.pop(5))
        assert ours == pytest.approx(coco_ap(truth, detections), abs=1e-9)
