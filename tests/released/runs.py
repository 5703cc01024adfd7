"""What is done with each stored file: by the release when it was made, and by the tests now."""

import json
import runpy
import sys
from unittest import mock

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.model import BaseModel, BaseTTAModel

from mmdet_asap import ops, stages

from .recorded import LATEST, STORED, as_rows, noise

CHANNELS, STRIDES, SIZE = 8, (8, 16), (64, 96)


def run_command(*argv):
    """`python -m mmdet_asap`, in this process."""
    with mock.patch.object(sys, 'argv', ['mmdet-asap', *map(str, argv)]):
        runpy.run_module('mmdet_asap', run_name='__main__')


@torch.no_grad()
def detections(subject, jitter=0.0):
    """Of two images, from a model, a head, a neighbour table or a dict of the stages' settings."""
    random = np.random.RandomState(0)

    def draw(channels, stride=1):
        return noise(random, 2, channels, *(side // stride for side in SIZE), jitter=jitter)

    if isinstance(subject, dict):
        return _staged(subject, draw)
    if hasattr(subject, 'counts'):
        maps = [[draw(depth * len(subject.counts), STRIDES[0]) / 4] for depth in (1, 4)]
        found = ops.rpn_proposals(*maps, [subject], [SIZE] * 2, max_per_img=12, iou_threshold=0.2)
        images = zip(found.boxes, found.scores, found.anchor_ids, strict=True)
        return [torch.column_stack(image) for image in images]
    if isinstance(subject, BaseTTAModel):
        images = draw(3)
        views = [list(images), list(images.flip(3))]
        samples = subject.test_step(dict(inputs=views, data_samples=[_samples(), _samples(True)]))
        results = [sample.pred_instances for sample in samples]
    elif isinstance(subject, BaseModel):
        samples = subject.test_step(dict(inputs=list(draw(3)), data_samples=_samples()))
        results = [sample.pred_instances for sample in samples]
    else:
        features = [draw(CHANNELS, stride) for stride in STRIDES]
        results = subject.predict(features, _samples(), rescale=True)
    return [as_rows(own.bboxes, own.scores, own.labels, own.get('masks')) for own in results]


def _staged(settings, draw):
    maps = [[draw(depth, stride) for stride in STRIDES] for depth in (3, 4)]
    dense = stages.dense_detections(
        maps[0], [x.abs() * 9 for x in maps[1]], [SIZE] * 2, settings['dense']
    )
    rois = [boxes for (boxes,) in stages.per_image(dense.counts, dense.boxes)]
    logits, deltas = (
        [x.flatten(1).T[: len(own)] for x, own in zip(draw(depth, 8), rois, strict=True)]
        for depth in (4, 12)
    )
    found = stages.final_boxes(rois, logits, deltas, [SIZE] * 2, settings['boxes'])
    return [as_rows(*image) for image in stages.per_image(found.counts, *found[:3])]


def _samples(flip=False):
    shared = dict(img_shape=SIZE, flip=flip, flip_direction='horizontal')
    return [
        DetDataSample(metainfo=dict(ori_shape=shape, scale_factor=factors, **shared))
        for shape, factors in [(SIZE, (1.0, 1.0)), ((128, 128), (0.75, 0.5))]
    ]


def rescored(rescorer, folder):
    """The scores that `rescore apply` gives the stored detections."""
    files = '--detections', STORED / 'detections.json', '--annotations', STORED / 'annotations.json'
    out = folder / f'{rescorer}.json'
    run_command('rescore', 'apply', STORED / f'{rescorer}.pth', *files, '--out', out)
    return [entry['score'] for entry in json.loads(out.read_text())]


def pictures():
    """Two of different shapes, in blocks of colour."""
    random = np.random.RandomState(0)
    blocks = (random.randint(0, 256, (*shape, 3), np.uint8) for shape in [(20, 35), (36, 15)])
    return [picture.repeat(4, 0).repeat(4, 1) for picture in blocks]


def exported_detections(detector):
    return [as_rows(own.boxes, own.scores, own.labels, own.masks) for own in detector(pictures())]


def chosen_thresholds(folder):
    """The text of the file that `thresholds` writes for the stored detections."""
    files = '--detections', STORED / 'detections.json', '--annotations', LATEST / 'objects.json'
    run_command('thresholds', *files, '--min-objects', 2, '--work-dir', folder)
    return (folder / 'thresholds.json').read_text()
