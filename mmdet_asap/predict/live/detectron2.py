"""Detectron2's `DefaultPredictor` as a back end."""

import numpy as np

from ...errors import InputError
from ...hosts import unwrapped
from ...hosts.detectron2.final_scores import ScoredMixin
from .base import LiveModel, Prediction, names_or_numbers


class Model(LiveModel):
    def prepare(self) -> None:
        if unwrapped(self.source) is self.source:
            raise InputError(
                'A Detectron2 model does not know how to resize a picture. Give its '
                'DefaultPredictor.'
            )

    def own_classes(self) -> list[str]:
        names = getattr(self.source, 'metadata', {}).get('thing_classes')
        return names_or_numbers(names, ScoredMixin.classes_of(self.model).labels)

    def predict(self, picture: np.ndarray) -> Prediction:
        found = self.source(picture).get('instances')
        if found is None or found.pred_boxes.tensor.shape[1] != 4:
            raise InputError('This model predicts no upright boxes. Call its predictor directly.')
        masks = found.get_fields().get('pred_masks')
        return found.pred_boxes.tensor, found.scores, found.pred_classes, masks
