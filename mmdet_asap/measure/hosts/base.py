"""What the benchmark asks of a host."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mmdet_asap.coco.entries import Id
from mmdet_asap.errors import InputError
from mmdet_asap.measure.timing import Call

Method = tuple[Any, str, str]  # as in `TimedDetector.methods`


class BaseSubject(ABC):
    """A stock detector with its weights. The methods take it, or an accelerated copy of it."""

    model: nn.Module
    files: list[str]  # that it was made from

    @abstractmethod
    def load(self, model: Any, picture: Path, device: torch.device) -> Call:
        """Reads the picture, and returns the call that detects in it."""

    @abstractmethod
    def read(self, results: Any) -> np.ndarray:
        """That call's result, as (K, 6) boxes, scores and labels."""

    @abstractmethod
    def methods(self, model: Any) -> Iterator[Method]:
        """What to time. A part falls back to stock if a method that it bypasses is timed."""

    @abstractmethod
    def labels(self, categories: Collection[Id]) -> dict[Id, int] | None:
        """The label of each category. None if the detector has other classes, or none."""


def as_rows(boxes: Tensor, scores: Tensor, labels: Tensor) -> np.ndarray:
    return torch.column_stack([boxes.float(), scores.float(), labels.float()]).cpu().numpy()


def members(part: nn.Module) -> list[nn.Module]:
    """A cascade has a head for each stage."""
    return list(part) if isinstance(part, nn.ModuleList) else [part]


def local_file(source: str) -> str:
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f'Checkpoint {source} is not a file. Give a local one with --checkpoint.')
    return str(path)
