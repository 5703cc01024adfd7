"""The demo's trained detectors, and a record of the layers that really ran."""

import copy
import functools

import pytest
import torch
from mmdet.apis import init_detector
from mmdet.structures import DetDataSample
from mmengine import Config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

import mmdet_asap
from mmdet_asap.demo.scenes import draw_scene
from mmdet_asap.layers.bf16 import has_bf16

needs_bf16 = pytest.mark.skipif(not has_bf16('cpu'), reason='this CPU has no bf16')
PRECISIONS = ['fp32', pytest.param('bf16', marks=needs_bf16)]
TYPES = {'fp32': torch.float32, 'bf16': torch.bfloat16}


@functools.cache
def _config(name):
    cfg = Config.fromfile(mmdet_asap.config(f'demo/{name}.py'))
    if 'rpn' in cfg.model.test_cfg:
        cfg.model.test_cfg.rpn.max_per_img = 100
    return cfg


def config(name):
    """A copy, since `init_detector` and `inference_detector` write into their config."""
    return copy.deepcopy(_config(name))


@functools.cache
def _trained(name):
    cfg = config(name)
    model = init_detector(cfg, cfg.test_checkpoint, device='cpu')
    del model.cfg  # it is slow to copy
    return model


def trained(name='greedy_faster_rcnn'):
    return copy.deepcopy(_trained(name))


@functools.cache
def _pixels():
    return torch.from_numpy(draw_scene(5000)[0].copy()).permute(2, 0, 1).flip(0).contiguous()


def scene():
    image = _pixels()
    size = tuple(image.shape[1:])
    sample = DetDataSample(metainfo=dict(img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0)))
    return {'inputs': [image], 'data_samples': [sample]}


@torch.no_grad()
def detect(model):
    return model.test_step(scene())[0].pred_instances


def assert_close(found, stock, precision):
    """Each of the surer detections of either has a twin in the other."""
    pixels, score = {'fp32': (0.01, 1e-4), 'bf16': (1.5, 0.05), 'int8': (3, 0.1)}[precision]
    assert found.bboxes.dtype == found.scores.dtype == torch.float32
    for one, other in ((found, stock), (stock, found)):
        sure = one[one.scores > 0.6]
        twins = (
            (sure.labels[:, None] == other.labels)
            & (torch.cdist(sure.bboxes, other.bboxes, p=torch.inf) < pixels)
            & ((sure.scores[:, None] - other.scores).abs() < score)
        )
        assert len(sure) >= 3 and twins.any(1).all()


def assert_same(found, other):
    assert len(found) and found.bboxes.equal(other.bboxes) and found.scores.equal(other.scores)


class Calls(TorchDispatchMode):
    """Records the name and tensors of each op that torch runs."""

    def __enter__(self):
        self.calls = []
        return super().__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [v for v in tree_flatten((args, kwargs))[0] if isinstance(v, torch.Tensor)]
        self.calls.append((str(op), tensors))
        return op(*args, **(kwargs or {}))

    def inputs(self, word):
        """The first tensor of each call whose name holds `word`."""
        return [tensors[0] for name, tensors in self.calls if word in name]
