"""One of torchvision's detectors as a back end."""

import numpy as np
import torch

from ...errors import InputError
from ...hosts.torchvision.final_scores import DETECTORS, ScoredMixin
from .base import LiveModel, Prediction, names_or_numbers


class Model(LiveModel):
    def prepare(self) -> None:
        if not isinstance(self.model, DETECTORS):
            raise InputError(
                f'{type(self.model).__name__} is no detector. Give one of '
                'torchvision.models.detection.'
            )

    def own_classes(self) -> list[str]:
        try:
            count = ScoredMixin.classes_of(self.model).labels
        except InputError:  # a head of the user's own
            count = None
        return names_or_numbers(None, count)

    def predict(self, picture: np.ndarray) -> Prediction:
        weight = next(self.model.parameters())
        rgb = torch.from_numpy(picture.transpose(2, 0, 1)[::-1].copy())
        (found,) = self.source([rgb.to(weight.device).to(weight.dtype).div_(255)])
        return found['boxes'], found['scores'], found['labels'], found.get('masks')
