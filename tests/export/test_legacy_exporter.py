"""mmdeploy rewrites methods of the stock classes, and then runs torch's tracing exporter."""

import io

import pytest
import torch

from mmdet_asap import accelerate
from tests.hosts.small_models import trained
from tests.models.stock_heads import METAS, dense_head, twin

pytest.importorskip('onnx')
pytestmark = pytest.mark.filterwarnings('ignore')


def export_with_rewrite(head, method, monkeypatch, *more):
    """The arguments that the rewritten method got."""
    seen = []

    def rewritten(self, maps, *arguments, **options):
        seen.append((*arguments, *options.values()))
        return maps[0] * 2

    class Model(torch.nn.Module):
        def forward(self, maps):
            return getattr(head, method)([maps], [maps], *more)

    stock = next(kind for kind in type(head).__mro__ if kind.__module__.startswith('mmdet.'))
    monkeypatch.setattr(stock, method, rewritten)
    options = {'dynamo': False} if torch.__version__ >= '2.5' else {}
    torch.onnx.export(Model(), (torch.rand(1, 3, 4, 4),), io.BytesIO(), **options)
    (arguments,) = seen
    return arguments


@pytest.mark.parametrize('name', ['greedy_faster_rcnn', 'asap_faster_rcnn'])
def test_an_rpn_runs_the_stock_method_with_greedy_nms(name, monkeypatch):
    head = accelerate(trained(name), gamma=0.4).rpn_head
    cfg = export_with_rewrite(head, 'predict_by_feat', monkeypatch, None, METAS)[3]
    assert cfg.nms == dict(type='nms', iou_threshold=0.7) and head.test_cfg.nms.gamma == 0.4


@pytest.mark.parametrize(
    ('kind', 'extent', 'method'),
    [('RetinaHead', 'whole', 'predict_by_feat'), ('PAAHead', 'nms', '_bbox_post_process')],
)
def test_a_dense_head_runs_the_stock_method(kind, extent, method, monkeypatch):
    assert export_with_rewrite(twin(dense_head(kind), extent), method, monkeypatch, None, METAS)
