"""`accelerate` as a model type for configs."""

import os
from typing import Any

from mmdet.registry import MODELS
from torch import nn

from ..acceleration import accelerate
from ..errors import InputError


@MODELS.register_module()
def accelerated(
    base_type: str | type | None = None,
    gamma: float | None = None,
    rescorer: str | os.PathLike[str] | None = None,
    network: str | None = None,
    **arguments: Any,
) -> nn.Module:
    """A model type for configs: builds `base_type` from the other keys, and accelerates it.

    Args:
        gamma, network: as for `accelerate`.
        rescorer: a file from `mmdet-asap rescore train`, which then rescores the detections.
    """
    if base_type is None:
        raise InputError(
            "type='mmdet_asap.accelerated' needs the type that it replaces: add, for example, "
            "base_type='FasterRCNN'."
        )
    model = accelerate(MODELS.build({**arguments, 'type': base_type}), gamma, network)
    if rescorer is not None:
        from ..rescoring import attach_rescorer

        attach_rescorer(model, rescorer)
    return model
