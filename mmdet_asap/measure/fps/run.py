"""Times configs as they are, and says which of their differences are real."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import torch

from mmdet_asap.measure import configs, detectors
from mmdet_asap.measure.choices import choose
from mmdet_asap.measure.fps.table import Schedule, measure, put_table
from mmdet_asap.measure.gamma import apply_gamma
from mmdet_asap.measure.inputs import Inputs
from mmdet_asap.measure.report import Report, progress, show
from mmdet_asap.measure.timed import OUR_STAGES, TimedDetector
from mmdet_asap.measure.timed_mmdet import timed
from mmdet_asap.measure.timing import within_noise

_DEFAULTS = (
    'greedy_faster_rcnn.py',
    'asap_faster_rcnn.py',
    'greedy_cascade_rcnn.py',
    'asap_cascade_rcnn.py',
    'retinanet.py',
)


@torch.no_grad()
def run(
    inputs: Inputs, report: Report, schedule: Schedule, *, gamma: float | None, fuse: bool
) -> None:
    loaded = []
    for choice in choose(inputs, _DEFAULTS):
        loaded.append(detectors.load(choice, inputs))
        report.protect(detectors.files_read(choice, loaded[-1].dataset))
    notes = [] if gamma is None else [apply_gamma(loaded, gamma)]
    for detector in loaded:
        notes += [f'{detector.name}: {note}' for note in configs.unmeasured(detector.cfg)]
        if fuse and configs.option(detector.cfg, 'network'):
            notes.append(
                f'{detector.name} needs no --fuse-conv-bn: its `network` folds batch norm.'
            )
        elif fuse:
            detectors.fold_batch_norm(detector)
    for note in notes:
        progress(note)
    rivals = [timed(d, inputs.device, configs.uses_autocast(d.cfg)) for d in loaded]
    weights = {rival: each.checkpoint for rival, each in zip(rivals, loaded, strict=True)}
    measure(
        rivals, report, schedule, lambda: put_table(rivals, report, [*notes, *_verdicts(weights)])
    )


def _verdicts(weights: Mapping[TimedDetector, str]) -> Iterator[str]:
    """Whether each difference is real. Rivals with the same weights also compare their stages."""
    for first, second in combinations(weights, 2):
        names = f'{second.name} against {first.name}'
        total = first.series('ms'), second.series('ms')
        if weights[first] == weights[second]:
            stages = [rival.series(*OUR_STAGES) for rival in (first, second)]
            share = 100 * sum(stages[0]) / sum(total[0])
            yield (
                f'{names}: the whole model takes {_change(*total)}; the stages between the layers '
                f"take {_change(*stages)}. They are {share:.1f}% of {first.name}'s time."
            )
        elif within_noise(*total):
            yield f'{names}: the whole model takes {_change(*total)}.'


def _change(before: Sequence[float], after: Sequence[float]) -> str:
    ms = statistics.fmean(after) - statistics.fmean(before)
    noise = ', which is within the noise' if within_noise(before, after) else ''
    return f'{show(abs(ms))} ms {"more" if ms > 0 else "less"}{noise}'
