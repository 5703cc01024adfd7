"""Opens stored files, and compares results with the recorded ones. It needs no framework.

stored/ holds the files of release 5bc62d6, and stored/31329ec/ those of the one after it.
A result is a table for each image: x1, y1, x2, y2, score, label, and two sums of any mask.
"""

import copy
import io
import lzma
import pickle
import platform
from pathlib import Path

import numpy as np
import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

import mmdet_asap

STORED = Path(__file__).resolve().parent / 'stored'
LATEST = STORED / '31329ec'
_UNITS = torch.tensor([0.01] * 4 + [0.0001, 0.5, 3, 3])
_BF16_UNITS = torch.tensor([2.0] * 4 + [0.03, 0.5])


def read(name, folder=LATEST):
    return yaml.safe_load((folder / f'{name}.yaml').read_text())


def load(name, folder=LATEST):
    """Whole models are pickles, which run code. These are the project's own."""
    data = lzma.decompress((folder / f'{name}.pt.xz').read_bytes())
    return torch.load(io.BytesIO(data), weights_only=False)


def noise(random, *shape, jitter=0.0):
    """`jitter` disturbs the values, as another processor's rounding disturbs the network."""
    values = random.randn(*shape)  # numpy's stream is frozen, unlike torch's
    return torch.from_numpy(values + jitter * np.sin(1e4 * values)).float()


def as_rows(boxes, scores, labels, masks=None):
    columns = [torch.as_tensor(part).float() for part in (boxes, scores, labels)]
    if masks is not None:  # its area, and its area with more weight towards the lower right
        masks = torch.as_tensor(masks).float()
        down, right = (torch.linspace(0, 1, side) for side in masks.shape[-2:])
        columns += [part.flatten(1).sum(1) for part in (masks, masks * (down[:, None] + right))]
    return torch.column_stack(columns)


def assert_same(images, expected):
    """To 0.01 pixel, 0.0001 of score and 3 pixels of a mask. Near ties may swap places."""
    for rows, wanted in zip(images, map(torch.as_tensor, expected), strict=True):
        assert rows.shape == wanted.shape and len(rows)
        torch.testing.assert_close(rows[:, 4], wanted[:, 4], rtol=0, atol=0.0001)
        close = ((rows[:, None] - wanted).abs() <= _UNITS[: rows.shape[1]]).all(2)
        assert close.any(0).all() and close.any(1).all(), f'{rows}\nwere\n{wanted}'


def share_near(images, expected):
    """Of the expected detections, the share found to 2 pixels and 0.03 of score."""
    found = [
        ((rows[:, None, :6] - torch.as_tensor(wanted)[:, :6]).abs() <= _BF16_UNITS).all(2).any(0)
        for rows, wanted in zip(images, expected, strict=True)
    ]
    return float(torch.cat(found).float().mean())


class Ops(TorchDispatchMode):
    """The ops that `detect(model)` runs, and the types that they return."""

    def __init__(self, detect, model):
        super().__init__()
        self.names, self.dtypes = set(), set()
        detect(model)  # a first call may prepare the model
        with self:
            detect(model)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.add(func._schema.name)
        self.dtypes.add(getattr(result, 'dtype', None))
        return result

    def has(self, text):
        return any(text in name for name in self.names)


def runs_stock(name):
    return 'stock' in name.split('_')


def check_pickle(name, detect, expected, folder=LATEST):
    """The stored model and its copies give `expected`, in the way that `name` says.

    A name has the word `stock` if the model was not accelerated, and its `network` if it has one.
    bf16 differs between processors, so such a model's record is that of fp32. It must come near
    that as it is, and equal it once it is switched to fp32.
    """
    words, loaded = name.split('_'), load(name, folder)
    models = [loaded, *_copies(loaded)]
    detect(loaded)
    models += _copies(loaded)  # now with today's caches
    if isinstance(loaded, torch.nn.Module) and 'stock' not in words:
        models.append(mmdet_asap.accelerate(load(name, folder)))
    if 'bf16' in words:
        anew = Ops(detect, mmdet_asap.accelerate(load(name, folder), network='bf16'))
    for model in models:
        ops = Ops(detect, model)
        assert runs_stock(name) or (ops.has('mmdet_asap::') and not ops.has('torchvision::nms'))
        if 'fp32' in words or 'bf16' in words:
            assert not ops.has('batch_norm')
            assert ops.has('mkldnn::') or platform.machine() != 'x86_64'
        in_bf16 = 'bf16' in words and torch.bfloat16 in anew.dtypes
        assert (torch.bfloat16 in ops.dtypes) == in_bf16
        if 'bf16' in words:
            assert share_near(detect(model), expected) >= 0.6
            mmdet_asap.accelerate(model, network='fp32')
        assert_same(detect(model), expected)


def _copies(model):
    return [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
