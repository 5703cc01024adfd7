"""`benchmark fps --compare` for an MMDetection config: a model for each step, and its lines."""

from collections.abc import Iterator, Sequence

import torch

import mmdet_asap
from mmdet_asap.errors import InputError
from mmdet_asap.measure import configs, detectors
from mmdet_asap.measure.choices import choose
from mmdet_asap.measure.config_lines import config_lines
from mmdet_asap.measure.detectors import Detector
from mmdet_asap.measure.fps.compare import ACCELERATED, FUSED, STOCK, Step, compare, network_steps
from mmdet_asap.measure.fps.table import Schedule
from mmdet_asap.measure.gamma import apply_gamma, gamma_of
from mmdet_asap.measure.inputs import Inputs
from mmdet_asap.measure.report import Report, progress
from mmdet_asap.measure.timed_mmdet import timed


@torch.no_grad()
def run(
    inputs: Inputs,
    report: Report,
    schedule: Schedule,
    *,
    gamma: float | None,
    networks: Sequence[str],
) -> None:
    (choice,) = choose(inputs, ['greedy_faster_rcnn.py'])
    stock, ours = detectors.load_pair(choice, inputs)
    report.protect(detectors.files_read(choice, stock.dataset))
    report.environment['config'] = choice.name
    notes = [] if gamma is None else [apply_gamma([ours], gamma)]
    notes += [*_notes(ours, gamma), *configs.unmeasured(choice.cfg, 'fp16')]
    steps = {STOCK: stock, FUSED: stock.copy(FUSED.name), ACCELERATED: ours}
    with_network, left_out = network_steps(networks, inputs.device)
    for step in with_network:
        steps[step] = ours.copy(step.name)
        mmdet_asap.accelerate(steps[step].model, network=step.network)
    try:
        detectors.fold_batch_norm(steps[FUSED])
    except InputError as error:
        del steps[FUSED]
        notes.append(f"{FUSED.name} is left out: mmcv's fuse_conv_bn fails ({error.__cause__}).")
    notes += left_out
    for note in notes:
        progress(note)
    stock.name, ours.name = STOCK.name, ACCELERATED.name

    def how_to(step: Step) -> list[str]:
        took_gamma = gamma is not None and gamma == gamma_of(ours.model)
        options = dict(network=step.network, **({'gamma': gamma} if took_gamma else {}))
        where = 'Paste this at the end of the config, or into one that inherits it:'
        return [where, config_lines(choice.cfg, options)]

    rivals = {step: timed(detector, inputs.device) for step, detector in steps.items()}
    compare(rivals, report, schedule, notes, how_to)


def _notes(ours: Detector, gamma: float | None) -> Iterator[str]:
    """What sets our steps apart from `accelerate` on the stock model."""
    if gamma is None and (own := gamma_of(ours.model)):
        yield f"Our steps keep the config's gamma of {own:g}. --gamma 0 gives stock's proposals."
    if configs.option(ours.cfg, 'rescorer'):
        yield "Our steps keep the config's rescorer, which changes their mAP."
    if not any(map(configs.is_ours, ours.model.modules())):
        yield 'No head of this model can be accelerated, so that step runs stock code.'
