"""The ops among torch's other parts: its checks, compiler and exporter, threads and workers."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from mmdet_asap import ops, stages
from mmdet_asap.errors import InputError
from mmdet_asap.ops.maxpool import maxpool, maxpool_windows
from mmdet_asap.ops.runtime import dispatch
from tests.ops import inputs

HARD = {'type': 'nms', 'iou_threshold': 0.5}
NEEDS_FAKES = pytest.mark.skipif(not hasattr(torch.library, 'opcheck'), reason='needs torch 2.4')


def calls(device='cpu', size=40):
    """One small call of each op."""
    rng, base = np.random.default_rng(0), inputs.templates(8, [4])
    boxes, scores = inputs.boxes(rng, size).to(device), inputs.scores(rng, (size, 3)).to(device)
    logits = inputs.scores(rng, (2, 3, 5, size), 'logits').to(device)
    deltas = inputs.scores(rng, (2, 12, 5, size)).to(device)
    table, ids = ops.neighbor_table(base, 8, 0.3), torch.arange(size, device=device)
    windows = maxpool_windows(base, 8, 0.5, False).to(device)
    rule, sizes = stages.read_rule(HARD), [(40, 300)] * 2
    dense = stages.DenseSettings((stages.anchor_level(base, 8),), 1, rule)
    rois = [boxes], [scores], [deltas[0, :8, 0].T], sizes[:1], stages.BoxSettings(rule)
    return {
        'rpn_proposals': lambda: ops.rpn_proposals([logits], [deltas], [table], [(40, 300)] * 2),
        'select': lambda: ops.select([logits, deltas], 20, 0.5),
        'nms': lambda: ops.soft_nms(boxes, scores[:, 0]),
        'multiclass_nms': lambda: ops.multiclass_nms(boxes, scores, 0.3, HARD, 30),
        'asap_nms': lambda: ops.asap_nms(boxes, scores[:, 0], ids, table, (5, size)),
        'dense_detections': lambda: stages.dense_detections([logits], [deltas], sizes, dense),
        'box_detections': lambda: stages.final_boxes(*rois),
        'maxpool': lambda: [maxpool(logits, windows).nan_to_num()],
        'neighbor_table': lambda: [ops.neighbor_table(base, 8, 0.3).counts],
    }


PADDED = ['rpn_proposals', 'select', 'dense_detections', 'box_detections']
NAMES = [*PADDED, 'nms', 'multiclass_nms', 'asap_nms']


def run_all(chosen):
    return [tensor for call in chosen.values() for tensor in call()]


def same(result, other):
    return all(torch.equal(a, b) for a, b in zip(result, other, strict=True))


@NEEDS_FAKES
@pytest.mark.parametrize('name', [*NAMES, 'maxpool', 'neighbor_table'])
def test_opcheck(name, monkeypatch):
    call, seen = calls()[name], []
    call()
    op = getattr(torch.ops.mmdet_asap, name).default
    monkeypatch.setitem(dispatch._ops, name, lambda *given: seen.append(given) or op(*given))
    call()
    arguments = seen[0]
    if name == 'maxpool':  # opcheck takes NaN for a difference, and 1 x 1 windows give none
        arguments = arguments[0], arguments[1].clamp(max=1)
    assert set(torch.library.opcheck(op, arguments).values()) == {'SUCCESS'}


@NEEDS_FAKES
@pytest.mark.parametrize('name', NAMES)
def test_torch_compile_gives_the_eager_result(name):
    call = calls()[name]
    padded = name in PADDED  # the others' sizes depend on the data
    torch.compiler.reset()
    assert same(torch.compile(call, backend='aot_eager', fullgraph=padded)(), call())


@pytest.mark.skipif(torch.__version__ < '2.6', reason='needs torch 2.6')
def test_an_exported_graph_follows_the_numbers_of_boxes_and_survivors():
    table = ops.neighbor_table(inputs.templates(8, [4]), 8, 0.3)

    class Model(torch.nn.Module):
        def forward(self, boxes, scores, ids):
            return (
                *ops.nms(boxes, scores[:, 0], 0.5, max_num=10),
                *ops.nms(boxes, scores[:, 0], 0.2, score_threshold=0.5),
                *ops.soft_nms(boxes, scores[:, 0], min_score=0.3),
                *ops.batched_nms(boxes, scores[:, 0], ids % 3, HARD),
                *ops.multiclass_nms(boxes, scores, 0.3, HARD, return_inds=True),
                *ops.asap_nms(boxes, scores[:, 0], ids, table, (9, 9)),
                *ops.select([scores[None, None]], -1, 0.5)[2:],
                ops.paste_masks(scores[:, None], boxes, (20, 30)),
            )

    def given(size, factor=1):
        rng = np.random.default_rng(size)
        return inputs.boxes(rng, size), inputs.scores(rng, (size, 3)) * factor, torch.arange(size)

    free = [{0: torch.export.Dim.DYNAMIC}] * 3
    graph = torch.export.export(Model(), given(40), dynamic_shapes=free).module()
    for arguments in (given(7), given(200), given(30, factor=0)):
        assert same(graph(*arguments), Model()(*arguments))
    assert len(graph(*given(200))[2]) > len(graph(*given(30, factor=0))[2]) == 0


@pytest.mark.filterwarnings('ignore')
def test_onnx_export_names_the_command_to_use():
    class Model(torch.nn.Module):
        def forward(self, boxes):
            return ops.nms(boxes, boxes[:, 0], 0.5)

    options = {'dynamo': False} if torch.__version__ >= '2.5' else {}
    with pytest.raises(InputError, match='`mmdet-asap export`'):
        torch.onnx.export(Model(), (torch.rand(5, 4),), io.BytesIO(), **options)


def test_python_threads_share_nothing():
    tasks = [calls(size=size) for size in (40, 300, 900)] * 8
    with ThreadPoolExecutor(4) as pool:
        assert all(map(same, pool.map(run_all, tasks), map(run_all, tasks)))


def test_forked_data_workers_run_the_ops():
    chosen = calls()
    expected = run_all(chosen)  # so that the fork comes after torch's threads have started
    loader = DataLoader(
        range(2),
        num_workers=2,
        collate_fn=lambda _: run_all(chosen),
        multiprocessing_context='fork',
        timeout=120,
    )
    assert [same(result, expected) for result in loader] == [True, True]


def megabytes(field):
    with open('/proc/self/status') as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024


def test_memory_does_not_grow_over_100000_calls():
    chosen = calls(size=8)
    del chosen['neighbor_table'], chosen['maxpool']
    sizes = []
    for rounds in (1000, 100_000 // len(chosen)):
        for _ in range(rounds):
            run_all(chosen)
        sizes.append(megabytes('VmRSS'))
    assert sizes[1] - sizes[0] < 2  # 20 bytes a call


@pytest.mark.parametrize('op', [ops.nms, ops.soft_nms])
def test_a_million_scattered_boxes_take_linear_memory(op):
    generator = torch.Generator().manual_seed(0)
    corners, sides = torch.rand(2, 10**6, 2, generator=generator)
    boxes = torch.cat([corners * 2e4, corners * 2e4 + 10 + sides * 50], 1)
    with open('/proc/self/clear_refs', 'w') as peak:
        peak.write('5')  # resets VmHWM
    before = megabytes('VmRSS')
    assert len(op(boxes, sides[:, 0], 0.5)[1]) > 800_000
    assert megabytes('VmHWM') - before < 600
