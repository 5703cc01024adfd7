"""A rescorer and final thresholds in Detectron2's detectors."""

from collections.abc import Iterator
from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN, GeneralizedRCNNWithTTA
from detectron2.modeling.meta_arch.dense_detector import DenseDetector
from torch import nn

from ...errors import InputError
from ...rescoring.final_scores import Classes
from ..final_scores import ScoredDetector, apply_step, scored_parts
from ..swap import Rank, mixin
from ..table import Part


@mixin('detectron2.final_scores', Rank.FINAL_SCORES)
class ScoredMixin(ScoredDetector):
    training: bool

    @staticmethod
    def classes_of(detector: Any) -> Classes:
        count = getattr(getattr(detector, 'roi_heads', detector), 'num_classes', None)
        return Classes(count, by_id=True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.run_scored(super().forward, *args, **kwargs)  # type: ignore[misc]

    def inference(self, batched_inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inference = super().inference  # type: ignore[misc]
        # Boxes that the caller gives are not the detector's own. PanopticFPN takes none.
        given = [*args, *kwargs.values()]
        if any(isinstance(value, list | tuple) for value in given):
            return inference(batched_inputs, *args, **kwargs)
        if any(value is not None and not value for value in given) and self.must_run_step():
            raise InputError(
                'With do_postprocess=False the detections may be one view of several, which a '
                'rescorer or thresholds must not change. Build a GeneralizedRCNNWithTTA and its '
                'model anew, and call mmdet_asap.accelerate on it. Otherwise leave '
                'do_postprocess on.'
            )
        return self.run_scored(inference, batched_inputs, *args, **kwargs)

    def run_scored(self, predict: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls `predict`, and runs the step on its results unless a caller will."""
        if self.training or not self.must_run_step():
            return predict(*args, **kwargs)
        if torch.jit.is_tracing():
            self.refuse_export()
        with self.deferring():
            results = predict(*args, **kwargs)
        return self.finish(results)

    def finish(self, results: Any) -> Any:
        for found in (result['instances'] for result in results):
            boxes, fields = found.pred_boxes.tensor, found.get_fields()
            apply_step(self.final_step(), fields, boxes, found.pred_classes, found.image_size)
        return results


@mixin('detectron2.merged_scores', Rank.FINAL_SCORES)
class MergedScoresMixin:
    """Makes a TTA model run its detector's step, after the merge."""

    def __call__(self: Any, batched_inputs: Any) -> Any:
        merge = super().__call__  # type: ignore[misc]
        if not isinstance(self.model, ScoredMixin):
            return merge(batched_inputs)
        return self.model.run_scored(merge, batched_inputs)


def detector_of(model: Any) -> Any:
    return model.model if isinstance(model, GeneralizedRCNNWithTTA) else None


def final_scores(model: Any) -> tuple[Any, type] | None:
    detector = detector_of(model) or model
    is_detector = isinstance(detector, GeneralizedRCNN | DenseDetector)
    return (detector, ScoredMixin) if is_detector else None


def final_scores_parts(model: nn.Module) -> Iterator[Part]:
    return scored_parts(model, detector_of, MergedScoresMixin)
