"""Checks each CUDA kernel against the CPU op, times it, and writes a page to send to us."""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch

import mmdet_asap
from mmdet_asap.files import cache_folder, replacing
from mmdet_asap.measure import machine
from mmdet_asap.measure.kernels.workloads import Workload, workloads
from mmdet_asap.measure.nms import peers
from mmdet_asap.measure.nms.cases import calls
from mmdet_asap.measure.report import Column, Row, Table, escape
from mmdet_asap.measure.timing import Call, race
from mmdet_asap.ops.runtime import cuda, nvcc, self_check, toolchain
from mmdet_asap.ops.runtime.build import FAKES

_OPS = (
    'Each kernel on the small cases of its check, in ms a call. This shows what a call costs '
    'before any real work.'
)
_WORKLOADS = (
    "Generated input of a detector's size, in ms an image. A library's column is stock's tensor "
    'operations with its NMS, and the speed-up is over the fastest of them.'
)
_COLUMNS = (
    *(
        Column(key, key, 3)
        for key in ('Op', 'Workload', 'Result', 'CPU op', 'Kernel', 'mmcv', 'torchvision')
    ),
    Column('Speed-up', 'Speed-up', 1),
)
_SAME, _FAILED, _NO_KERNEL = 'same', 'FAILED', 'no kernel'


class Run:
    """On the CPU there is no kernel to check, and only the workloads are timed."""

    def __init__(self, device: torch.device, rounds: int, out: Path) -> None:
        self.device, self.rounds, self.out = device, rounds, out
        self.has_gpu = device.type == 'cuda'
        self.failed: list[str] = []
        self._peers = peers.batched_nms(device)
        self._machine = _describe(device, list(self._peers))
        self._tables = {
            'Op': Table('', _OPS, _COLUMNS),
            'Workload': Table('', _WORKLOADS, _COLUMNS),
        }
        self._notes = (
            [] if self._peers else ['Neither mmcv nor torchvision has NMS for this device.']
        )

    def everything(self, box_counts: Sequence[int]) -> str:
        """Returns the page's text."""
        if self.has_gpu:
            for name in self_check.cuda_ops():
                self._step('Op', name, partial(self._op, name))
            others = ', '.join(name for name in FAKES if name not in self_check.cuda_ops())
            self._notes.append(f'These ops have no CUDA kernel: {others}.')
        for workload in workloads(box_counts):
            self._step('Workload', workload.title, partial(self._workload, workload))
        if self.failed:
            return self._save(f'FAILED: {"; ".join(self.failed)}.')
        if self.has_gpu:
            return self._save("Every result is the CPU op's, bit for bit.")
        return self._save('Only the CPU ops were timed. No kernel was checked.')

    def _step(self, table: str, title: str, measure: Callable[[], Row]) -> None:
        self._save(f'UNFINISHED: it stopped at {title}.')  # stands if a kernel hangs or crashes
        try:
            row = measure()
        except RuntimeError as error:
            row = {'Result': _FAILED}
            self.failed.append(title)
            self._notes.append(f'{title}: ' + str(error).partition('\n')[0])
        self._tables[table].rows.append({table: title, **row})

    def _op(self, name: str) -> Row:
        if cause := cuda.why_no_twin(name, self.device):
            raise RuntimeError(cause)
        op, cases = getattr(torch.ops.mmdet_asap, name), self_check.cases_of(name)
        rivals = calls({'CPU op': op}, cases) | calls(
            {'Kernel': op}, self_check.moved(cases, self.device)
        )
        return {'Result': _SAME, **self._race(rivals)}

    def _workload(self, workload: Workload) -> Row:
        inputs = [self_check.moved(workload.inputs, self.device)]
        ours = calls({'CPU op': workload.ours}, [workload.inputs])
        if self.has_gpu:
            if cuda.why_no_twin(workload.op, self.device):
                return {'Result': _NO_KERNEL}
            ours |= calls({'Kernel': workload.ours}, inputs)
            if not self_check.identical(*(call() for (call,) in ours.values())):
                raise RuntimeError('the kernel disagrees with the CPU op.')
        stock = calls(
            {name: partial(workload.stock, nms) for name, nms in self._peers.items()}, inputs
        )
        row = self._race(ours | stock)
        if stock:
            row['Speed-up'] = min(row[name] for name in stock) / row[list(ours)[-1]]
        return {'Result': _SAME if self.has_gpu else None, **row}

    def _race(self, rivals: Mapping[str, Sequence[Call]]) -> Row:
        return {name: timing.ms for name, timing in race(rivals, self.rounds, self.device).items()}

    def _save(self, outcome: str) -> str:
        facts = (f'- {_public(f"{name}: {value}")}' for name, value in self._machine.items())
        blocks = ['# mmdet-asap kernels', _public(outcome), '\n'.join(facts)]
        for table in self._tables.values():
            blocks += [table.title, '\n'.join(table.lines(for_page=True))] if table.rows else []
        text = '\n\n'.join([*blocks, *map(_public, self._notes)]) + '\n'
        with replacing(self.out) as scratch:
            scratch.write_text(text, 'utf-8')
        return text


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


def _public(text: str) -> str:
    """Each path loses its folders, which is where a message has a user's name."""
    # These may have spaces, or end in a name, so they go first and whole.
    folders = [
        *(os.environ.get(name) for name in ('CUDA_HOME', 'CUDA_PATH', 'CXX')),
        *(Path(module.__path__[0]).parent for module in (mmdet_asap, torch)),
        *os.get_exec_path(),
        nvcc.find(),
        os.path.expanduser('~'),
        os.getcwd(),
        sys.prefix,
        tempfile.gettempdir(),
        cache_folder(),
    ]
    known = {str(folder).rstrip('/') for folder in folders if folder}
    for folder in sorted((path for path in known if '/' in path), key=len, reverse=True):
        text = text.replace(folder, '/...')
    return escape(re.sub(r'[^\s(]*/(?=[^\s/])', '', text))
