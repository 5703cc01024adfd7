"""No call leaves anything behind for another, and none depends on torch's defaults."""

import contextlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from mmdet_asap import ops, stages
from mmdet_asap.errors import InputError
from tests.ops import inputs
from tests.ops.test_with_torch import HARD, calls, run_all, same

BASE = inputs.templates(8, [4])
NEEDS_EXPORT = pytest.mark.skipif(torch.__version__ < '2.6', reason='needs torch 2.6')


@NEEDS_EXPORT
def test_a_table_first_used_on_a_device_by_an_export_then_serves_eager_calls():
    table = ops.neighbor_table(BASE, 8, 0.3)

    class Model(torch.nn.Module):
        def forward(self, logits, deltas):
            return tuple(ops.rpn_proposals(logits, deltas, table, [(40, 48)]))

    maps = torch.empty(1, 3, 5, 6, device='meta'), torch.empty(1, 12, 5, 6, device='meta')
    torch.export.export(Model(), maps)
    assert [type(part) for part in Model()(*maps)] == [torch.Tensor] * 4


@pytest.mark.parametrize('mode', ['fake', 'grad'])
def test_a_table_keeps_only_real_copies(mode, lazy):
    table, like = ops.neighbor_table(BASE, 8, 0.3), torch.ones(1).to(lazy)

    def first_call(x):
        table.packed(like)
        return x.sum()

    if mode == 'fake':
        with FakeTensorMode(allow_non_fake_inputs=True):
            table.packed(like)
    else:
        torch.func.grad(first_call)(torch.ones(1))
    assert not table._copies
    assert table.packed(like) is table.packed(like)
    assert torch.equal(table.packed(like).cpu(), table.packed(BASE))


@NEEDS_EXPORT
def test_an_export_in_another_thread_changes_no_result():
    inside, done = threading.Barrier(2, timeout=60), threading.Barrier(2, timeout=60)

    class Waits(torch.nn.Module):
        def forward(self, x):
            inside.wait(), done.wait()
            return x + 1

    maps, labels = torch.arange(6.0).view(1, 1, 2, 3), torch.tensor([2])
    with ThreadPoolExecutor(1) as pool:
        export = pool.submit(torch.export.export, Waits(), (maps,), strict=False)
        inside.wait()
        try:
            assert ops.select(maps, -1, 3.5).values.tolist() == [[[5, 4]]]
            with pytest.raises(InputError, match='labels run from 2 to 2'):
                ops.batched_nms(BASE[:1], labels * 1.0, labels, {'iou_threshold': [0.5, 0.6]})
        finally:
            done.wait()
        export.result()


@contextlib.contextmanager
def doubles():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    'state',
    [torch.inference_mode, lambda: torch.device('meta'), lambda: torch.autocast('cpu'), doubles],
)
def test_torchs_defaults_change_neither_this_call_nor_the_next(state):
    logits, deltas = torch.rand(1, 3, 5, 6), torch.rand(1, 12, 5, 6)
    boxes, labels = BASE + 20, torch.arange(3)

    def build():
        level = stages.anchor_level(BASE, 8, method=stages.MaxPoolNMS(multi_scale=True))
        settings = stages.ProposalSettings((level,), min_size=stages.at_least(2))
        by_class = {**HARD, 'score_threshold': [0.1, 0.2, 0.3]}
        return usual | {
            'propose': lambda: stages.propose([logits], [deltas], [(40, 48)], settings),
            'by class': lambda: ops.batched_nms(boxes, logits[0, :, 0, 0], labels, by_class),
            'masks': lambda: [
                stages.final_masks(
                    deltas.view(3, 4, 5, 6), boxes, labels, (40, 48), stages.MaskSettings()
                )
            ],
        }

    usual = calls()
    expected = run_all(build())
    with state():
        built = build()
        assert same(run_all(built), expected)
    assert same(run_all(built), expected)


def test_four_threads_may_make_the_first_call():
    script = """
import threading, torch
from concurrent.futures import ThreadPoolExecutor
from mmdet_asap import ops
start, boxes = threading.Barrier(4), torch.arange(4.0)[:, None] * 9 + torch.tensor([0, 0, 5, 5])
def kept(count):
    start.wait()
    return len(ops.nms(boxes[:count], boxes[:count, 0], 0.5)[1])
print(*ThreadPoolExecutor(4).map(kept, [1, 2, 3, 4]))
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, '-c', script], cwd=root).strip() == b'1 2 3 4'
