"""Whole detectors of any framework, run in turns on images and timed stage by stage."""

import copy
import math
import statistics
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from mmdet_asap.hosts.rle import as_rle
from mmdet_asap.measure.report import Column, Report, Row, progress
from mmdet_asap.measure.scoring import Detections, GroundTruth, shares
from mmdet_asap.measure.timing import Call, speed_up, time_call

# These add up to 'ms'.
STAGES = {
    'backbone_ms': 'Backbone',
    'convolutions_ms': 'RPN or dense convs',
    'proposals_ms': 'Proposals',
    'pooling_ms': 'RoI pooling',
    'roi_layers_ms': 'RoI layers',
    'final_nms_ms': 'Final NMS',
    'masks_ms': 'Masks',
    'rest_ms': 'Other',
}
LAYERS = ('backbone_ms', 'convolutions_ms', 'roi_layers_ms')
OUR_STAGES = ('proposals_ms', 'pooling_ms', 'final_nms_ms', 'masks_ms')
COLUMNS = (  # of `Subject.row`
    Column('fps', 'FPS'),
    Column('ms', 'ms'),
    Column('speed_up', 'Speed-up', 2),
    Column('speed_up_margin', '+/-', 2),
    Column('ap', 'mAP', 2),
    Column('mask_ap', 'Mask mAP', 2),
    Column('agreement', 'Same %', 1),
    Column('matched', 'Matched %', 1),
)
_SAVE_INTERVAL = 300  # seconds

Times = dict[str, float]
Method = tuple[Any, str, str]  # an object, its method, and a key of STAGES or 'roi_head_ms'
Own = TypeVar('Own', bound='Subject')


@dataclass(frozen=True)
class Inputs:
    """What the command line says about the models, the data and the length of a run."""

    configs: Sequence[str] = ()
    checkpoints: Sequence[str] = ()
    data_root: str | None = None
    image_folder: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    device: torch.device = torch.device('cpu')
    max_images: int = 100
    rounds: int = 1
    warm_up: int = 1
    log_interval: int = 50
    loaded: list[Any] = field(default_factory=list)  # the configs so far, to explain an error


class Subject(ABC):
    """A detector to measure. It keeps its times and its detections for each finished image."""

    images = 0
    truth: GroundTruth | None = None  # None for a model without classes, such as an RPN
    has_untimed_layers = False  # such as a transformer's, which then count as 'Other'

    def __init__(self, name: str, model: Any, device: torch.device) -> None:
        self.name, self.model, self.device = name, model, device
        self.times: dict[int, Times] = {}
        self.results: dict[int, Detections] = {}

    @abstractmethod
    def load(self, index: int) -> Call:
        """Reads an image, and returns the call that detects in it."""

    @abstractmethod
    def read(self, output: Any) -> Detections:
        """Converts that call's output."""

    def methods(self) -> Iterable[Method]:
        """What to time. A part falls back to stock if a method that it bypasses is timed."""
        return ()

    @property
    def gamma(self) -> float | None:
        """That of its proposals, if they use ASAP-NMS."""
        return None

    def copy(self: Own, name: str, model: Any = None) -> Own:
        """A subject on the same images, with this model or else a copy of its own."""
        twin = copy.copy(self)
        Subject.__init__(
            twin, name, copy.deepcopy(self.model) if model is None else model, self.device
        )
        return twin

    @torch.no_grad()
    def run(self, index: int) -> tuple[Times, Detections]:
        predict, inside = self.load(index), ['caller']
        times: Times = defaultdict(float)

        def timed(stage: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            inside.append(stage)
            result, ms = time_call(partial(method, *args, **kwargs), self.device)
            times[inside.pop()] += ms
            times[inside[-1]] -= ms  # A stage's time leaves out the stages within it.
            return result

        with ExitStack() as stack:
            for owner, method, stage in self.methods():
                stack.enter_context(intercept(owner, method, partial(timed, stage)))
            output = timed('other_ms', predict)
        times['ms'] = -times.pop('caller')
        times['rest_ms'] = times['other_ms'] + times.get('roi_head_ms', 0)
        if 'roi_head_ms' in times:  # The whole head, but for its final NMS.
            parts = ('pooling_ms', 'roi_layers_ms', 'masks_ms')
            times['roi_head_ms'] += sum(times.get(stage, 0) for stage in parts)
        return dict(times), self.read(output)

    def series(self, *stages: str) -> list[float]:
        """Each image's time in these stages."""
        return [sum(image.get(stage, 0) for stage in stages) for image in self.times.values()]

    def mean(self, *stages: str) -> float:
        return statistics.fmean(self.series(*stages))

    def row(self, stock: 'Subject | None' = None) -> Row:
        """Its speed and AP and, if it is not `stock`, its speed-up and agreement with that."""
        row: Row = dict(fps=1000 / self.mean('ms'), ms=self.mean('ms'))
        if self.truth:
            row |= self.truth.average_precision(self.results)
        if stock not in (None, self):
            row['speed_up'], row['speed_up_margin'] = speed_up(
                stock.series('ms'), self.series('ms')
            )
            row |= shares(self.results, stock.results)
        return row


def detections(boxes: Any, scores: Any, labels: Any, masks: Any = None) -> Detections:
    """Packs one image's tensors or arrays."""
    columns = [torch.as_tensor(column).float() for column in (boxes, scores, labels)]
    rows = torch.column_stack(columns).cpu().numpy()
    return Detections(rows, None if masks is None else as_rle(masks))


def members(part: Any) -> list[Any]:
    """The heads of a cascade's stages, or the one head of another model."""
    return list(part) if isinstance(part, nn.ModuleList) else [part]


@contextmanager
def intercept(owner: Any, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Sends this object's calls of `method` to `wrapper(method, ...)`, if it has such a method."""
    if not hasattr(owner, method):
        yield
        return
    own = vars(owner).get(method)
    setattr(owner, method, partial(wrapper, getattr(owner, method)))
    try:
        yield
    finally:
        if own is None:
            delattr(owner, method)
        else:
            setattr(owner, method, own)


def take_turns(subjects: Sequence[Subject], index: int, rounds: int = 1) -> None:
    """Runs each subject on one image. An interrupt leaves all of them without it."""
    runs = defaultdict(list)
    # Each goes first in turn: the first pays for a new image size.
    for first in range(index, index + rounds):
        for turn in range(first, first + len(subjects)):
            subject = subjects[turn % len(subjects)]
            runs[subject].append(subject.run(index))
    try:
        for subject, own in runs.items():
            times, found = zip(*own, strict=True)
            subject.times[index] = {
                k: statistics.fmean(t.get(k, 0) for t in times) for k in times[0]
            }
            subject.results[index] = found[0]
    except KeyboardInterrupt:
        for subject in subjects:
            subject.times.pop(index, None), subject.results.pop(index, None)
        raise


def measure(subjects: Sequence[Subject], inputs: Inputs, report: Report, write: Call) -> None:
    """Runs the subjects on their images. `write` reports the finished ones, however it ends."""
    if inputs.warm_up:
        progress('Warming up')
    for subject in subjects:
        for index in range(inputs.warm_up):
            subject.run(index % subject.images)
    step = partial(take_turns, subjects, rounds=inputs.rounds)
    over_images(min(own.images for own in subjects), step, inputs, report, write)


def over_images(
    count: int, step: Callable[[int], None], inputs: Inputs, report: Report, write: Call
) -> None:
    """Runs `step` on each image, and `write` at the end, however that comes.

    It also writes now and then, for a run that is killed outright.
    """
    start, done = time.monotonic(), 0
    due, logged = start + _SAVE_INTERVAL, -math.inf
    try:
        while done < count:
            step(done)
            now, done = time.monotonic(), done + 1
            report.environment['images'] = str(done)
            if done % inputs.log_interval == 0 or done == count or now > logged + 15:
                progress(
                    f'Image {done} of {count}, {(now - start) / done * (count - done):.0f} s left'
                )
                logged = now
            if now > due and done < count:
                write()
                due = time.monotonic() + max(_SAVE_INTERVAL, 20 * (time.monotonic() - now))
    finally:
        if done:
            write()
