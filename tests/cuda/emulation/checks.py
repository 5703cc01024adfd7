"""What only the emulation can check, and that it catches the faults that it is there for."""

import faulthandler
import multiprocessing
import os
import re
import signal
import sys
from dataclasses import replace

import pytest
import torch

from mmdet_asap import stages
from mmdet_asap.ops import nms
from mmdet_asap.ops.runtime import cuda, self_check
from mmdet_asap.ops.runtime.toolchain import SOURCES
from tests.cuda import emulation

pytestmark = pytest.mark.parametrize('device', ['cpu'])

CPU = torch.device('cpu')
BARRIERS = [
    f'{path.name}:{number}'
    for path in sorted(SOURCES.glob('cuda/*'))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.search(r'\b(__syncthreads|__syncwarp|sync_grid)\(\);', line)
]


def fails(job):
    """Whether `job` returns False, raises, crashes or never ends, in a process of its own."""

    def child():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        faulthandler.disable()
        sys.exit(job() is False)

    process = multiprocessing.get_context('fork').Process(target=child)
    process.start()
    process.join()
    return process.exitcode != 0


@pytest.fixture(scope='module')
def cases():
    """The self-check's, with results, after a batch in which only one image reaches its limit."""
    emulation.load()
    cases = [(name, own) for name in self_check.CASES for own in self_check.cases_of(name)]
    name = 'rpn_proposals'
    logits, deltas, tables, frames, coder, *_ = dict(cases)[name]
    no_room = [0, 0, 0, 1, 1]
    cases.insert(0, (name, (logits, deltas, tables, frames[:5] + no_room, coder, 40, 1, 0.5, 0)))
    return [(*case, getattr(torch.ops.mmdet_asap, case[0])(*case[1])) for case in cases]


def agrees(cases, removed_barrier, orders):
    for seed, multiprocessors in enumerate([3, 1] * orders):
        for name, arguments, expected in cases:
            emulation.configure(seed, multiprocessors, removed_barrier)
            signal.setitimer(signal.ITIMER_VIRTUAL, 2)  # CPU seconds, ten times its need
            found = getattr(torch.ops.mmdet_asap_cuda, name)(*arguments)
            if not self_check.identical(found, expected):
                return False
    return True


@pytest.fixture(scope='module')
def cases_at(cases):
    """For each barrier, the cases that reach it, with the least work first."""
    reached = []
    for name, arguments, _ in cases:
        emulation.configure(0, 3)
        getattr(torch.ops.mmdet_asap_cuda, name)(*arguments)
        reached.append((emulation.stops(), set(filter(emulation.stops, BARRIERS))))
    ranked = sorted(zip(reached, cases, strict=True), key=lambda pair: pair[0][0])
    return {at: [case for (_, barriers), case in ranked if at in barriers] for at in BARRIERS}


def test_with_every_barrier_the_kernels_agree(device, cases):
    assert not fails(lambda: agrees(cases, 'nowhere:0', orders=1))


@pytest.mark.parametrize('barrier', BARRIERS)
def test_without_a_barrier_they_do_not(device, cases_at, barrier):
    assert fails(lambda: agrees(cases_at[barrier], barrier, orders=8))


def test_a_read_past_a_tensor_is_caught(device):
    def run(floats):
        boxes, scores = torch.zeros(64, 4), torch.zeros(64)
        boxes.untyped_storage().resize_(4 * floats)
        torch.ops.mmdet_asap_cuda.nms(boxes, scores, None, 0, 0.5, 0, 0, 0, -1, -1)

    assert not fails(lambda: run(256))
    assert fails(lambda: run(255))


def usage(call):
    before = emulation.usage()
    call()
    return [after - start for after, start in zip(emulation.usage(), before, strict=True)]


def test_an_op_takes_few_launches(device, cases):
    launches = {
        name: usage(lambda: getattr(torch.ops.mmdet_asap_cuda, name)(*arguments))[0]  # noqa: B023
        for name, arguments, _ in cases
    }
    # The case of nms has thresholds by class, which take a launch to upload.
    expected = dict(rpn_proposals=3, asap_nms=3, select=2, nms=3, multiclass_nms=2)
    assert launches == dict(expected, dense_detections=9, box_detections=9)


def test_scratch_memory_is_linear(device):
    size = 200_000
    launches, scratch = usage(lambda: nms(torch.zeros(size, 4), torch.full([size], torch.nan), 0.5))
    assert launches == 2 and scratch < 49 * size


@pytest.mark.parametrize('activation', ['sigmoid', 'softmax'])
def test_a_dense_heads_scratch_memory_is_linear(device, activation):
    def scratch(candidates):
        rule, coder = stages.read_rule(None), stages.DistanceCoder()
        settings = stages.DenseSettings((stages.point_level(8),), 20, rule, coder, activation, 1)
        maps = [torch.zeros(1, 20, 50, 50)], [torch.zeros(1, 4, 50, 50)]
        settings = replace(settings, candidates=candidates)
        return usage(lambda: stages.dense_detections(*maps, [None], settings))[1]

    size, fixed = 20 * 50 * 50, 250_000
    assert scratch(None) < 68 * size + fixed
    assert scratch(100) < (4 * size if activation == 'softmax' else 0) + fixed


def test_a_kernel_that_fails_its_check_turns_off_only_its_op(device, monkeypatch):
    def runs_its_kernel(name):
        op, arguments = getattr(torch.ops.mmdet_asap, name), self_check.cases_of(name)[0]
        return usage(lambda: op(*arguments))[0] > 0

    def job():
        assert 'kernel of nms disagrees' in cuda.why_no_twin('nms', CPU)
        assert not runs_its_kernel('select')
        assert cuda.why_no_twin('select', CPU) is None
        assert runs_its_kernel('select') and not runs_its_kernel('nms')

    kernel = torch.ops.mmdet_asap_cuda.nms
    monkeypatch.setattr(torch.ops.mmdet_asap_cuda, 'nms', lambda b, *rest: kernel(b + 1e-4, *rest))
    monkeypatch.setattr(cuda, 'load', lambda: 'cuda.so')
    assert not fails(job)


def test_on_part_of_a_card_a_refused_launch_takes_fewer_blocks(device, cases):
    def refusals_after(cases):
        for name, arguments, expected in cases:
            found = getattr(torch.ops.mmdet_asap_cuda, name)(*arguments)
            assert self_check.identical(found, expected)
        return emulation.variable('refusals').value

    def job():
        emulation.configure(0, multiprocessors=4)
        emulation.variable('share').value = 2
        # A graph's capture, which follows a first call, meets no refusal.
        assert 0 < refusals_after(cases) == refusals_after(cases[:1])

    assert not fails(job)


def test_with_no_room_for_one_block_the_op_is_turned_off(device, monkeypatch):
    def job():
        emulation.variable('share').value = 0
        return 'no room for a cooperative launch' in cuda.why_no_twin('select', CPU)

    monkeypatch.setattr(cuda, 'load', lambda: 'cuda.so')
    assert not fails(job)
