"""A rescorer and final thresholds in MMDetection's detectors and TTA models."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from mmdet.structures.bbox import get_box_tensor
from mmengine.model import BaseTTAModel
from torch import nn

from ...errors import InputError
from ...rescoring.final_scores import Classes, FinalScores
from ..final_scores import ScoredDetector, scored_parts, without_wrappers
from ..swap import Rank, mixin, stock_class
from ..table import Part, already_applied
from .settings import in_legacy_export
from .two_scale import TwoScaleMixin

_VIEW = (
    'A flipped view reached the rescorer or final_score_thr, which must follow the merge of the '
    "views. In the config, set tta_model = dict(type='mmdet_asap.accelerated', "
    "base_type='DetTTAModel', tta_cfg=dict(nms=dict(type='nms', iou_threshold=0.5), "
    'max_per_img=100)). On a built TTA model, call mmdet_asap.accelerate.'
)


@mixin('mmdet.final_scores', Rank.FINAL_SCORES)
class ScoredMixin(ScoredDetector):
    @staticmethod
    def classes_of(detector: Any) -> Classes:
        for head in ('bbox_head', 'mask_head', 'panoptic_head', 'rpn_head'):
            for name, module in detector.named_modules():
                if head in name.split('.') and hasattr(module, 'num_classes'):
                    return Classes(getattr(module, 'num_things_classes', module.num_classes))
        return Classes(None)

    def final_step(self) -> FinalScores:
        meta = getattr(self, 'dataset_meta', None) or {}
        return self.asap_final_scores.with_names(meta.get('classes') or ())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if in_legacy_export() and self.must_run_step():  # mmdeploy's forward skips `predict`
            self.refuse_export()
        return super().forward(*args, **kwargs)  # type: ignore[misc]

    def predict(self, batch_inputs: Any, batch_data_samples: Any, *args: Any, **kwargs: Any) -> Any:
        predict = super().predict  # type: ignore[misc]
        if not self.must_run_step():
            return predict(batch_inputs, batch_data_samples, *args, **kwargs)
        if torch.jit.is_tracing():
            self.refuse_export()
        if any(sample.get('flip') for sample in batch_data_samples):
            raise InputError(_VIEW)
        with self.deferring():
            samples = predict(batch_inputs, batch_data_samples, *args, **kwargs)
        return self.finish(samples, args[0] if args else kwargs.get('rescale', True))

    def finish(self, samples: Sequence[Any], is_rescaled: bool = True) -> Any:
        step = self.final_step()
        for sample in samples:
            if 'pred_instances' not in sample:
                raise InputError(
                    f'{stock_class(self).__name__} predicts no instances with scores. Leave out '
                    'the rescorer and final_score_thr.'
                )
            found = sample.pred_instances
            boxes, size = found.get('bboxes'), sample.get('ori_shape')
            if step.rescores:
                boxes = get_box_tensor(boxes).double()
                if not is_rescaled:
                    boxes = boxes / boxes.new_tensor(sample.scale_factor).repeat(2)
            found.scores, rows = step(boxes, found.scores, found.labels, size)
            if len(found):
                sample.pred_instances = found[rows]
        return samples


@mixin('mmdet.merged_scores', Rank.FINAL_SCORES)
class MergedScoresMixin:
    """Makes a TTA model run its detector's step, after the merge."""

    def test_step(self, data: Any) -> Any:
        detector, test_step = detector_of(self), super().test_step  # type: ignore[misc]
        if not (isinstance(detector, ScoredMixin) and detector.must_run_step()):
            return test_step(data)
        with detector.deferring():
            samples = test_step(data)
        return detector.finish(samples)


def detector_of(model: Any) -> Any:
    """Returns the detector of a TTA model, or None for any other module."""
    return without_wrappers(model.module) if isinstance(model, BaseTTAModel) else None


def final_scores(model: Any) -> tuple[Any, type] | None:
    detector = detector_of(model) or model
    if 'predict' in vars(detector):
        raise InputError(
            "This detector's predict was replaced on the instance, and would skip a rescorer or "
            'thresholds. Override it in a subclass.'
        )
    return (detector, ScoredMixin) if hasattr(detector, 'predict') else None


def final_scores_parts(model: nn.Module) -> Iterator[Part]:
    for path, module in model.named_modules():
        if isinstance(module, TwoScaleMixin):
            yield Part(path, module, 'two scales', [already_applied('two scales')])
    yield from scored_parts(model, detector_of, MergedScoresMixin)
