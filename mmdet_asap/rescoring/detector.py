"""Runs a rescorer, and thresholds on the final scores, inside a detector.

The rescorer is no submodule, so the detector's checkpoints, optimiser, dtype and device never
reach it. Plain objects stand in for the two methods, since closures neither copy nor pickle.
"""

import copy
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
from torch import nn

from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath
from mmdet_asap.lineage import unwrapped
from mmdet_asap.rescoring.attached import Attached
from mmdet_asap.rescoring.hooks import change_hook
from mmdet_asap.rescoring.views import Readers, Results

Model = TypeVar('Model')

_before_merge = ContextVar('before_merge', default=False)


def attach_rescorer(detector: Model, path: StrPath, sort: bool = False) -> Model:
    """Make `detector` predict the scores of the rescorer at `path`, in place of any earlier one.

    With `sort`, the best new scores come first. Without it, detections keep their old order.
    A TTA model, given here or built around the detector later, rescores once, after its merge.
    """
    _change(detector, 'the rescorer', lambda own, model: own.set_rescorer(model, path, sort))
    return detector


def attach_thresholds(detector: Model, score_thr: float | Sequence[float] | None) -> Model:
    """Make `detector` drop the detections whose final scores do not exceed `score_thr`.

    That is one value, one for each class, or None to drop nothing again. It acts after any
    rescorer and any merge of views, whichever was attached first.
    """
    _change(detector, 'thresholds', lambda own, model: own.set_thresholds(model, score_thr))
    return detector


def _change(detector: Any, what: str, change: Callable[[Attached, Any], None]) -> None:
    """`change` gets a copy, so that an error leaves the detector as it was."""
    model = unwrapped(detector)
    if change_hook(model, change):
        return
    if _is_wrapper(model):
        _change(model.get_submodule('module'), what, change)
        rescore_after_merge(model)
    elif hasattr(model, 'predict'):
        predict = copy.copy(_attached(model)) or _RescoredPredict(model)
        change(predict, model)
        vars(model)['predict'] = predict
    else:
        raise InputError(
            f'{type(model).__name__} has no predict method. Attach {what} to a detector.'
        )


def _is_wrapper(model: Any) -> bool:
    if 'mmengine' not in sys.modules:  # which the other frameworks' users need not have
        return False
    from mmengine.model import BaseTTAModel, is_model_wrapper

    return is_model_wrapper(model) or isinstance(model, BaseTTAModel)


def rescore_after_merge(model: nn.Module) -> None:
    """Moves the rescorer of a TTA model's detector behind the merge, whatever kind of merge."""
    from mmengine.model import BaseTTAModel

    model = _unwrapped(model)
    if isinstance(model, BaseTTAModel) and _attached(model.module):
        vars(model)['test_step'] = _RescoredMerge(model)


class _RescoredPredict(Attached):
    def __init__(self, detector: Any) -> None:
        self.detector = detector
        self.inner: Any = vars(detector).get('predict')  # a two-scale detector's stand-in

    def count_classes(self, detector: Any) -> int | None:
        for head in ('bbox_head', 'mask_head', 'panoptic_head', 'rpn_head'):
            for name, module in detector.named_modules():
                if head in name.split('.') and hasattr(module, 'num_classes'):
                    return getattr(module, 'num_things_classes', module.num_classes)
        return None

    def __call__(
        self, batch_inputs: Any, batch_data_samples: Any, *args: Any, **kwargs: Any
    ) -> Any:
        predict = self.inner or partial(type(self.detector).predict, self.detector)
        samples = predict(batch_inputs, batch_data_samples, *args, **kwargs)
        if _before_merge.get():
            return samples
        if not all('pred_instances' in sample for sample in samples):
            raise InputError(
                f'{type(self.detector).__name__} predicts no instances with scores. Leave out the '
                'rescorer and final_score_thr.'
            )
        own = [(sample.pred_instances, sample.pred_instances.scores) for sample in samples]
        self.rescore(samples, rescaled=args[0] if args else kwargs.get('rescale', True))
        if not (self.rescores or self.picks_rows):
            return samples
        return Results.of(samples, own, self.readers)

    @cached_property
    def readers(self) -> Readers:
        return Readers(partial(self.rescore, rescaled=True))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != 'readers'}

    def rescore(self, samples: Sequence[Any], rescaled: bool) -> None:
        if hasattr(self, 'rescorer'):
            self._check_names(getattr(self.detector, 'dataset_meta', None) or {})
        for sample in samples:
            found = sample.pred_instances
            if self.rescores:
                size = np.array(sample.ori_shape[1::-1])
                self._rescore(found, size, (1, 1) if rescaled else sample.scale_factor)
            if self.picks_rows and len(found):
                sample.pred_instances = found[self.rows(found.scores, found.labels)]

    def _rescore(self, instances: Any, size: np.ndarray, scale: Sequence[float]) -> None:
        boxes = instances.bboxes.detach().cpu().double().numpy() / np.tile(scale, 2)
        instances.scores = self.new_scores(boxes, instances.scores, instances.labels, size)

    def _check_names(self, dataset_meta: dict[str, Any]) -> None:
        names = dataset_meta.get('classes') or ()
        # MMDetection puts COCO's 80 names on any checkpoint that has none.
        if len(names) == len(self.labels):
            known = set(self.rescorer.categories.values())
            for name in names:
                if name not in known:
                    raise self.other_classes(f'has the class {name!r}')


class _RescoredMerge:
    def __init__(self, tta: Any) -> None:
        self.tta = tta

    def __call__(self, data: Any) -> Any:
        token = _before_merge.set(True)
        try:
            samples = type(self.tta).test_step(self.tta, data)
        finally:
            _before_merge.reset(token)
        predict = _attached(self.tta.module)
        if predict:
            predict.rescore(samples, rescaled=True)
        return samples


def _unwrapped(model: nn.Module) -> nn.Module:
    from mmengine.model import is_model_wrapper

    return model.get_submodule('module') if is_model_wrapper(model) else model


def _attached(model: nn.Module) -> _RescoredPredict | None:
    predict = vars(_unwrapped(model)).get('predict')
    return predict if isinstance(predict, _RescoredPredict) else None
