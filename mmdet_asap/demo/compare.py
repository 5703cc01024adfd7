"""Run one demo detector on the validation scenes: stock and accelerated."""

from typing import Any, NamedTuple

import torch

import mmdet_asap
from mmdet_asap.analysis.choices import choose
from mmdet_asap.analysis.detectors import load_pair
from mmdet_asap.analysis.fps.compare import ACCELERATED, STOCK, Step
from mmdet_asap.analysis.inputs import Inputs
from mmdet_asap.analysis.timed import TimedDetector, take_turns, warm_up
from mmdet_asap.analysis.timed_mmdet import timed
from mmdet_asap.hosts.mmdet.gamma import set_gamma


class Comparison(NamedTuple):
    runs: dict[Step, TimedDetector]
    dataset: Any


@torch.no_grad()
def compare(config: str, *, images: int, gamma: float) -> Comparison:
    """Time a config of `configs/demo` on the CPU. `gamma` goes to the accelerated RPN."""
    inputs = Inputs([mmdet_asap.config(f'demo/{config}')], max_images=images)
    (choice,) = choose(inputs, ())
    stock, ours = load_pair(choice, inputs)
    set_gamma(ours.model, gamma)
    steps = {STOCK: stock, ACCELERATED: ours}
    rivals = [timed(detector, inputs.device) for detector in steps.values()]
    warm_up(rivals, 1)
    for index in range(images):
        take_turns(rivals, index)
    return Comparison(dict(zip(steps, rivals, strict=True)), stock.dataset)
