"""What is done with each stored file: by the release when it was made, and by the tests now."""

import io
import json
import lzma
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.model import BaseModel, BaseTTAModel

from mmdet_asap import ops

STORED = Path(__file__).resolve().parent / 'stored'
CHANNELS, STRIDES, SIZE = 8, (8, 16), (64, 96)


def load(name):
    """Whole models are pickles, which run code. These are the project's own."""
    data = lzma.decompress((STORED / f'{name}.pt.xz').read_bytes())
    return torch.load(io.BytesIO(data), weights_only=False)


def run_command(*argv):
    """`python -m mmdet_asap`, in this process."""
    with mock.patch.object(sys, 'argv', ['mmdet-asap', *map(str, argv)]):
        runpy.run_module('mmdet_asap', run_name='__main__')


@torch.no_grad()
def detections(subject, jitter=0.0):
    """For each of two images, rows of (x1, y1, x2, y2, score, label).

    `jitter` disturbs the input, as another processor's rounding disturbs the network.
    """
    random = np.random.RandomState(0)  # its stream is frozen, unlike torch's

    def noise(channels, stride=1):
        values = random.randn(2, channels, *(side // stride for side in SIZE))
        return torch.from_numpy(values + jitter * np.sin(1e4 * values)).float()

    if isinstance(subject, ops.NeighborTable):
        maps = [[noise(depth * len(subject.counts), STRIDES[0]) / 4] for depth in (1, 4)]
        found = ops.rpn_proposals(*maps, [subject], [SIZE] * 2, max_per_img=12, iou_threshold=0.2)
        images = zip(found.boxes, found.scores, found.anchor_ids, strict=True)
        return [torch.column_stack(image) for image in images]
    if isinstance(subject, BaseTTAModel):
        images = noise(3)
        views = [list(images), list(images.flip(3))]
        samples = subject.test_step(dict(inputs=views, data_samples=[_samples(), _samples(True)]))
        results = [sample.pred_instances for sample in samples]
    elif isinstance(subject, BaseModel):
        samples = subject.test_step(dict(inputs=list(noise(3)), data_samples=_samples()))
        results = [sample.pred_instances for sample in samples]
    else:
        features = [noise(CHANNELS, stride) for stride in STRIDES]
        results = subject.predict(features, _samples(), rescale=True)
    return [torch.column_stack([found.bboxes, found.scores, found.labels]) for found in results]


def _samples(flip=False):
    shared = dict(img_shape=SIZE, flip=flip, flip_direction='horizontal')
    return [
        DetDataSample(metainfo=dict(ori_shape=shape, scale_factor=factors, **shared))
        for shape, factors in [(SIZE, (1.0, 1.0)), ((128, 128), (0.75, 0.5))]
    ]


def assert_same(images, expected):
    """To 0.01 pixel and 0.0001 of score. Rows whose scores nearly tie may swap places."""
    units = torch.tensor([0.01] * 4 + [0.0001, 0.5])
    for rows, wanted in zip(images, map(torch.as_tensor, expected), strict=True):
        assert len(rows) == len(wanted) > 0
        torch.testing.assert_close(rows[:, 4], wanted[:, 4], rtol=0, atol=0.0001)
        close = ((rows[:, None] - wanted).abs() <= units).all(2)
        assert close.any(0).all() and close.any(1).all(), f'{rows}\nwere\n{wanted}'


def rescored(rescorer, folder):
    """The scores that `rescore apply` gives the stored detections."""
    files = '--detections', STORED / 'detections.json', '--annotations', STORED / 'annotations.json'
    out = folder / f'{rescorer}.json'
    run_command('rescore', 'apply', STORED / f'{rescorer}.pth', *files, '--out', out)
    return [entry['score'] for entry in json.loads(out.read_text())]
