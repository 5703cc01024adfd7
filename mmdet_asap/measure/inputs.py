"""The benchmark's inputs, for a detector of any framework."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Inputs:
    """What the command line says about the models and the data."""

    configs: Sequence[str] = ()
    checkpoints: Sequence[str] = ()
    data_root: str | None = None
    image_folder: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    device: torch.device = torch.device('cpu')
    max_images: int = 100
    annotations: str | None = None  # of `image_folder`
    loaded: list[Any] = field(default_factory=list)  # the configs so far, to explain an error
