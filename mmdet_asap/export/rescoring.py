"""A detector's rescorer and final thresholds as parts of its graph."""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..hosts.final_scores import ScoredDetector
from ..rescoring.batches import Batch
from ..rescoring.final_scores import FinalScores
from ..stages import Detections


class PaddedRescorer(nn.Module):
    def __init__(self, network: Any, labels: Any) -> None:
        super().__init__()
        self.network, self.own_labels = network, torch.tensor(labels)

    @classmethod
    def of(cls, model: Any, limit: int | None) -> 'PaddedRescorer | None':
        """Returns None if the model keeps its own scores."""
        step = model.final_step() if isinstance(model, ScoredDetector) else None
        if not (step and step.rescorer and step.rescores):
            return None
        network = step.rescorer.network
        if 'padded_logits' not in vars(type(network)):
            raise InputError(
                f'{type(network).__name__} cannot be exported. Give it a padded_logits method.'
            )
        if not limit:
            raise InputError(
                'A rescorer cannot be exported behind a head that has no max_per_img. Set one if '
                'the head reads it, or leave the rescorer out.'
            )
        return cls(network, step.labels())

    def forward(self, found: Detections, sizes: Tensor) -> Tensor:
        """Returns (B, K) new scores. `sizes` are the original (B, 2) widths and heights."""
        low, high = found.boxes.chunk(2, dim=2)
        boxes = torch.cat([low, (high - low).clamp(min=0)], 2) / sizes.repeat(1, 2)[:, None]
        labels = self.own_labels[found.labels.clamp(min=0)]
        real = torch.arange(labels.shape[1]) < found.counts[:, None]
        batch = Batch(boxes, found.scores.clamp(0, 1), labels, found.counts, sizes)
        scores = self.network.padded_logits(batch, real).sigmoid().mean(2)
        return torch.where(real, scores, 0)


class PaddedRows:
    """The thresholds and the sorting of `FinalScores`, for a padded batch."""

    def __init__(self, step: FinalScores) -> None:
        self.sort, self.score_thr = step.sorts, step.floors()

    @classmethod
    def of(cls, model: Any) -> 'PaddedRows | None':
        step = model.final_step() if isinstance(model, ScoredDetector) else None
        return cls(step) if step and (step.sorts or step.thresholds is not None) else None

    def pick(self, found: Detections, *masks: Tensor) -> tuple[Tensor, ...]:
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
