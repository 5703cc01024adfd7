"""A detector's rescorer, final thresholds and sorting, in a form that can be traced."""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..hosts.final_scores import ScoredDetector
from ..rescoring.batches import Batch
from ..rescoring.final_scores import Classes, FinalScores
from ..stages import Detections


def _step_of(model: nn.Module) -> FinalScores:
    return model.final_step() if isinstance(model, ScoredDetector) else FinalScores(Classes(None))


class PaddedFinalScores(nn.Module):
    """A model's `FinalScores`, for a padded batch of `limit` rows. No shape depends on a value."""

    def __init__(self, model: nn.Module, limit: int | None) -> None:
        super().__init__()
        step = _step_of(model)
        self.acts, self.sort = step.acts, step.sorts
        self.score_thr: Any = None
        self.network = step.rescorer.network if step.rescorer and step.rescores else None
        if self.network is None:
            return
        if 'padded_logits' not in vars(kind := type(self.network)):
            raise InputError(f'{kind.__name__} cannot be exported. Give it a padded_logits method.')
        if not limit:
            raise InputError(
                'A rescorer cannot be exported behind a head that has no max_per_img. Set one if '
                'the head reads it, or leave the rescorer out.'
            )

    def match_classes(self, model: nn.Module) -> None:
        """Reads the thresholds and the rescorer's classes. Call it once the model has its names."""
        step = _step_of(model)
        self.score_thr = step.thresholds_by_label()
        if self.network is not None:
            self.own_labels = torch.tensor(step.rescorer_labels())

    def rescored(self, found: Detections, sizes: Tensor) -> Detections:
        """Gives the detections new scores. `sizes` are the original (B, 2) widths and heights."""
        assert self.network is not None
        low, high = found.boxes.chunk(2, dim=2)
        boxes = torch.cat([low, (high - low).clamp(min=0)], 2) / sizes.repeat(1, 2)[:, None]
        labels = self.own_labels[found.labels.clamp(min=0)]
        # Attention over an image without detections would give NaN, so it gets a padded row.
        counts = found.counts.clamp(min=1)
        real = torch.arange(labels.shape[1]) < counts[:, None]
        batch = Batch(boxes, found.scores.clamp(0, 1), labels, counts, sizes)
        scores = self.network.padded_logits(batch, real).sigmoid().mean(2)
        return found._replace(scores=torch.where(found.labels >= 0, scores, 0))

    def kept(self, found: Detections, *masks: Tensor) -> tuple[Tensor, ...]:
        """Moves the rows that pass their threshold to the front, sorts them, and pads the rest."""
        if not self.sort and self.score_thr is None:
            return *found, *masks
        boxes, scores, labels, counts = found
        rows = torch.arange(scores.shape[1])
        kept = rows < counts[:, None]
        if self.score_thr is not None:
            floors = torch.tensor(self.score_thr, dtype=torch.float32)
            kept = kept & (scores > (floors[labels.clamp(min=0)] if floors.ndim else floors))
        # ONNX has no stable sort, so each row gets a key of its own.
        places = rows.float()
        if self.sort:
            own, other = scores[:, :, None], scores[:, None]
            places = ((other > own) | ((other == own) & (rows < rows[:, None]))).float().sum(2)
        order = torch.where(kept, places, float(1 << 24)).argsort(1)
        counts = kept.long().sum(1).to(counts.dtype)
        real, images = rows < counts[:, None], torch.arange(scores.shape[0])[:, None]
        return (
            torch.where(real[:, :, None], boxes[images, order], 0),
            torch.where(real, scores[images, order], 0),
            torch.where(real, labels[images, order], -1),
            counts,
            *(own[images, order] for own in masks),
        )
