"""What happens to a detector's final scores, whatever its framework: new ones, then thresholds."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath
from mmdet_asap.log import log
from mmdet_asap.ops.by_class import Threshold, as_column, check_count, check_labels, read_threshold
from mmdet_asap.rescoring.batches import make_batch
from mmdet_asap.rescoring.rescorer import Rescorer


class Attached:
    # These three are there once it has a rescorer.
    path: StrPath
    rescorer: Rescorer
    labels: np.ndarray  # the rescorer's label for each of the detector's, or -1 for no class

    sort = False
    score_thr: Threshold | None = None
    first_label = 0  # that of the first threshold

    @property
    def rescores(self) -> bool:
        return hasattr(self, 'rescorer') and not self.rescorer.keep_scores

    @property
    def picks_rows(self) -> bool:
        return self.sort or self.score_thr is not None

    def count_classes(self, detector: Any) -> int | None:
        """None if that cannot be told."""
        raise NotImplementedError

    def match_labels(self, detector: Any) -> np.ndarray:
        """The value of `labels`."""
        return self.label_map(self.count_classes(detector))

    def set_rescorer(self, detector: Any, path: StrPath, sort: bool) -> None:
        self.path, self.rescorer, self.sort = path, Rescorer.load(path), sort
        self.labels = self.match_labels(detector)
        if self.rescorer.keep_scores:
            log(f'the rescorer {path} changes no score, as its validation showed no gain', True)
        else:
            order = 'are sorted by their new scores' if sort else 'keep their old order'
            log(f'rescoring with {path}: detections {order}')

    def set_thresholds(self, detector: Any, score_thr: Any) -> None:
        if score_thr is not None:
            score_thr = read_threshold('final_score_thr', score_thr)
            if (classes := self.count_classes(detector)) is not None:
                check_count('final_score_thr', score_thr, classes)
            which = "their class's threshold" if isinstance(score_thr, tuple) else score_thr
            log(f'keeping the detections whose final scores exceed {which}')
        self.score_thr = score_thr

    def rows(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Those of an image's detections that pass, in their order."""
        scores = scores.detach().float()
        rows = torch.arange(len(scores), device=scores.device)
        if isinstance(self.score_thr, tuple):
            floors = (-np.inf,) * self.first_label + self.score_thr
            check_labels('final_score_thr', floors, labels)
            rows = rows[scores > as_column(floors, scores)[labels.long()]]
        elif self.score_thr is not None:
            rows = rows[scores > self.score_thr]
        if self.sort:
            rows = rows[(-scores[rows]).argsort(stable=True)]  # which puts NaN last
        return rows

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
