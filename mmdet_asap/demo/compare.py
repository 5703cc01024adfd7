"""Run one demo detector, stock and fast, on the validation scenes."""

from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from mmdet.structures import DetDataSample

import mmdet_asap
from mmdet_asap.analysis.detectors import Detector, load
from mmdet_asap.analysis.inputs import Inputs, choose
from mmdet_asap.analysis.timed import TimedDetector, take_turns, warm_up
from mmdet_asap.analysis.timed_mmdet import timed
from mmdet_asap.hosts.mmdet.gamma import set_gamma

_SAMPLES = 2


@dataclass(frozen=True)
class Outcome:
    """What one model gave: COCO mAP in percent, median times an image, and the first results.

    The stage runs from the first head's raw maps to its boxes: the RPN's proposals, or a one-stage
    detector's detections.
    """

    ap: float
    stage_ms: float
    pooling_ms: float
    model_ms: float
    samples: list[DetDataSample]


@dataclass(frozen=True)
class Comparison:
    stock: Outcome
    fast: Outcome
    metainfo: dict[str, Any]


@torch.no_grad()
def compare(stock: str, fast: str, *, images: int, gamma: float | None = None) -> Comparison:
    """Evaluate and time two configs of `configs/demo` on the CPU. `gamma` goes to the second."""
    inputs = Inputs(
        [mmdet_asap.config(f'demo/{name}') for name in (stock, fast)], max_images=images
    )
    first, second = (load(choice, inputs) for choice in choose(inputs, ()))
    if gamma is not None:
        set_gamma(second.model, gamma)
    rivals = [timed(detector, inputs.device) for detector in (first, second)]
    warm_up(rivals, 1)
    for index in range(images):
        take_turns(rivals, index)
    plain, ours = map(_outcome, (first, second), rivals)
    return Comparison(plain, ours, first.dataset.metainfo)


def _outcome(detector: Detector, rival: TimedDetector) -> Outcome:
    assert rival.truth
    stage = 'proposals_ms' if 'proposals_ms' in rival.times[0] else 'final_nms_ms'
    stage_ms, pooling_ms, ms = (median(rival.series(key)) for key in (stage, 'pooling_ms', 'ms'))
    batches = map(detector.batch, range(min(_SAMPLES, detector.images)))
    samples = [detector.model.test_step(batch)[0] for batch in batches]
    ap = rival.truth.average_precision(rival.detections)['ap']
    return Outcome(ap, stage_ms, pooling_ms, ms, samples)
