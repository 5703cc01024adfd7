"""mmcv's deformable attention module, accelerated."""

import copy
import pickle

import mmdet  # noqa: F401 (it makes MMDetection the host of mmcv's modules)
import pytest
import torch
from mmcv.ops import MultiScaleDeformableAttention

from mmdet_asap import accelerate
from tests.hosts.small_models import Calls

SHAPES = torch.tensor([[6, 8], [3, 4]])


def modules_and_inputs(batch_first, corners):
    torch.manual_seed(0)
    stock = MultiScaleDeformableAttention(32, 2, 2, batch_first=batch_first).eval()
    for weight in stock.parameters():
        weight.data.normal_(std=0.3)
    query, value = (torch.randn(2, rows, 32) for rows in (7, 60))
    inputs = dict(
        query=query if batch_first else query.transpose(0, 1),
        value=value if batch_first else value.transpose(0, 1),
        key_padding_mask=torch.rand(2, 60) < 0.3,
        reference_points=torch.rand(2, 7, 2, corners),
        spatial_shapes=SHAPES,
        level_start_index=torch.tensor([0, 48]),
    )
    return stock, accelerate(copy.deepcopy(stock)), inputs


@pytest.mark.parametrize(('batch_first', 'corners'), [(True, 2), (False, 4)])
@torch.no_grad()
def test_it_gives_stocks_result_through_our_op(batch_first, corners):
    stock, ours, inputs = modules_and_inputs(batch_first, corners)
    with Calls() as calls:
        found = pickle.loads(pickle.dumps(ours))(**inputs)
    assert calls.inputs('deformable_attention') and not calls.inputs('grid_sampler')
    torch.testing.assert_close(found, stock(**inputs), atol=1e-4, rtol=1e-4)


def test_gradients_are_stocks():
    *modules, inputs = modules_and_inputs(True, 2)
    gradients = [torch.autograd.grad(m(**inputs).sum(), m.parameters()) for m in modules]
    torch.testing.assert_close(*gradients)
