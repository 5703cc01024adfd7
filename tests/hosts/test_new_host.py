"""Follows "Adding a host" in CONTRIBUTING.md, for a toy framework with one RPN."""

import copy
import importlib
import pickle
import sys

import pytest
import torch

from mmdet_asap import accelerate, explain, hosts
from tests.hosts.small_models import Calls

FRAMEWORK = '''
import torch


def nms(boxes, threshold):
    """The boxes come best first."""
    kept = boxes[:1]
    for box in boxes[1:]:
        sides = torch.minimum(kept[:, 2:], box[2:]) - torch.maximum(kept[:, :2], box[:2])
        shared = sides.clamp(min=0).prod(1)
        union = (kept[:, 2:] - kept[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - shared
        if (shared / union <= threshold).all():
            kept = torch.cat([kept, box[None]])
    return kept


class RPN(torch.nn.Module):
    """Each cell has one square anchor, around its top left corner."""

    stride, side, nms_thresh = 8, 32, 0.5

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 5, 1)

    def forward(self, features):
        return [self.decode(maps) for maps in self.conv(features)]

    def decode(self, maps):
        y, x = torch.meshgrid(*map(torch.arange, maps.shape[1:]), indexing='ij')
        centres = torch.stack([x, y]) * self.stride + maps[1:3] * self.side
        halves = maps[3:].exp() * self.side / 2
        boxes = torch.cat([centres - halves, centres + halves]).flatten(1).T
        return nms(boxes[maps[0].flatten().argsort(descending=True)], self.nms_thresh)
'''

ADAPTER = """
import torch
from toydet import RPN

from ..stages import ProposalSettings, per_image, propose
from .conventions import ProposalsMixin, delta_coder, grid_levels, proposal_method, set_gamma
from .swap import mixin
from .table import table_parts


@mixin('toydet.rpn')
class RPNMixin(ProposalsMixin):
    host, replaces, bypasses = 'toydet', RPN, ('decode',)

    def stage_settings(self, cfg):
        anchors = torch.tensor([[-0.5, -0.5, 0.5, 0.5]]) * self.side
        return ProposalSettings(
            grid_levels(self, [anchors], [self.stride], method=proposal_method(self)),
            delta_coder((1, 1, 1, 1), clamp=100, clip=False),
            iou_threshold=self.nms_thresh,
        )

    def forward(self, features):
        settings = self.inference_settings()
        if settings is None:
            return super().forward(features)
        maps = self.conv(features)
        found = propose([maps[:, :1]], [maps[:, 1:]], [None] * len(maps), settings)
        return [boxes for (boxes,) in per_image(found.counts, found.boxes)]


def parts(model, network):
    return table_parts(model, {RPN: RPNMixin})
"""


@pytest.fixture(scope='module')
def toydet(tmp_path_factory):
    framework, adapter = map(tmp_path_factory.mktemp, ('framework', 'adapter'))
    (framework / 'toydet.py').write_text(FRAMEWORK)
    (adapter / 'toydet.py').write_text(ADAPTER)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(framework)
        patch.setattr(hosts, '__path__', [*hosts.__path__, str(adapter)])
        patch.setattr(hosts, 'HOSTS', [*hosts.HOSTS, 'toydet'])
        yield importlib.import_module('toydet')
    for name in ('toydet', 'mmdet_asap.hosts.toydet'):
        sys.modules.pop(name, None)


@pytest.fixture
def stock(toydet):
    torch.manual_seed(0)
    return toydet.RPN().eval()


@torch.no_grad()
def predict(model):
    """Returns the proposals of two images, and whether our op made them."""
    features = torch.randn(2, 3, 9, 12, generator=torch.Generator().manual_seed(0)) / 4
    with Calls() as calls:
        return model(features), bool(calls.inputs('mmdet_asap.rpn_proposals'))


def test_its_rpn_gives_stock_results_through_our_op(stock):
    ours = pickle.loads(pickle.dumps(accelerate(copy.deepcopy(stock))))
    assert explain(ours) == [('', 'RPN', 'proposals', 'proposals', '', True)]
    (expected, stock_is_ours), (found, is_ours) = predict(stock), predict(ours)
    assert is_ours and not stock_is_ours
    assert all(1 < len(boxes) < 9 * 12 for boxes in expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_its_rpn_takes_gamma(stock):
    exact, _ = predict(stock)
    found, _ = predict(accelerate(stock, gamma=0.9))  # no two anchors overlap so much
    assert len(found[0]) == 9 * 12 > len(exact[0])


def test_a_patch_of_its_nms_leaves_its_rpn_stock(toydet, stock, monkeypatch):
    monkeypatch.setattr(toydet, 'nms', lambda boxes, threshold: boxes[:3])
    (row,) = explain(accelerate(stock))
    assert not row.ours and row.reason.startswith('toydet.nms was patched')
    found, is_ours = predict(stock)
    assert len(found[0]) == 3 and not is_ours
