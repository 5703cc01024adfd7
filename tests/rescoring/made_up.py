"""Labels and detections made from a seed, and pycocotools' verdict on them."""

import copy
import gzip
import json

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmdet_asap.cli.main import main
from mmdet_asap.coco.arrays import read_annotations, read_detections

CATEGORIES = [{'id': 7, 'name': 'cat'}, {'id': 2, 'name': 'dog'}, {'id': 90, 'name': 'bird'}]


def scenes(image_ids, seed=0, categories=CATEGORIES):
    """Annotations and detections. Small false boxes score high, which a rescorer can learn."""
    rng = np.random.default_rng(seed)
    ids = [category['id'] for category in categories]
    objects, detections = [], []

    def detect(image, category, box, score):
        box, score = np.round(box, 1).tolist(), round(score, 2)
        detections.append(dict(image_id=image, category_id=category, bbox=box, score=score))

    for image in image_ids:
        for _ in range(rng.integers(4)):
            box = np.concatenate([rng.uniform(0, 100, 2), rng.uniform(50, 100, 2)]).round()
            category = ids[rng.integers(len(ids))]
            objects.append(
                dict(
                    id=len(objects) + 1,
                    image_id=image,
                    category_id=category,
                    bbox=box.tolist(),
                    area=box[2] * box[3],
                    iscrowd=int(rng.random() < 0.15),
                )
            )
            detect(image, category, box + rng.normal(0, 2, 4), rng.uniform(0.4, 1))
            for _ in range(rng.integers(3)):
                detect(image, category, box + rng.normal(0, 8, 4), rng.uniform(0, 0.5))
        for _ in range(rng.integers(3)):
            box = [*rng.uniform(0, 180, 2), 9, 9]
            detect(image, ids[rng.integers(len(ids))], box, rng.uniform(0.5, 1))
    images = [dict(id=key, file_name=f'{key}.png', width=300, height=200) for key in image_ids]
    truth = dict(info={}, images=images, annotations=objects, categories=copy.deepcopy(categories))
    return truth, [detections[index] for index in rng.permutation(len(detections))]


def save(path, content):
    data = json.dumps(content).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == '.gz' else data)
    return path


def read_back(folder, truth, detections):
    annotations = read_annotations(save(folder / 'truth.json', truth))
    (found,), _ = read_detections(save(folder / 'found.json', detections), [annotations])
    return found, annotations


def coco_ap(truth, detections):
    """pycocotools' AP of each category id that has objects."""
    coco = COCO()
    coco.dataset = copy.deepcopy(truth)
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(copy.deepcopy(detections)), 'bbox')
    evaluation.params.areaRng, evaluation.params.maxDets = [[0, 1e10]], [100]
    evaluation.evaluate()
    evaluation.accumulate()
    means = evaluation.eval['precision'].mean((0, 1, 3, 4))
    return {
        key: 100 * ap for key, ap in zip(evaluation.params.catIds, means, strict=True) if ap >= 0
    }


def mean_ap(truth, detections):
    return np.mean(list(coco_ap(truth, detections).values()))


def train_command(data, work_dir, *flags, detections='all.json.gz', val='val.json'):
    return [
        *('rescore', 'train', '--detections', data / detections, '--work-dir', work_dir),
        *('--annotations', data / 'train.json.gz', '--val-annotations', data / val, *flags),
    ]


def run_main(argv):
    main([str(argument) for argument in argv])
