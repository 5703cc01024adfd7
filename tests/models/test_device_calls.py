"""What the heads ask of a device that is not the CPU. torch's lazy device stands for a GPU."""

import copy

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

from mmdet_asap import stages
from mmdet_asap.measure.nms.dense_heads import HEADS, stock_head
from mmdet_asap.ops.runtime import dispatch
from tests.models.stock_heads import (
    CLASSES,
    METAS,
    assert_same,
    box_head,
    dense_head,
    nms_config,
    rois,
    twin,
)

pytestmark = pytest.mark.skipif(
    torch.__version__ < '2.2', reason='its lazy device lacks narrow_copy, and hides indexing'
)
# These read a value, or need one for the size of their result.
READS = {'tolist', 'item', 'numpy', 'cpu', 'nonzero', 'unique', 'masked_select'}
READS |= {'__bool__', '__int__', '__float__', '__index__'}
FACTS = {'__get__', '__len__', 'size', 'dim', 'numel'}  # which the host knows


class Calls(TorchFunctionMode):
    """The torch calls that touch the device. A copy to it or from it counts as a wait."""

    def __init__(self):
        super().__init__()
        self.names, self.waits = [], []

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        name, given = function.__name__, tree_flatten([arguments, options])[0]
        tensors = [x for x in given + tree_flatten(result)[0] if isinstance(x, Tensor)]
        devices = {tensor.device.type for tensor in tensors}
        if 'lazy' in devices and name not in FACTS:
            self.names.append(name)
            masks = name == '__getitem__' and any(x.dtype == torch.bool for x in tensors)
            copies = 'cpu' in devices or name in ('tensor', 'new_tensor', 'as_tensor')
            if name in READS or masks or copies:
                self.waits.append(name)
        return result


class SplitsOnTheCpu(TorchFunctionMode):
    """The lazy device loses track of the parts of a tensor, where a GPU would not."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ not in ('unbind', 'split', 'split_with_sizes', 'chunk'):
            return function(*arguments, **options or {})
        whole, *rest = arguments
        return tuple(p.to(whole.device) for p in function(whole.cpu(), *rest, **options or {}))


class Head:
    """A stock head, its accelerated twin on a device, and inputs for both."""

    def __init__(self, name, device):
        self.name, self.device = name, device
        if name == 'box':
            self.stock = box_head('BBoxHead')
        elif name == 'RPN':
            self.stock = dense_head('RPNHead', num_classes=1)
        else:
            self.stock = stock_head(name, CLASSES)
        self.ours = twin(self.stock)
        if name == 'GFL':
            self.ours.integral = copy.deepcopy(self.stock.integral).to(device)

    def inputs(self, batch, side=12):
        torch.manual_seed(0)
        if self.name == 'box':
            regions = [rois(40 + image) for image in range(batch)]
            widths = CLASSES + 1, 4 * CLASSES
            return regions, *([torch.randn(len(own), n) for own in regions] for n in widths)
        depths = [self.stock.cls_out_channels, 68 if self.name == 'GFL' else 4]
        depths += [1] if self.name in ('FCOS', 'ATSS', 'YOLOX') else []
        counts = list(enumerate(self.stock.prior_generator.num_base_priors))
        maps = [
            [torch.randn(batch, count * depth, *[1 + (side >> i)] * 2) for i, count in counts]
            for depth in depths
        ]
        return maps[0], [level.abs() for level in maps[1]], *maps[2:]

    def run(self, head, inputs):
        batch = len(inputs[0] if self.name == 'box' else inputs[0][0])
        cfg = dict(rcnn_test_cfg=nms_config()) if self.name == 'box' else {}
        metas = (METAS * batch)[:batch]
        return head.predict_by_feat(*inputs, batch_img_metas=metas, rescale=True, **cfg)

    def on_device(self, inputs):
        return [[tensor.to(self.device) for tensor in kind] for kind in inputs]

    def check(self, results, inputs):
        assert {result.bboxes.device for result in results} == {self.device}
        assert_same([result.cpu() for result in results], self.run(self.stock, inputs))


@pytest.fixture(scope='module', params=['RPN', 'box', *HEADS])
def head(request, lazy):
    return Head(request.param, lazy)


@pytest.fixture
def with_kernels(monkeypatch):
    """The op still runs on the CPU, but the stages take it for the device's own."""
    for module in (stages.proposals, stages.boxes, stages.dense):
        monkeypatch.setattr(module, 'lacks_kernel', lambda *_: False)


@pytest.mark.parametrize('batch', [1, 8])
def test_a_batch_takes_at_most_12_calls_and_one_wait(head, batch, with_kernels):
    inputs = head.inputs(batch, side=4)
    given = head.on_device(inputs)
    head.run(head.ours, given)  # which sends an RPN's tables to the device
    with Calls() as calls:
        results = head.run(head.ours, given)
    assert len(calls.names) <= 12, calls.names
    assert calls.waits == ['tolist']
    head.check(results, inputs)


def test_the_count_sees_stocks_calls_and_waits(lazy):
    scores = torch.rand(9).to(lazy)
    with Calls() as calls:
        scores[scores > scores.new_tensor(0.5)].cpu()
    assert len(calls.names) == 4 and calls.waits == ['new_tensor', '__getitem__', 'cpu']


def test_without_kernels_only_candidates_go_to_the_cpu(head, monkeypatch):
    inputs, copied, moved = head.inputs(2), [], dispatch.moved
    for level in inputs[1 if head.name == 'box' else 0]:
        level -= 12
        if head.name in ('box', 'SSD'):  # but for the background
            level[:, CLASSES :: CLASSES + 1] += 12
        level[0, 0] += 14
        level[1, 0] += 14

    def counted(value, device):
        tensors = [x for x in tree_flatten(value)[0] if isinstance(x, Tensor)]
        copied.extend(x for x in tensors if x.device != device and device.type == 'cpu')
        return moved(value, device)

    monkeypatch.setattr(dispatch, 'moved', counted)
    with SplitsOnTheCpu():
        results = head.run(head.ours, head.on_device(inputs))
    head.check(results, inputs)
    assert copied and all(tensor.ndim <= 2 and tensor.shape[1:] <= (8,) for tensor in copied)
