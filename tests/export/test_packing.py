"""The packed layers that a loaded .pt2 gets, against the modules that were traced."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mmdet_asap.layers import PRECISIONS
from mmdet_asap.predict.metadata import TAKES_PRECISION
from mmdet_asap.predict.packing import pack
from mmdet_asap.predict.pt2 import call
from tests.hosts.small_models import Calls

pytestmark = pytest.mark.skipif(torch.__version__ < '2.10', reason='export needs torch 2.10')


class Traps(nn.Module):
    """Each output would be wrong if one of the rewrites went too far."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(128, 128, 1) for _ in range(3))
        self.norm, self.dense = nn.BatchNorm2d(128), nn.Linear(128, 128)
        self.norm.running_mean.normal_()

    def forward(self, x):
        spent, kept, viewed = self.a(x), self.a(x * 2), self.a(x * 3)
        view, changed, read_twice = viewed[:, :5], x + 1, self.b(x)
        early = self.c(changed)
        changed.mul_(3)
        gated = self.b(x)
        return (
            F.relu(self.norm(self.c(self.b(spent))) + spent),
            self.b(x) + kept,
            kept,
            self.c(x) + viewed,
            view,
            early.relu() + changed,
            self.norm(read_twice) * read_twice,
            self.a(x) + x.mean((2, 3), keepdim=True),
            torch.add(self.a(x), x, alpha=2),
            gated * gated.sigmoid(),
            F.leaky_relu(self.c(x), 0.3).view(2, -1),
            self.a(x) + F.interpolate(F.max_pool2d(x, 3, 2, 1), size=(6, 8)),
            F.gelu(self.dense(x.movedim(1, 3)), approximate='tanh'),
            x.flatten(2) @ x.flatten(2).mT,  # in no layer, and so in fp32
        )


@pytest.mark.parametrize('network', PRECISIONS)
@torch.no_grad()
def test_packed_layers_give_the_traced_results(network):
    if not PRECISIONS[network].runs_on(torch.device('cpu')):
        pytest.skip(f'needs {network}')
    torch.manual_seed(0)
    model, x = Traps().eval(), torch.randn(2, 128, 6, 8)
    module = torch.export.export(model, (x,)).module()
    for node in module.graph.nodes:
        if node.op == 'call_function' and 'matmul' not in node.name:
            node.meta['custom'] = {TAKES_PRECISION: True}
    pack(module, network)
    module.recompile()
    with Calls() as calls:
        found = call(module, [x.numpy()])
    assert not torch.is_autocast_enabled('cpu')
    pairs = zip(map(torch.from_numpy, found), model(x), strict=True)
    *errors, exact = ((ours - own).abs().max() / own.abs().max() for ours, own in pairs)
    assert max(errors) < (1e-5 if network == 'fp32' else 0.03) and exact < 1e-5
    assert (max(errors) > 1e-3) == (network != 'fp32')
    assert not calls.inputs('aten.conv') and len(calls.inputs('batch_norm')) == 1
    onto = 'qlinear_pointwise.binary' if network == 'int8' else '_convolution_pointwise_.'
    assert calls.inputs(onto)
