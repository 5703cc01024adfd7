"""Races each case, checks the rivals' outputs, and writes a table and a plot for each part."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from mmdet_asap.measure import configs, detectors, plots
from mmdet_asap.measure.agreement import agreement
from mmdet_asap.measure.choices import choose
from mmdet_asap.measure.inputs import Inputs
from mmdet_asap.measure.nms import dense_heads, peers, tiles
from mmdet_asap.measure.nms.cases import FLOOR, Case, Cases
from mmdet_asap.measure.nms.growth import growth_cases
from mmdet_asap.measure.nms.masks import mask_cases
from mmdet_asap.measure.nms.pooling import pooling_cases
from mmdet_asap.measure.nms.recording import Recording, record
from mmdet_asap.measure.report import Column, Report, Table, progress
from mmdet_asap.measure.timing import race

_DEFAULTS = ('greedy_rpn_15_anchors.py', 'greedy_faster_rcnn.py', 'retinanet.py')
_COLUMNS = (
    Column('case', 'Case'),
    Column('candidates', 'Candidates'),
    Column('method', 'Method'),
    Column('ms', 'ms'),
    Column('spread_ms', '+/-'),
    Column('speed_up', 'Speed-up'),
    Column('over_floor', 'Over floor'),
    Column('growth', 'Growth', 1),
    Column('agreement', 'Same %', 1),
)
_LEGEND = (
    "Speed-up and Same % are against each case's first method. +/- is half the range of the "
    'rounds. The floor is one amax over the logits, or for masks the zeroing of the output.'
)

Row = dict[str, Any]


class Part(NamedTuple):
    cases: Callable[[Cases], Iterator[Case]]
    title: str
    needs: str  # of the detectors; nothing if it uses none
    axis: tuple[str, str] | None = None  # the fact that its plot runs over, and its label
    note: str = ''


_RPN = 'a detector with an RPNHead'
_PARTS = {
    'proposals': Part(Cases.proposals, "The RPN head's predict_by_feat", _RPN),
    'detections': Part(
        Cases.detections, "The last head's predict_by_feat", 'a dense head or an RoI box head'
    ),
    'heads': Part(
        lambda cases: dense_heads.head_cases(cases.recordings, cases.device),
        "Dense heads' predict_by_feat, and at ten times the size",
        'a dense head that `accelerate` takes over whole',
        note=dense_heads.NOTE,
    ),
    'pooling': Part(
        lambda cases: pooling_cases(cases.recordings, cases.peers, cases.device),
        'RoI pooling',
        'a SingleRoIExtractor with average RoIAlign, on the CPU',
    ),
    'masks': Part(
        lambda cases: mask_cases(cases.recordings, cases.device),
        'Pasting masks',
        'a two-stage detector that finds something, on the CPU',
    ),
    'boxes': Part(Cases.boxes, 'nms on real proposals, by boxes in', _RPN, ('boxes', 'Boxes in')),
    'kept': Part(
        Cases.kept, 'nms on real proposals, by boxes kept', _RPN, ('limit', 'Limit on boxes kept')
    ),
    'classes': Part(
        Cases.classes,
        'multiclass_nms: scores above 1e-4, 300 kept',
        'an RoI box head',
        ('classes', 'Classes'),
    ),
    'ops': Part(Cases.ops, 'The other ops', _RPN),
    'threads': Part(Cases.threads, 'Proposals for a batch, by threads', f'{_RPN}, on the CPU'),
    'scattered': Part(Cases.scattered, 'nms on scattered boxes', ''),
    'growth': Part(
        lambda cases: growth_cases(cases.sizes, cases.device), 'Large and awkward inputs', ''
    ),
    'tiles': Part(
        lambda cases: tiles.tile_cases(cases.sizes),
        "Merging a large image's tiles, by the overlap over the smaller box",
        '',
        note=tiles.NOTE,
    ),
}


@torch.no_grad()
def run(
    inputs: Inputs,
    report: Report,
    *,
    parts: Sequence[str],
    gamma: float,
    rounds: int,
    sizes: Sequence[int],
    classes: Sequence[int],
    with_peers: bool,
) -> None:
    recordings, notes = [], []
    if any(_PARTS[name].needs for name in parts):
        for choice in choose(inputs, _DEFAULTS):
            detectors.refuse_two_scales(choice)
            stock, ours = detectors.load_pair(choice, inputs)
            report.protect(detectors.files_read(choice, stock.dataset))
            recordings.append(Recording(stock, record(stock, report, inputs.device), ours.model))
            left_out = configs.unmeasured(choice.cfg, 'fp16', 'network')
            notes += [f'{choice.name}: {note}' for note in left_out]
        report.environment['images'] = str(min(len(r.images) for r in recordings))
    elif inputs.configs or inputs.checkpoints or inputs.data_root or inputs.image_folder:
        report.protect([*inputs.configs, *inputs.checkpoints])
        notes.append('These parts use no config, checkpoint or image.')
    needs_peers = with_peers and {'pooling', 'boxes', 'kept', 'classes', 'scattered'} & set(parts)
    versions = peers.installed() if needs_peers else {}
    report.environment.update({name: v or 'does not import' for name, v in versions.items()})
    present = [name for name, version in versions.items() if version]
    if versions and not versions['OpenVINO']:
        progress('`pip install openvino onnx onnxruntime lsnms` adds those peers.')
    cases = Cases(recordings, present, gamma, sorted(sizes), sorted(classes), inputs.device)
    for name in dict.fromkeys(parts):
        part = _PARTS[name]
        table = Table(name, part.title, _COLUMNS)
        try:
            for case in part.cases(cases):
                progress(f'{name}: {case.name}')
                table.rows += _with_growth(_measure(case, rounds, inputs.device), table.rows)
                report.put(table)
        finally:
            if table.rows:
                rows = table.rows
                figure = plots.time_curves(rows, *part.axis) if part.axis else plots.time_bars(rows)
                report.plot(name, figure)
        table.notes.append(_LEGEND if table.rows else f'Left out: this part needs {part.needs}.')
        table.notes += [part.note] if part.note and table.rows else []
        table.notes += [*notes, *cases.refusals]
        notes, cases.refusals = [], []  # Each is said once.
        report.put(table)


def _measure(case: Case, rounds: int, device: torch.device) -> list[Row]:
    timings = race(case.rivals, rounds, device)
    reference, floor = next(iter(timings.values())), timings.get(FLOOR)
    expected = [case.read(output) for output in reference.outputs]
    rows = []
    for method, timing in timings.items():
        row = dict(case=case.name, **case.facts, method=method, ms=timing.ms)
        row['spread_ms'] = timing.spread
        if timing is not reference and timing is not floor:
            results = map(case.read, timing.outputs)
            row['speed_up'] = reference.ms / timing.ms
            row['agreement'] = statistics.fmean(map(agreement, results, expected))
        if floor and timing is not floor:
            row['over_floor'] = timing.ms / floor.ms
        rows.append(row)
    return rows


def _with_growth(rows: list[Row], earlier: Sequence[Row]) -> list[Row]:
    """Adds each method's time over its time in the case that this one enlarges, if any."""
    times = {(row['case'], row['method']): row['ms'] for row in earlier}
    for row in rows:
        if before := times.get((row.get('enlarges'), row['method'])):
            row['growth'] = row['ms'] / before
    return rows
