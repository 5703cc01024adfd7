"""`benchmark fps --compare` for a Detectron2 config or a torchvision model."""

import copy
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import mmdet_asap
from mmdet_asap.coco.annotations import AnnotationFile
from mmdet_asap.errors import InputError
from mmdet_asap.hosts.conventions import ProposalsMixin
from mmdet_asap.measure import machine, pictures
from mmdet_asap.measure.accuracy import GroundTruth
from mmdet_asap.measure.fps.compare import ACCELERATED, STOCK, Step, compare, network_steps
from mmdet_asap.measure.fps.table import Schedule
from mmdet_asap.measure.hosts.base import BaseSubject
from mmdet_asap.measure.inputs import Inputs
from mmdet_asap.measure.report import Report, progress
from mmdet_asap.measure.timed import TimedDetector
from mmdet_asap.measure.timing import Call


@torch.no_grad()
def run(
    host: str,
    inputs: Inputs,
    report: Report,
    schedule: Schedule,
    *,
    gamma: float | None,
    networks: Sequence[str],
) -> None:
    (name,) = inputs.configs
    if len(inputs.checkpoints) > 1:
        raise InputError(f'Got {len(inputs.checkpoints)} checkpoints for {name}. Give one.')
    libraries = dict.fromkeys(['torch', 'torchvision', host])
    report.environment = {**machine.describe(inputs.device, libraries), 'config': name}
    subject = importlib.import_module(f'mmdet_asap.measure.hosts.{host}').Subject(
        name, next(iter(inputs.checkpoints), None), inputs.options
    )
    files, annotations = _pictures(inputs)
    report.protect(
        [*subject.files, *map(str, files), str(annotations.path) if annotations else None]
    )
    files = files[: inputs.max_images]
    truth, notes = _truth(subject, annotations, len(files))

    with_network, left_out = network_steps(networks, inputs.device)
    models = {STOCK: subject.model.to(inputs.device).eval()}
    for step in (ACCELERATED, *with_network):
        models[step] = mmdet_asap.accelerate(copy.deepcopy(subject.model), gamma, step.network)
    if gamma is not None and _gamma_of(models[ACCELERATED]) is None:
        notes.append(f'--gamma {gamma:g} has no effect: no RPN head here can use ASAP-NMS.')
        gamma = None
    notes += left_out
    for note in notes:
        progress(note)

    def timed(step: Step, model: Any) -> TimedDetector:
        def load(index: int) -> Call:
            try:
                return subject.load(model, files[index], inputs.device)
            except OSError as error:
                raise InputError(
                    f'Cannot read the image {files[index]}. Replace or remove it.'
                ) from error

        arguments = len(files), inputs.device, load, subject.read, list(subject.methods(model))
        return TimedDetector(step.name, *arguments, truth, gamma if step != STOCK else None)

    def how_to(step: Step) -> list[str]:
        options = dict(gamma=gamma, network=step.network).items()
        arguments = ['model', *(f'{key}={value!r}' for key, value in options if value is not None)]
        call = f'import mmdet_asap\nmmdet_asap.accelerate({", ".join(arguments)})'
        return ['Add this where the model is built:', call]

    rivals = {step: timed(step, model) for step, model in models.items()}
    compare(rivals, report, schedule, notes, how_to)


def _pictures(inputs: Inputs) -> tuple[list[Path], AnnotationFile | None]:
    if inputs.image_folder:
        folder, labels = Path(inputs.image_folder).expanduser(), inputs.annotations
    elif inputs.data_root:
        root = Path(inputs.data_root).expanduser()
        folder, labels = root / 'val2017', str(root / 'annotations/instances_val2017.json')
    else:
        raise InputError('No images were named. Give --data-root with COCO in it, or --images.')
    if not labels:
        return pictures.pictures_in(folder), None
    annotations = AnnotationFile(labels, boxes_only=True)
    return pictures.listed_pictures(annotations, folder, inputs.max_images), annotations


def _truth(
    subject: BaseSubject, annotations: AnnotationFile | None, count: int
) -> tuple[GroundTruth | None, list[str]]:
    """What scores the detections, and notes on it."""
    if annotations is None:
        return None, ['There is no mAP without --annotations.']
    labels = subject.labels(annotations.categories)
    if labels is None:
        return None, [
            f"There is no mAP: the detector's classes are not the {len(annotations.categories)} "
            f'categories of {annotations.path}.'
        ]
    return pictures.ground_truth(annotations, labels, count), list(annotations.notes)


def _gamma_of(model: torch.nn.Module) -> float | None:
    return next((m.asap_gamma for m in model.modules() if isinstance(m, ProposalsMixin)), None)
