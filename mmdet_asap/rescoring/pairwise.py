"""The default rescorer: few weights and fixed features, so that a few thousand images train it.

Shapes: B images, D detections in all, C classes, T IoU thresholds.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmdet_asap.coco.matching import IOU_THRESHOLDS
from mmdet_asap.ops.arguments import check_fraction
from mmdet_asap.rescoring.base import RescoringNetwork, check_counts
from mmdet_asap.rescoring.batches import Batch
from mmdet_asap.rescoring.features import (
    NUM_OWN_FEATURES,
    NUM_PAIR_FEATURES,
    own_features,
    padded_pair_features,
    pair_features,
    score_logits,
)


class PairwiseRescorer(RescoringNetwork):
    """Corrects the old logit, once for each of AP's IoU thresholds.

    Output t is the chance that the detection's target reaches threshold t, so their mean is the
    share of AP's thresholds at which it is expected to be right.

    Args:
        dropout: the share of hidden units that a training step leaves out.
        class_dropout: the share of detections that it shows with no class and no class context.
    """

    def __init__(
        self,
        num_classes: int,
        hidden_size: int = 64,
        dropout: float = 0.2,
        class_dropout: float = 0.3,
    ) -> None:
        super().__init__()
        check_counts(num_classes=num_classes, hidden_size=hidden_size)
        dropout = check_fraction('dropout', dropout)
        self.class_dropout = check_fraction('class_dropout', class_dropout)
        self.encoder = nn.Linear(NUM_OWN_FEATURES + NUM_PAIR_FEATURES, hidden_size)
        # From zero, a class that training seldom shows is treated like any other.
        self.own_class = nn.Parameter(torch.zeros(num_classes, hidden_size))
        self.class_context = nn.Parameter(torch.zeros(num_classes, hidden_size))
        # The first scores rank as the old ones do, and are lower at the stricter thresholds.
        output = nn.Linear(hidden_size, len(IOU_THRESHOLDS))
        nn.init.zeros_(output.weight)
        output.bias.data = -torch.linspace(0, 2, len(IOU_THRESHOLDS)).square()
        self.correction = nn.Sequential(
            nn.SiLU(), nn.Dropout(dropout), nn.Linear(hidden_size, hidden_size), nn.SiLU(), output
        )

    def logits(self, batch: Batch) -> Tensor:
        return self._logits(batch, torch.repeat_interleave(batch.counts), pair_features(batch))

    def padded_logits(self, batch: Batch, real: Tensor) -> Tensor:
        flat = Batch._make([*(part.flatten(0, 1) for part in batch[:3]), *batch[3:]])
        images = torch.arange(real.shape[0], device=real.device)[:, None].expand_as(real).flatten()
        return self._logits(flat, images, padded_pair_features(flat, real)).unflatten(0, real.shape)

    def _logits(self, batch: Batch, images: Tensor, pairs: Tensor) -> Tensor:
        hidden = self.encoder(torch.cat([own_features(batch, images), pairs], dim=1))
        context = self._best_scores(batch, images) @ self.class_context
        classes = F.embedding(batch.labels, self.own_class) + F.embedding(images, context)
        if self.training:
            classes = classes * (torch.rand_like(classes[:, :1]) >= self.class_dropout)
        # Detectors are surer of an object than its box deserves.
        return 0.7 * score_logits(batch.scores)[:, None] + self.correction(hidden + classes)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        reached = (targets[:, None] >= targets.new_tensor(IOU_THRESHOLDS)).to(logits.dtype)
        return F.binary_cross_entropy_with_logits(logits, reached, reduction='none').mean(1)

    def _best_scores(self, batch: Batch, images: Tensor) -> Tensor:
        """(B, C): the best score of each class in each image."""
        shape = batch.counts.shape[0], len(self.own_class)
        best, cells = batch.scores.new_zeros(shape).flatten(), images * shape[1] + batch.labels
        return best.scatter_reduce(0, cells, batch.scores, 'amax').view(shape)
