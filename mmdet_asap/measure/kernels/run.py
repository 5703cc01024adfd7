"""Checks each declared kernel against the CPU op, then times it, and the workloads."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch

from mmdet_asap.measure import machine
from mmdet_asap.measure.kernels import peers
from mmdet_asap.measure.kernels.page import Page, Row
from mmdet_asap.measure.kernels.workloads import Workload, workloads
from mmdet_asap.measure.timing import Call, race
from mmdet_asap.ops.runtime import cuda, nvcc, self_check, toolchain
from mmdet_asap.ops.runtime.build import FAKES
from mmdet_asap.ops.runtime.self_check import cuda_ops

_OPS = (
    'Each kernel on the small cases of its check, in ms a call. This shows what a call costs '
    'before any real work.'
)
_WORKLOADS = (
    "Generated input of a detector's size, in ms an image. A library's column is stock's tensor "
    'operations with its NMS, and the speed-up is over the fastest of them.'
)
_SAME, _FAILED, _NO_KERNEL = 'same', 'FAILED', 'no kernel'


class Run:
    """On the CPU there is no kernel to check, and only the workloads are timed."""

    def __init__(self, device: torch.device, rounds: int, out: Path) -> None:
        self.device, self.rounds = device, rounds
        self.has_gpu = device.type == 'cuda'
        self.page = Page(out, tables={_OPS: [], _WORKLOADS: []})
        self.failed: list[str] = []
        self._peers: dict[str, peers.Peer] = {}

    def everything(self, box_counts: Sequence[int]) -> None:
        self._peers = peers.at_hand(self.device)
        self.page.machine = _describe(self.device, list(self._peers))
        if not self._peers:
            self.page.notes.append('Neither mmcv nor torchvision has NMS for this device.')
        if self.has_gpu:
            for name in cuda_ops():
                self._step(_OPS, {'Op': name}, partial(self._op, name))
            others = ', '.join(name for name in FAKES if name not in cuda_ops())
            self.page.notes.append(f'These ops have no CUDA kernel: {others}.')
        for workload in workloads(box_counts):
            self._step(_WORKLOADS, {'Workload': workload.title}, partial(self._workload, workload))
        passed = "Every result is the CPU op's, bit for bit."
        if not self.has_gpu:
            passed = 'Only the CPU ops were timed. No kernel was checked.'
        self.page.save(f'FAILED: {"; ".join(self.failed)}.' if self.failed else passed)

    def _step(self, table: str, row: Row, measure: Callable[[], Row]) -> None:
        (title,) = row.values()
        self.page.save(f'UNFINISHED: it stopped at {title}.')  # stands if a kernel hangs or crashes
        try:
            row |= measure()
        except RuntimeError as error:
            row |= self._failure(f'{title}: ' + str(error).partition('\n')[0])
        if _FAILED in row.values():
            self.failed.append(title)
        self.page.tables[table].append(row)

    def _failure(self, cause: str) -> Row:
        self.page.notes.append(cause)
        return {'Result': _FAILED}

    def _op(self, name: str) -> Row:
        if cause := cuda.why_no_twin(name, self.device):
            return self._failure(cause)
        op, cases = getattr(torch.ops.mmdet_asap, name), self_check.cases_of(name)
        rivals = {'CPU op': cases, 'Kernel': self_check.moved(cases, self.device)}
        times = self._race({k: [partial(op, *case) for case in v] for k, v in rivals.items()})
        return {'Result': _SAME, **_shown(times)}

    def _workload(self, workload: Workload) -> Row:
        row, inputs = {}, self_check.moved(workload.inputs, self.device)
        ours = {'CPU op': partial(workload.ours, *workload.inputs)}
        if self.has_gpu:
            if cuda.why_no_twin(workload.op, self.device):
                return {'Result': _NO_KERNEL}
            ours['Kernel'] = partial(workload.ours, *inputs)
            if not self_check.identical(*(call() for call in ours.values())):
                return self._failure(f'{workload.title}: the kernel disagrees with the CPU op.')
            row['Result'] = _SAME
        stock = {name: partial(workload.stock, peer, *inputs) for name, peer in self._peers.items()}
        times = self._race({name: [call] for name, call in {**ours, **stock}.items()})
        row |= _shown(times)
        if stock:
            row['Speed-up'] = f'{min(times[name] for name in stock) / times[list(ours)[-1]]:.1f}'
        return row

    def _race(self, rivals: Mapping[str, Sequence[Call]]) -> dict[str, float]:
        return {name: timing.ms for name, timing in race(rivals, self.rounds, self.device).items()}


def _shown(times: Mapping[str, float]) -> Row:
    return {name: f'{ms:.3f}' for name, ms in times.items()}


def _describe(device: torch.device, libraries: Sequence[str]) -> Row:
    facts = machine.describe(device, ['torch', *libraries])
    facts['compiler'] = toolchain.compiler_version()
    if device.type == 'cuda':
        card = torch.cuda.get_device_properties(device)
        facts |= {
            'compute capability': f'{card.major}.{card.minor}',
            'multiprocessors': str(card.multi_processor_count),
            "torch's CUDA": str(torch.version.cuda),
            'nvcc': nvcc.version(),
        }
    return facts
