"""Whole detectors of any framework, run in turns and timed stage by stage."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from mmdet_asap.measure.accuracy import GroundTruth
from mmdet_asap.measure.intercept import intercept
from mmdet_asap.measure.timing import Call, time_call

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

Times = dict[str, float]


@dataclass(eq=False)
class TimedDetector:
    """A detector, and for each finished image its detections and its milliseconds by stage."""

    name: str
    images: int
    device: torch.device
    load: Callable[[int], Call]  # reads an image, and returns the call that detects in it
    read: Callable[[Any], np.ndarray]  # that call's result, as (K, 6) boxes, scores and labels
    # An object, its method, and a key of STAGES or 'roi_head_ms' for a whole RoI head.
    methods: Sequence[tuple[Any, str, str]]
    truth: GroundTruth | None  # None for a model without classes, such as an RPN
    gamma: float | None = None
    has_untimed_layers: bool = False  # such as a transformer's, which then count as 'Other'
    times: list[Times] = field(default_factory=list)
    detections: list[np.ndarray] = field(default_factory=list)

    def run(self, index: int) -> tuple[Times, np.ndarray]:
        predict = self.load(index)
        times: Times = defaultdict(float)
        inside = ['caller']

        def timed(stage: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            inside.append(stage)
            result, ms = time_call(partial(method, *args, **kwargs), self.device)
            times[inside.pop()] += ms
            times[inside[-1]] -= ms  # A stage's time leaves out the stages within it.
            return result

        with ExitStack() as stack:
            for owner, method, stage in self.methods:
                stack.enter_context(intercept(owner, method, partial(timed, stage)))
            result = timed('other_ms', predict)
        times['ms'] = -times.pop('caller')
        times['rest_ms'] = times['other_ms'] + times.get('roi_head_ms', 0)
        if 'roi_head_ms' in times:  # The whole head, but for its final NMS.
            parts = ('pooling_ms', 'roi_layers_ms', 'masks_ms')
            times['roi_head_ms'] += sum(times.get(stage, 0) for stage in parts)
        return dict(times), self.read(result)

    def series(self, *stages: str) -> list[float]:
        """Each image's time in these stages."""
        return [sum(image.get(stage, 0) for stage in stages) for image in self.times]

    def mean(self, *stages: str) -> float:
        return statistics.fmean(self.series(*stages))


def warm_up(rivals: Sequence[TimedDetector], runs: int) -> None:
    for rival in rivals:
        for index in range(runs):
            rival.run(index % rival.images)


def take_turns(rivals: Sequence[TimedDetector], index: int, rounds: int = 1) -> None:
    """Runs each rival on one image. An interrupt leaves all of them without it."""
    runs: list[list[Any]] = [[] for _ in rivals]
    for number in range(rounds):
        # Each goes first in turn: the first pays for a new image size.
        for turn in range(index + number, index + number + len(rivals)):
            runs[turn % len(rivals)].append(rivals[turn % len(rivals)].run(index))
    try:
        for rival, own in zip(rivals, runs, strict=True):
            times, detections = zip(*own, strict=True)
            rival.times.append({k: statistics.fmean(t.get(k, 0) for t in times) for k in times[0]})
            rival.detections.append(detections[0])
    except KeyboardInterrupt:
        for rival in rivals:
            del rival.times[index:], rival.detections[index:]
        raise
