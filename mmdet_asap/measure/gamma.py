"""Reads the gamma of built detectors, and decides which of them --gamma is for."""

from collections.abc import Sequence
from typing import Any

from mmdet_asap.hosts.mmdet.rpn import RPNMixin, build_method, needs_our_stage, set_gamma
from mmdet_asap.measure.detectors import Detector
from mmdet_asap.stages import ASAPNMS


def gamma_of(model: Any) -> float | None:
    """The gamma of its test-time proposals, if they have one."""
    for nms in _proposal_nms(model):
        if needs_our_stage(nms) and type(method := build_method(nms)) is ASAPNMS:
            return method.gamma
    return None


def apply_gamma(detectors: Sequence[Detector], gamma: float) -> str:
    """Gives it to the detectors that have one or, if none has, to those with our exact NMS.

    Returns a sentence that says which took it.
    """
    chosen = [each for each in detectors if gamma_of(each.model) is not None]
    for detector in chosen or detectors:
        if chosen or not any(map(needs_our_stage, _proposal_nms(detector.model))):
            set_gamma(detector.model, gamma)
    names = ', '.join(each.name for each in detectors if gamma_of(each.model) == gamma)
    if not names:
        return (
            f'--gamma {gamma:g} has no effect: no RPN head here can use ASAP-NMS. '
            'Give an accelerated two-stage config, such as asap_faster_rcnn.py.'
        )
    return f'--gamma {gamma:g} applies to {names}.'


def _proposal_nms(model: Any) -> list[Any]:
    """The `nms` sections of the RPN heads that run our stage."""
    heads = (part for part in model.modules() if isinstance(part, RPNMixin))
    return [head.test_cfg['nms'] for head in heads if head.test_cfg]
