"""`accelerate` as a model type for configs."""

import os
from collections.abc import Sequence
from typing import Any

from mmdet.registry import MODELS
from torch import nn

from ..acceleration import accelerate
from ..errors import InputError
from ..rescoring.options import ScoreOptions


@MODELS.register_module()
def accelerated(
    base_type: str | type | None = None,
    gamma: float | None = None,
    rescorer: str | os.PathLike[str] | None = None,
    network: str | None = None,
    sort_rescored: bool = False,
    final_score_thr: float | Sequence[float] | None = None,
    **arguments: Any,
) -> nn.Module:
    """A model type for configs: builds `base_type` from the other keys, and accelerates it.

    Args:
        gamma, network: as for `accelerate`.
        rescorer: a file from `mmdet-asap rescore train`, which then rescores the detections.
        sort_rescored: puts the rescorer's best first.
        final_score_thr: one value, or one for each class, that the final scores must exceed.
    """
    if base_type is None:
        raise InputError(
            "type='mmdet_asap.accelerated' needs the type that it replaces: add, for example, "
            "base_type='FasterRCNN'."
        )
    if base_type in (accelerated, 'mmdet_asap.accelerated'):
        raise InputError(
            'This config inherits one that is already accelerated: leave out type and base_type.'
        )
    scores = ScoreOptions(rescorer, sort_rescored, final_score_thr)
    model = accelerate(MODELS.build({**arguments, 'type': base_type}), gamma, network)
    scores.apply(model)
    return model
