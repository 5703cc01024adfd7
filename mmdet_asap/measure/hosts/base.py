"""`benchmark fps --compare` for a Detectron2 config or a torchvision model."""

import importlib
from abc import abstractmethod
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path

import mmdet_asap
from mmdet_asap.coco.annotations import AnnotationFile
from mmdet_asap.coco.entries import Id
from mmdet_asap.errors import InputError
from mmdet_asap.hosts.conventions import ProposalsMixin
from mmdet_asap.measure import machine, pictures
from mmdet_asap.measure.fps.compare import ACCELERATED, STOCK, Step, compare
from mmdet_asap.measure.report import Report
from mmdet_asap.measure.subjects import Inputs, Subject
from mmdet_asap.measure.timing import Call


class HostSubject(Subject):
    """A detector with its weights, which runs on picture files."""

    sources: list[str]  # the files that it was made from
    pictures: list[Path]

    @abstractmethod
    def load_file(self, picture: Path) -> Call:
        """Reads the picture, and returns the call that detects in it."""

    @abstractmethod
    def labels(self, categories: Collection[Id]) -> dict[Id, int] | None:
        """The label of each category. None if the detector has other classes, or none."""

    def load(self, index: int) -> Call:
        try:
            return self.load_file(self.pictures[index])
        except OSError as error:
            raise InputError(
                f'Cannot read the image {self.pictures[index]}. Replace or remove it.'
            ) from error

    @property
    def gamma(self) -> float | None:
        heads = (part for part in self.model.modules() if isinstance(part, ProposalsMixin))
        return next((head.asap_gamma for head in heads), None)


def local_file(source: str) -> str:
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f'Checkpoint {source} is not a file. Give a local one with --checkpoint.')
    return str(path)


def run(inputs: Inputs, report: Report, args: Namespace) -> None:
    (name,) = inputs.configs
    if len(inputs.checkpoints) > 1:
        raise InputError(f'Got {len(inputs.checkpoints)} checkpoints for {name}. Give one.')
    libraries = dict.fromkeys(['torch', 'torchvision', args.host])
    report.environment = {**machine.describe(inputs.device, libraries), 'config': name}
    stock = importlib.import_module(f'mmdet_asap.measure.hosts.{args.host}').Subject(
        name, next(iter(inputs.checkpoints), None), inputs.options, inputs.device
    )
    stock.model.to(inputs.device).eval()
    notes = _attach_pictures(stock, inputs, args.annotations, report)
    ours = stock.copy(ACCELERATED.name)
    mmdet_asap.accelerate(ours.model, args.gamma)
    if args.gamma is not None and ours.gamma is None:
        notes.append(f'--gamma {args.gamma:g} has no effect: no RPN head here can use ASAP-NMS.')

    def how_to(step: Step) -> list[str]:
        options = dict(gamma=ours.gamma, network=step.network).items()
        arguments = ['model', *(f'{key}={value!r}' for key, value in options if value is not None)]
        call = f'import mmdet_asap\nmmdet_asap.accelerate({", ".join(arguments)})'
        return ['Add this where the model is built:', call]

    compare({STOCK: stock, ACCELERATED: ours}, args.networks, inputs, report, notes, how_to)


def _attach_pictures(
    subject: HostSubject, inputs: Inputs, labels: str | None, report: Report
) -> list[str]:
    """Gives the subject its pictures and their ground truth, and returns notes on that."""
    if inputs.image_folder:
        folder = Path(inputs.image_folder).expanduser()
    elif inputs.data_root:
        root = Path(inputs.data_root).expanduser()
        folder, labels = root / 'val2017', str(root / 'annotations/instances_val2017.json')
    else:
        raise InputError('No images were named. Give --data-root with COCO in it, or --images.')
    has_masks = any(stage == 'masks_ms' for *_, stage in subject.methods())
    file = AnnotationFile(labels, boxes_only=not has_masks) if labels else None
    if file:
        subject.pictures = pictures.listed_pictures(file, folder, inputs.max_images)
    else:
        subject.pictures = pictures.pictures_in(folder)
    report.protect([*subject.sources, *map(str, subject.pictures), labels])
    subject.images = min(len(subject.pictures), inputs.max_images)
    if file is None:
        return ['There is no mAP without --annotations.']
    if (numbers := subject.labels(file.categories)) is None:
        return [
            f"There is no mAP: the detector's classes are not the {len(file.categories)} "
            f'categories of {file.path}.'
        ]
    subject.truth = pictures.ground_truth(file, numbers, subject.images)
    return list(file.notes)
