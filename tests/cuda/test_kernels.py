"""The kernels at the edges of their windows, runs and searches. `against_cpu` checks each call."""

import numpy as np
import pytest
import torch

from mmdet_asap.measure.kernels import workloads
from mmdet_asap.ops import asap_nms, decoding, neighbor_table, nms, rpn_proposals, select, soft_nms
from mmdet_asap.ops.runtime import nvcc
from mmdet_asap.ops.runtime.self_check import moved
from tests.cuda import emulation
from tests.cuda.against_cpu import against_cpu  # noqa: F401
from tests.ops import inputs

if not (emulation.LIBRARY or (torch.cuda.is_available() and nvcc.find())):
    pytest.skip('no GPU or no nvcc: test_emulation.py runs these', allow_module_level=True)

pytestmark = pytest.mark.parametrize('device', ['cpu' if emulation.LIBRARY else 'cuda'])


def boxes_and_scores(device, size, kind='crowds'):
    rng = np.random.default_rng(size)
    return inputs.boxes(rng, size, kind).to(device), inputs.scores(rng, size, 'tied').to(device)


@pytest.mark.parametrize('size', [1023, 1024, 1025, 2049, 6145, 8192, 8193, 66000])
def test_a_whole_map_is_sorted(device, size):
    scores = inputs.scores(np.random.default_rng(0), (1, 1, 1, size), 'tied').to(device)
    order = scores.flatten().sort(descending=True, stable=True).indices
    assert torch.equal(select([scores], -1).indices.flatten(), order)


@pytest.mark.parametrize('k', [1, 4096, 4097])
@pytest.mark.parametrize('spread', [0, 1e-7, 1e-4, 0.1])
def test_the_search_ends_at_any_digit(device, spread, k):
    scores = (1 + spread * inputs.scores(np.random.default_rng(0), (1, 1, 1, 13000))).to(device)
    order = scores.flatten().sort(descending=True, stable=True).indices
    assert torch.equal(select([scores], k).indices.flatten(), order[:k])


@pytest.mark.parametrize('above', [0, 99, 100, 101, 2148, 2149])
def test_a_threshold_leaves_less_or_more_than_the_quota(device, above):
    scores = 1 + torch.arange(5000.0, device=device).reshape(1, 1, 1, -1) / 2**20
    assert select([scores], 100, 1 + (4999 - above) / 2**20).counts.item() == min(above, 100)


@pytest.mark.parametrize('size', [1023, 1024, 1025, 2080])
def test_a_chain_of_suppressions_crosses_words_and_windows(device, size):
    left = torch.arange(size, device=device) * 1.0
    boxes = torch.stack([left, left * 0, left + 4, left * 0 + 1], dim=1)
    assert nms(boxes, -left, 0.5)[1].tolist() == list(range(0, size, 2))
    assert nms(boxes, -left, 0.3)[1].tolist() == list(range(0, size, 3))


@pytest.mark.parametrize('limit', [32, 1024, 1025])
def test_the_limit_falls_on_an_edge(device, limit):
    assert len(nms(*boxes_and_scores(device, 1500, 'scattered'), 0.9, max_num=limit)[1]) == limit


@pytest.mark.parametrize('kind', inputs.BOX_KINDS)
def test_a_later_window_meets_the_kept_boxes(device, kind):
    boxes, scores = boxes_and_scores(device, 1200, kind)
    dets, _ = nms(boxes, scores, 0.5)
    assert torch.equal(nms(dets[:, :4], dets[:, 4], 0.5)[0], dets)


@pytest.mark.parametrize('method', ['linear', 'gaussian'])
def test_soft_nms_takes_many_rounds(device, method):
    dets, _ = soft_nms(*boxes_and_scores(device, 1300), method=method, min_score=0.1)
    assert len(dets) > 256 and (dets[:, 4].diff() <= 0).all()


def test_200_000_boxes(device):
    limit = 300 if emulation.LIBRARY else -1
    boxes, scores = boxes_and_scores(device, 200_000)
    assert len(nms(boxes, scores, 0.5, max_num=limit)[1]) >= 300
    if not emulation.LIBRARY:
        assert len(soft_nms(boxes, scores, min_score=0.05)[1]) >= 300


@pytest.mark.parametrize('setting', workloads.RPNS)
def test_the_benchmarks_settings(device, setting):
    workload = workloads.anchor_head('', head := workloads.RPNS[setting], 0.3)
    found = workload.ours(*moved(workload.inputs, device))
    assert found.counts.item() == head.max_per_img


@pytest.mark.parametrize(('batch', 'levels'), [(66, 1), (2, 16)])
def test_many_images_and_levels(device, batch, levels, monkeypatch):
    rng = np.random.default_rng(0)
    logits = [inputs.scores(rng, (batch, 3, 3, 4), 'tied').to(device) for _ in range(levels)]
    deltas = [inputs.scores(rng, (batch, 12, 3, 4)).to(device) for _ in range(levels)]
    tables = [neighbor_table(inputs.templates(8, [2]), 8, 0.2)] * levels
    shapes = [(10 + i, 99 - i) for i in range(batch)]
    found = rpn_proposals(logits, deltas, tables, shapes, nms_pre=30)
    assert found.counts.min() > 0
    monkeypatch.setattr(decoding, 'can_read', lambda _: False)  # as on a GPU
    sizes = torch.tensor(shapes, device=device)
    assert all(map(torch.equal, rpn_proposals(logits, deltas, tables, sizes, nms_pre=30), found))


def test_a_box_whose_anchor_does_not_exist_is_dropped(device):
    """The padded op cannot refuse it without a wait. `asap_nms` does, as it waits anyway."""
    boxes, scores = boxes_and_scores(device, 4, 'scattered')
    table, ids = neighbor_table([[0, 0, 8, 8]], 8, 1), torch.tensor([-1, 3, 4, 2**40]).to(device)
    assert asap_nms(boxes[1:2], scores[1:2], ids[1:2], table, (2, 2))[1].tolist() == [0]
    arguments = boxes, scores, ids, [table.packed(boxes)], [2, 2], 0.5, -1
    assert torch.ops.mmdet_asap_cuda.asap_nms(*arguments)[1].tolist() == [1, -1, -1, -1]
