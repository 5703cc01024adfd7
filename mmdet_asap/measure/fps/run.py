"""`benchmark fps` for MMDetection: several configs as they are, or the steps of one."""

import statistics
from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import combinations

from mmcv.cnn import fuse_conv_bn

from mmdet_asap.errors import InputError
from mmdet_asap.hosts.mmdet.rpn import needs_our_stage, set_gamma
from mmdet_asap.measure import configs
from mmdet_asap.measure.choices import choose
from mmdet_asap.measure.detectors import ConfigSubject, load_pair
from mmdet_asap.measure.fps.compare import ACCELERATED, FUSED, STOCK, Step, compare
from mmdet_asap.measure.fps.table import put_table
from mmdet_asap.measure.heads import proposal_nms
from mmdet_asap.measure.report import Report, progress, show
from mmdet_asap.measure.subjects import OUR_STAGES, Inputs, measure
from mmdet_asap.measure.timing import margin

_DEFAULTS = (
    'greedy_faster_rcnn.py',
    'asap_faster_rcnn.py',
    'greedy_cascade_rcnn.py',
    'asap_cascade_rcnn.py',
    'retinanet.py',
)


def run(inputs: Inputs, report: Report, args: Namespace) -> None:
    if args.compare:
        return _run_steps(inputs, report, args.gamma, args.networks)
    subjects = []
    for choice in choose(inputs, _DEFAULTS):
        subjects.append(ConfigSubject(choice, inputs))
        report.protect(subjects[-1].files())
    notes = [] if args.gamma is None else [apply_gamma(subjects, args.gamma)]
    for own in subjects:
        own.fp16 = configs.uses_autocast(own.cfg)
        notes += [f'{own.name}: {note}' for note in configs.unmeasured(own.cfg)]
        if args.fuse_conv_bn and configs.option(own.cfg, 'network'):
            notes.append(f'{own.name} needs no --fuse-conv-bn: its `network` folds batch norm.')
        elif args.fuse_conv_bn and (fault := _fold_batch_norm(own)):
            raise InputError(f'{own.name}: {fault}. Leave out --fuse-conv-bn.')
    for note in notes:
        progress(note)
    return measure(
        subjects,
        inputs,
        report,
        lambda: put_table(subjects, report, [*notes, *_verdicts(subjects)]),
    )


def _run_steps(inputs: Inputs, report: Report, gamma: float | None, networks: list[str]) -> None:
    (choice,) = choose(inputs, _DEFAULTS[:1])
    stock, ours = load_pair(choice, inputs)
    report.protect(ours.files())
    report.environment['config'] = choice.name
    notes = [] if gamma is None else [apply_gamma([ours], gamma)]
    notes += [*_differences(ours, gamma), *configs.unmeasured(choice.cfg, 'fp16')]
    steps = {STOCK: stock, FUSED: stock.copy(FUSED.name), ACCELERATED: ours}
    if fault := _fold_batch_norm(steps[FUSED]):
        del steps[FUSED]
        notes.append(f'{FUSED.name} is left out: {fault}.')

    def how_to(step: Step) -> list[str]:
        took_gamma = gamma is not None and gamma == ours.gamma
        options = dict(network=step.network, **({'gamma': gamma} if took_gamma else {}))
        return [
            '`mmdet-asap tune` also tries fewer proposals and exported files, which can be faster.',
            'Paste this at the end of the config, or into one that inherits it:',
            configs.config_lines(choice.cfg, options),
        ]

    compare(steps, networks, inputs, report, notes, how_to)


def apply_gamma(subjects: Sequence[ConfigSubject], gamma: float) -> str:
    """Gives it to the detectors that have one or, if none has, to those with our exact NMS.

    Returns a sentence that says which took it.
    """
    chosen = [own for own in subjects if own.gamma is not None]
    for subject in chosen or subjects:
        if chosen or not any(map(needs_our_stage, proposal_nms(subject.model))):
            set_gamma(subject.model, gamma)
    if names := ', '.join(own.name for own in subjects if own.gamma == gamma):
        return f'--gamma {gamma:g} applies to {names}.'
    return (
        f'--gamma {gamma:g} has no effect: no RPN head here can use ASAP-NMS. '
        'Give an accelerated two-stage config, such as asap_faster_rcnn.py.'
    )


def _fold_batch_norm(subject: ConfigSubject) -> str | None:
    """Returns the fault, if it fails."""
    try:
        fuse_conv_bn(subject.model)
    except (RuntimeError, TypeError) as error:  # It pairs the layers by their order alone.
        return f"mmcv's fuse_conv_bn fails on this model ({error})"
    return None


def _differences(ours: ConfigSubject, gamma: float | None) -> Iterator[str]:
    """What sets our steps apart from `accelerate` on the stock model."""
    if gamma is None and ours.gamma:
        yield f"Our steps keep the config's gamma, {ours.gamma:g}. --gamma 0 gives stock's NMS."
    if configs.option(ours.cfg, 'rescorer'):
        yield "Our steps keep the config's rescorer, which changes their mAP."
    if not any(map(configs.is_ours, ours.model.modules())):
        yield 'No head of this model can be accelerated, so that step runs stock code.'


def _verdicts(subjects: Sequence[ConfigSubject]) -> Iterator[str]:
    """Whether each difference is real. With the same weights, it also compares the stages."""
    for first, second in combinations(subjects, 2):
        change, is_noise = _change(first.series('ms'), second.series('ms'))
        verdict = f'{second.name} against {first.name}: the whole model takes {change}'
        if first.checkpoint == second.checkpoint:
            change, _ = _change(first.series(*OUR_STAGES), second.series(*OUR_STAGES))
            share = 100 * first.mean(*OUR_STAGES) / first.mean('ms')
            yield (
                f'{verdict}; the stages between the layers take {change}. '
                f"They are {share:.1f}% of {first.name}'s time."
            )
        elif is_noise:
            yield f'{verdict}.'


def _change(before: Sequence[float], after: Sequence[float]) -> tuple[str, bool]:
    changes = [b - a for a, b in zip(before, after, strict=True)]
    ms = statistics.fmean(changes)
    noise = ', which is within the noise' if abs(ms) <= margin(changes) else ''
    return f'{show(abs(ms))} ms {"more" if ms > 0 else "less"}{noise}', bool(noise)
