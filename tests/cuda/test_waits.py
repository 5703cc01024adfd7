"""The ops wait for a device no more often than cuda.md says. torch's lazy device stands for one."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from mmdet_asap import ops
from mmdet_asap.errors import InputError
from mmdet_asap.ops.runtime import dispatch
from tests.ops import inputs

pytestmark = pytest.mark.skipif(
    torch.__version__ < '2.2', reason='its lazy device lacks narrow_copy'
)


class Reads(TorchFunctionMode):
    """Counts the calls that bring values from the device."""

    count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        reads = 'tolist', 'item', 'cpu', '__bool__', '__int__', '__float__', '__index__'
        self.count += function.__name__ in reads and not arguments[0].is_cpu
        return function(*arguments, **options or {})


@pytest.fixture
def table():
    return ops.neighbor_table(inputs.templates(8, [4]), 8, 0.3)


@pytest.mark.parametrize('shapes', [[(40, 48), (30, 20)], [(40, 48, 3), (30, 20, 3)]])
@pytest.mark.parametrize('scales_on_device', [False, True])
def test_rpn_proposals_never_reads_sizes_or_scales(lazy, table, shapes, scales_on_device):
    maps, scales = [torch.rand(2, 3, 5, 6), torch.rand(2, 12, 5, 6)], [(0.5, 2), (1, 4)]
    expected = ops.rpn_proposals(*maps, table, shapes, scale_factors=scales)
    *maps, sizes = (tensor.to(lazy) for tensor in (*maps, torch.tensor(shapes)))
    scales = torch.tensor(scales).to(lazy) if scales_on_device else scales
    with Reads() as reads:
        found = ops.rpn_proposals(*maps, table, sizes, scale_factors=scales)
    assert reads.count == 0
    assert all(torch.equal(a.cpu(), b) for a, b in zip(found, expected, strict=True))


def test_multiclass_nms_with_no_limit_waits_once(lazy):
    boxes, scores = torch.rand(300, 4).to(lazy), torch.rand(300, 81).to(lazy)
    with Reads() as reads:
        ops.multiclass_nms(boxes, scores, 0.99, {'iou_threshold': 0.5})
    assert reads.count == 1


def test_asap_nms_refuses_a_missing_anchor_in_its_one_wait(lazy, table, monkeypatch):
    def lenient(boxes, scores, ids, *rest):  # as the CUDA kernel, which refuses none
        return torch.ops.mmdet_asap.asap_nms(boxes, scores, ids.clamp(0, 89), *rest)

    monkeypatch.setitem(dispatch._ops, 'asap_nms', lenient)
    boxes, scores = torch.rand(2, 4).to(lazy), torch.rand(2).to(lazy)
    good, *bad = (torch.tensor([0, last]).to(lazy) for last in (89, 90, -1))
    with Reads() as reads:
        assert ops.asap_nms(boxes, scores, good, table, (5, 6))[1].shape == (2,)
    assert reads.count == 1
    for ids in bad:
        with pytest.raises(InputError, match='outside the 90 anchors'):
            ops.asap_nms(boxes, scores, ids, table, (5, 6))
