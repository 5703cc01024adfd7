"""What a rescorer does inside a detector, whatever the detector's framework."""

import numpy as np
import torch
from torch import Tensor

from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath
from mmdet_asap.rescoring.batches import make_batch
from mmdet_asap.rescoring.rescorer import Rescorer


class Attached:
    labels: np.ndarray  # the rescorer's label for each of the detector's, or -1 for no class

    def __init__(self, path: StrPath) -> None:
        self.path, self.rescorer = path, Rescorer.load(path)

    def new_scores(
        self, boxes: np.ndarray, own_scores: Tensor, own_labels: Tensor, size: np.ndarray
    ) -> Tensor:
        """Of one image's (K, 4) corners, in the pixels of its original (width, height)."""
        scores, labels = own_scores.detach().cpu().double().numpy().copy(), own_labels.cpu().numpy()
        rows = np.flatnonzero(np.isfinite(scores) & np.isfinite(boxes).all(1))
        if len(rows) and labels[rows].max() >= len(self.labels):
            raise self.other_classes(f'predicts label {labels[rows].max()}')
        rows = rows[self.labels[labels[rows]] >= 0]
        if not len(rows):
            return own_scores
        rows = rows[np.argsort(-scores[rows], kind='stable')]
        boxes, counts = boxes[rows], np.array([len(rows)])
        boxes[:, 2:] -= boxes[:, :2]
        batch = make_batch(boxes, scores[rows], self.labels[labels[rows]], counts, size[None])
        scores[rows] = self.rescorer.score_batch(batch)
        # Half precision would tie many of the new scores.
        return torch.from_numpy(scores).float().to(own_scores.device)

    def label_map(self, num_classes: int | None) -> np.ndarray:
        """The rescorer's labels of all its classes, or of those that its detector reported."""
        categories, detected = self.rescorer.categories, self.rescorer.detected
        if num_classes in (None, len(categories)):
            return np.arange(len(categories))
        if num_classes == len(detected):
            return np.flatnonzero([key in detected for key in categories])
        raise self.other_classes(f'has {num_classes} classes')

    def other_classes(self, fact: str) -> InputError:
        names = list(self.rescorer.categories.values())
        shown = ', '.join(names[:3]) + (' ...' if len(names) > 3 else '')
        return InputError(
            f'The detector {fact}, but {self.path} was made for {len(names)} other classes '
            f"({shown}). Train a rescorer on this detector's results and categories."
        )
