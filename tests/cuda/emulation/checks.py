"""What only the emulation can check, and that it catches the faults that it is there for."""

import faulthandler
import multiprocessing
import os
import re
import signal
import sys

import pytest
import torch

from mmdet_asap.ops import nms
from mmdet_asap.ops.runtime import cuda, self_check
from mmdet_asap.ops.runtime.toolchain import SOURCES
from tests.cuda import emulation

pytestmark = pytest.mark.parametrize('device', ['cpu'])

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
    cases = list(self_check.cases())
    name = 'rpn_proposals'
    logits, deltas, tables, frames, coder, *_ = dict(cases)[name]
    no_room = [0, 0, 0, 1, 1]
    cases.insert(0, (name, (logits, deltas, tables, frames[:5] + no_room, coder, 40, 1, 0.5, 0)))
    return [(*case, getattr(torch.ops.mmdet_asap, case[0])(*case[1])) for case in cases]


def agrees(cases, removed_barrier, orders):
    if removed_barrier.startswith('soft'):
        cases = [case for case in cases if case[0] == 'multiclass_nms']
    for seed, multiprocessors in enumerate([3, 1] * orders):
        emulation.configure(seed, multiprocessors, removed_barrier)
        for name, arguments, expected in cases:
            signal.setitimer(signal.ITIMER_VIRTUAL, 2)  # CPU seconds, ten times its need
            found = getattr(torch.ops.mmdet_asap_cuda, name)(*arguments)
            if not self_check.identical(found, expected):
                return False
    return True


def test_with_every_barrier_the_kernels_agree(device, cases):
    assert not fails(lambda: agrees(cases, 'nowhere:0', orders=1))


@pytest.mark.parametrize('barrier', BARRIERS)
def test_without_a_barrier_they_do_not(device, cases, barrier):
    assert fails(lambda: agrees(cases, barrier, orders=8))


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


def test_an_op_takes_two_or_three_launches(device, cases):
    launches = {
        name: usage(lambda: getattr(torch.ops.mmdet_asap_cuda, name)(*arguments))[0]  # noqa: B023
        for name, arguments, _ in cases
    }
    assert launches == dict(rpn_proposals=3, asap_nms=3, select=2, nms=2, multiclass_nms=2)


def test_scratch_memory_is_linear(device):
    size = 200_000
    launches, scratch = usage(lambda: nms(torch.zeros(size, 4), torch.full([size], torch.nan), 0.5))
    assert launches == 2 and scratch < 49 * size


def test_the_first_call_enables_only_kernels_that_pass_its_check(device, monkeypatch):
    def launches_of_the_real_op():
        arguments = [torch.zeros(1, 1, 1, 1)], 1, 0
        return usage(lambda: torch.ops.mmdet_asap.select(*arguments))[0]

    monkeypatch.setattr(cuda, '_load', lambda: 'cuda.so')
    assert not fails(
        lambda: not cuda._enable(torch.device('cpu')) and launches_of_the_real_op() == 2
    )

    kernel = torch.ops.mmdet_asap_cuda.nms
    monkeypatch.setattr(torch.ops.mmdet_asap_cuda, 'nms', lambda b, *rest: kernel(b + 1e-4, *rest))
    assert 'kernel of nms disagrees' in cuda._enable(torch.device('cpu'))
    assert launches_of_the_real_op() == 0
