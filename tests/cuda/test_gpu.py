"""How the ops behave on a GPU: graphs, streams, devices and memory."""

import subprocess
import sys

import pytest
import torch

from mmdet_asap.ops import nms
from mmdet_asap.ops.runtime import cuda, nvcc, self_check
from mmdet_asap.ops.runtime.self_check import identical, moved

if not (torch.cuda.is_available() and nvcc.find()):
    pytest.skip('no GPU or no nvcc', allow_module_level=True)

CAPTURE_FIRST = """
import torch
from mmdet_asap.ops import select
maps = torch.zeros(1, 1, 1, 1, device='cuda')
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    select([maps], 1)
"""


CASES = [(name, own) for name in self_check.CASES for own in self_check.cases_of(name)]


@pytest.fixture(params=CASES, ids=lambda case: case[0])
def case(request):
    """An op, its arguments on the CPU, and its result there."""
    name, arguments = request.param
    assert cuda.why_no_twin(name, torch.device('cuda')) is None
    op = getattr(torch.ops.mmdet_asap, name)
    return op, arguments, op(*arguments)


def test_a_graph_replays_an_op(case):
    op, arguments, expected = case
    on_gpu, graph = moved(arguments, torch.device('cuda')), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = op(*on_gpu)
    for _ in range(2):
        for result in results:
            result.fill_(7)
        graph.replay()
        assert identical(results, expected)


def test_ops_on_two_streams_do_not_disturb_each_other(case):
    op, arguments, expected = case
    results = []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 10:
        with torch.cuda.stream(stream):
            results.append(op(*moved(arguments, torch.device('cuda'))))
    torch.cuda.synchronize()
    assert all(identical(result, expected) for result in results)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason='one GPU')
def test_an_op_runs_on_its_tensors_gpu(case):
    op, arguments, expected = case
    results = op(*moved(arguments, torch.device('cuda:1')))
    assert results[0].device.index == 1 and torch.cuda.current_device() == 0
    assert identical(results, expected)


def test_200_000_boxes_take_a_few_megabytes():
    corners = torch.rand(200_000, 2, device='cuda') * 1000
    boxes, scores = torch.cat([corners, corners + 30], dim=1), corners[:, 0].contiguous()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    nms(boxes, scores, 0.5)
    assert torch.cuda.max_memory_allocated() - before < 30e6


def test_the_first_call_is_refused_inside_a_capture():
    done = subprocess.run([sys.executable, '-c', CAPTURE_FIRST], capture_output=True, text=True)
    assert 'call the op once before the capture' in done.stderr
