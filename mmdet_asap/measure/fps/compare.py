"""`benchmark fps --compare`: one detector of any framework, from stock to its fastest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

import mmdet_asap
from mmdet_asap.layers import PRECISIONS, fp32
from mmdet_asap.measure.advice import Budget, Option, choose, loss_between
from mmdet_asap.measure.agreement import SAME_IOU
from mmdet_asap.measure.fps.table import put_table
from mmdet_asap.measure.report import Column, Report, Row, Table, progress, show
from mmdet_asap.measure.subjects import COLUMNS, LAYERS, OUR_STAGES, Inputs, Subject, measure


class Step(NamedTuple):
    name: str
    has_our_stages: bool = False
    layers: str = ''  # how they run, if not as in stock
    network: str | None = None  # as `accelerate` takes it


STOCK = Step('stock')
FUSED = Step('stock, --fuse-conv-bn', False, 'folded')
ACCELERATED = Step('accelerated', True)

_BUDGET = Budget(max_ap_loss=0.3, min_agreement=90)
_COLUMNS = (
    Column('step', 'Step'),
    *COLUMNS,
    Column('saved_by_ours_ms', 'Stages save'),
    Column('saved_by_torch_ms', 'Layers save'),
    Column('cause', 'Cause'),
)
_LEGEND = (
    'Each step is against stock, and +/- is the 95% margin of its speed-up. Same % of the '
    "detections equal stock's but for rounding, and Matched % have a partner of their label at "
    f'IoU {SAME_IOU}. Stages save their ms outside the layers of the backbone, neck and heads.'
)


def network_steps(names: Sequence[str], device: torch.device) -> tuple[list[Step], list[str]]:
    """Those of these values of `network` that the device has, and a note on any other."""
    if names and fp32.is_unsound(device):
        return [], [f'`network` is left out: {fp32.UNSOUND}.']
    steps, notes = [], []
    for name in filter(names.__contains__, PRECISIONS):
        if PRECISIONS[name].runs_on(device):
            steps.append(Step(f'network={name!r}', True, f'packed, {name}', name))
        else:
            notes.append(f'network={name!r} is left out: this device has no {name} instructions.')
    return steps, notes


def compare(
    steps: Mapping[Step, Subject],
    networks: Sequence[str],
    inputs: Inputs,
    report: Report,
    notes: Sequence[str],
    how_to: Callable[[Step], Sequence[str]],
) -> None:
    """Times the steps in turns, and one more for each of `networks`.

    Args:
        steps: STOCK, ACCELERATED and any others.
        how_to: sentences, then the Python that gives a user's model a step.
    """
    subjects, (packed, left_out) = dict(steps), network_steps(networks, inputs.device)
    for step in packed:
        subjects[step] = steps[ACCELERATED].copy(step.name)
        mmdet_asap.accelerate(subjects[step].model, network=step.network)
    for step, subject in subjects.items():
        subject.name = step.name
    for note in (notes := [*notes, *left_out]):
        progress(note)

    def write() -> None:
        put_table(list(subjects.values()), report)
        rows = {step: _row(step, subject, steps[STOCK]) for step, subject in subjects.items()}
        options = {
            step: Option(
                step.name, own.series('ms'), loss_between(rows[step], rows[ACCELERATED], 'matched')
            )
            for step, own in subjects.items()
            if step.has_our_stages
        }
        best, sentences = choose(options, _BUDGET)
        report.advice = [*sentences, ' '.join(_gain(rows[best])), *how_to(best)]
        title = 'From stock, step by step'
        report.put(Table('steps', title, _COLUMNS, list(rows.values()), [_LEGEND, *notes]))

    measure(list(subjects.values()), inputs, report, write)


def _row(step: Step, subject: Subject, stock: Subject) -> Row:
    causes = ['our stages'] * step.has_our_stages + [f'layers: {step.layers}'] * bool(step.layers)
    row = dict(step=step.name, ap=None, cause='; '.join(causes)) | subject.row(stock)
    in_layers = stock.mean(*LAYERS) - subject.mean(*LAYERS)
    # Where a step changes nothing, a difference is noise and no one's gain.
    if step.layers:
        row['saved_by_torch_ms'] = in_layers
    if step.has_our_stages and stock.has_untimed_layers:
        row['saved_by_ours_ms'] = stock.mean(*OUR_STAGES) - subject.mean(*OUR_STAGES)
    elif step.has_our_stages:
        row['saved_by_ours_ms'] = stock.mean('ms') - subject.mean('ms') - in_layers
    return row


def _gain(row: Row) -> Iterator[str]:
    yield f"The choice is {row['step']}, at {row['speed_up']:.2f} times stock's speed."
    if abs(row['speed_up'] - 1) <= row['speed_up_margin']:
        yield 'That is within the noise: give more images (--max-iter).'
    elif 'saved_by_torch_ms' in row:
        ours, layers = show(row['saved_by_ours_ms']), show(row['saved_by_torch_ms'])
        yield f'Our stages save {ours} ms an image, and the layers {layers} ms.'
