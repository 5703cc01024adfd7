"""The table of one detector from stock to its fastest, a step at a time. It knows no framework."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from mmdet_asap.layers import PRECISIONS, fp32
from mmdet_asap.measure.agreement import SAME_IOU, agreement, shared_detections
from mmdet_asap.measure.fps.table import Schedule, measure, put_table
from mmdet_asap.measure.report import Column, Report, Table, show
from mmdet_asap.measure.timed import LAYERS, OUR_STAGES, TimedDetector
from mmdet_asap.measure.timing import finite, speed_up

Row = dict[str, Any]


class Step(NamedTuple):
    name: str
    has_our_stages: bool = False
    layers: str = ''  # how torch runs them, if not as in stock
    network: str | None = None  # as `accelerate` takes it

    @property
    def cause(self) -> str:
        causes = ['our stages'] * self.has_our_stages
        return '; '.join(causes + [f'layers: {self.layers}'] * bool(self.layers))


STOCK = Step('stock')
FUSED = Step('stock, --fuse-conv-bn', False, 'folded')
ACCELERATED = Step('accelerated', True)
FP32 = Step("network='fp32'", True, 'packed, Winograd', 'fp32')
BF16 = Step("network='bf16'", True, 'packed, bf16', 'bf16')
INT8 = Step("network='int8'", True, 'packed, int8', 'int8')

_MAX_AP_LOSS = 0.3
_MAX_DISAGREEMENT = 10  # percent, which takes its place without labels
_COLUMNS = (
    Column('step', 'Step'),
    Column('fps', 'FPS'),
    Column('speed_up', 'Speed-up', 2),
    Column('speed_up_margin', '+/-', 2),
    Column('ap', 'mAP', 2),
    Column('agreement', 'Same %', 1),
    Column('matched', 'Matched %', 1),
    Column('saved_by_ours_ms', 'Stages save'),
    Column('saved_by_torch_ms', 'Layers save'),
    Column('cause', 'Cause'),
)
_LEGEND = (
    'Each step is against stock, and +/- is the 95% margin of its speed-up. Same % of the boxes '
    f"equal stock's but for rounding; Matched % have a partner of their label at IoU {SAME_IOU}.",
    'Stages save their ms outside the layers, which are those of the backbone, neck and heads.',
)


def network_steps(names: Sequence[str], device: torch.device) -> tuple[list[Step], list[str]]:
    """Those of these values of `network` that the device has, and a note on any other."""
    steps = [step for step in (FP32, BF16, INT8) if step.network in names]
    if steps and fp32.is_unsound(device):
        return [], [f'`network` is left out: {fp32.UNSOUND}.']
    lacking = [step for step in steps if not PRECISIONS[str(step.network)].runs_on(device)]
    return [step for step in steps if step not in lacking], [
        f'{step.name} is left out: this device has no {step.network} instructions.'
        for step in lacking
    ]


def compare(
    rivals: Mapping[Step, TimedDetector],
    report: Report,
    schedule: Schedule,
    notes: Sequence[str],
    how_to: Callable[[Step], Sequence[str]],
) -> None:
    """Times the steps in turns. Each timed pass also gives the detections that are scored.

    Args:
        rivals: STOCK, ACCELERATED and any others.
        how_to: sentences, then the Python that gives a user's model a step.
    """

    def write() -> None:
        timed = zip(rivals.items(), put_table(list(rivals.values()), report, []), strict=True)
        rows = {step: _row(step, rival, rivals[STOCK], times) for (step, rival), times in timed}
        best, sentences = recommend(rows, {step: rivals[step].series('ms') for step in rows})
        report.advice = [*sentences, *how_to(best)]
        title = 'From stock, step by step'
        report.put(Table('steps', title, _COLUMNS, list(rows.values()), [*_LEGEND, *notes]))

    measure(list(rivals.values()), report, schedule, write)


def _row(step: Step, rival: TimedDetector, stock: TimedDetector, times: Row) -> Row:
    row = dict(step=step.name, fps=times['fps'], ap=times.get('ap'), cause=step.cause)
    if step == STOCK:
        return row
    ratio, noise = speed_up(stock.series('ms'), rival.series('ms'))
    row.update(speed_up=ratio, speed_up_margin=finite(noise), **agreement_with(rival, stock))
    in_layers = stock.mean(*LAYERS) - rival.mean(*LAYERS)
    # Where a step changes nothing, a difference is noise and no one's gain.
    if step.layers:
        row['saved_by_torch_ms'] = in_layers
    if step.has_our_stages and stock.has_untimed_layers:
        row['saved_by_ours_ms'] = stock.mean(*OUR_STAGES) - rival.mean(*OUR_STAGES)
    elif step.has_our_stages:
        row['saved_by_ours_ms'] = stock.mean('ms') - rival.mean('ms') - in_layers
    return row


def agreement_with(rival: TimedDetector, stock: TimedDetector) -> Row:
    """In percent of all images' detections. Nothing if neither found any."""
    images = zip(rival.detections, stock.detections, strict=True)
    count = same = matched = 0.0
    for found, expected in (map(torch.from_numpy, pair) for pair in images):
        longer = max(len(found), len(expected))
        count += longer
        same += longer * agreement(found, expected)
        matched += 100 * shared_detections(found, expected)
    return dict(agreement=same / count, matched=matched / count) if count else {}


def recommend(
    rows: Mapping[Step, Row], times: Mapping[Step, Sequence[float]]
) -> tuple[Step, list[str]]:
    """The fastest of our steps that is about as accurate as `accelerate` alone, and why."""
    key, title, bound = 'ap', 'mAP', _MAX_AP_LOSS
    if rows[ACCELERATED]['ap'] is None:
        key, title, bound = 'matched', 'Matched %', _MAX_DISAGREEMENT
    best, sentences = ACCELERATED, []
    for step in (step for step in rows if step.network):
        loss = (rows[ACCELERATED].get(key) or 0) - (rows[step].get(key) or 0)
        ratio, noise = speed_up(times[best], times[step])
        if loss > bound:
            sentences.append(
                f'{step.name} loses {loss:.2f} points of {title} on these images, more than '
                f'{bound}. On few images that can be chance.'
            )
        elif ratio - 1 > noise:
            best = step
        elif ratio > 1:
            sentences.append(
                f'{step.name} is {ratio:.2f} times as fast as {best.name} here, but it takes more '
                'images (--max-iter) to tell that from noise.'
            )
    return best, [*sentences, f'The choice is {best.name}, {" ".join(_gain(rows[best]))}']


def _gain(row: Row) -> Iterator[str]:
    yield f"at {row['speed_up']:.2f} times stock's speed."
    if row['speed_up_margin'] is None or abs(row['speed_up'] - 1) <= row['speed_up_margin']:
        yield 'That is within the noise: give more images (--max-iter).'
    elif 'saved_by_torch_ms' in row:
        ours, layers = show(row['saved_by_ours_ms']), show(row['saved_by_torch_ms'])
        yield f'Our stages save {ours} ms an image, and the layers {layers} ms.'
