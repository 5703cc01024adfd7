"""A rescorer and final thresholds in torchvision's detectors."""

from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.ssd import SSD

from ...errors import InputError
from ...rescoring.final_scores import Classes
from ..final_scores import ScoredDetector, apply_step
from ..final_scores import scored_parts as final_scores_parts
from ..swap import Rank, mixin, stock_class

__all__ = ['DETECTORS', 'ScoredMixin', 'final_scores', 'final_scores_parts']

DETECTORS = GeneralizedRCNN, RetinaNet, FCOS, SSD


@mixin('torchvision.final_scores', Rank.FINAL_SCORES)
class ScoredMixin(ScoredDetector):
    @staticmethod
    def classes_of(detector: Any) -> Classes:
        try:
            if hasattr(detector, 'roi_heads'):
                count, has_background = (
                    detector.roi_heads.box_predictor.cls_score.out_features,
                    True,
                )
            else:
                head = detector.head.classification_head
                has_background = hasattr(head, 'num_columns')  # SSD's
                count = head.num_columns if has_background else head.num_classes
        except AttributeError as error:
            raise InputError(
                f'Cannot tell how many classes this {stock_class(detector).__name__} has '
                f'({error}). Rescore its results file with `mmdet-asap rescore apply`.'
            ) from None
        return Classes(count, by_id=True, may_be_ids=True, has_background=has_background)

    def forward(self: Any, images: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        forward = super().forward  # type: ignore[misc]
        if self.training or not self.must_run_step():
            return forward(images, *args, **kwargs)
        if torch.jit.is_tracing():
            self.refuse_export()
        with self.deferring():
            results = forward(images, *args, **kwargs)
        return self.finish(results, images)

    def finish(self, results: Any, images: list[Tensor]) -> Any:
        for image, found in zip(images, results, strict=True):
            apply_step(self.final_step(), found, found['boxes'], found['labels'], image.shape[-2:])
        return results


def final_scores(model: Any) -> tuple[Any, type] | None:
    return (model, ScoredMixin) if isinstance(model, DETECTORS) else None
