"""What the hosts' back ends share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ...hosts import unwrapped
from ...hosts.final_scores import is_scored, without_wrappers
from ...hosts.rle import as_rle, rle_masks
from ..found import Found, PictureError, size_of
from ..masks import fit_masks

Prediction = tuple[Tensor, Tensor, Tensor, Any]  # boxes, scores, labels, and masks or None

_THINNEST = 200  # The hosts' resizing rounds a much thinner picture's side to 0.


class LiveModel(ABC):
    """Runs pictures one by one, so that none is padded to another's size."""

    def __init__(self, source: Any, device: Any) -> None:
        self.source, self.model = source, without_wrappers(unwrapped(source))
        self.prepare()
        self.classes = self.own_classes()
        if device is not None:
            self.model.to(check_device(device))
        self.model.eval()

    @abstractmethod
    def prepare(self) -> None:
        """Refuses a model that cannot run on a picture alone, and builds what all calls share."""

    @abstractmethod
    def own_classes(self) -> list[str]:
        """The name of each label, or else its number. Empty if their count cannot be told."""

    @abstractmethod
    def predict(self, picture: np.ndarray) -> Prediction:
        """Runs the model on a BGR picture, which it must not change."""

    @property
    def final_score_thr(self) -> float | Sequence[float] | None:
        return self.model.final_step().thresholds_by_label() if is_scored(self.model) else None

    def __call__(self, pictures: Sequence[np.ndarray], rle: bool = False) -> list[Found]:
        if self.model.training:
            raise InputError('The model is in training mode again. Call its eval() first.')
        with torch.no_grad(), rle_masks(self.model) if rle else nullcontext():
            return [self._detect(picture, rle) for picture in pictures]

    def _detect(self, picture: np.ndarray, rle: bool) -> Found:
        size = size_of(picture)
        if max(size) > _THINNEST * min(size):
            raise PictureError(
                f'{size[1]} x {size[0]} pixels are over {_THINNEST} times as long as wide. Cut the '
                'picture into tiles, or leave it out.'
            )
        boxes, scores, labels, masks = self.predict(picture)
        if masks is not None:
            masks = fit_masks(as_rle(masks) if rle else _pixels(masks), size)
        numbers = boxes.float(), scores.float(), labels.long()
        return Found._make([*(own.cpu().numpy() for own in numbers), masks])


def _pixels(masks: Tensor) -> np.ndarray:
    """(K, height, width) bool, also from torchvision's (K, 1, height, width) probabilities."""
    masks = masks if masks.dtype == torch.bool else masks > 0.5
    return masks.reshape(len(masks), *masks.shape[-2:]).cpu().numpy()


def check_device(name: Any) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"The device {name!r} cannot be used ({cause}). Try 'cpu'.") from error


def names_or_numbers(names: Sequence[Any] | None, count: int | None) -> list[str]:
    """`names` if they fit a detector of `count` classes, or else the labels' numbers."""
    if names and count in (None, len(names)):
        return [str(name) for name in names]
    return [str(label) for label in range(count or 0)]
