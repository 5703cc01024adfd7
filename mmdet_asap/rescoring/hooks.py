"""A rescorer and final thresholds as the forward hook of a Detectron2 or torchvision detector."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmdet_asap.errors import InputError
from mmdet_asap.lineage import lineage
from mmdet_asap.rescoring.attached import Attached

# An image's fields, with its boxes, its labels and its (height, width).
Image = tuple[dict[str, Any], Tensor, Tensor, Any]


class _Hook(Attached):
    def __call__(self, detector: Any, args: Any, kwargs: Any, results: Any) -> None:
        if detector.training or not (self.rescores or self.picks_rows):
            return
        if torch.jit.is_tracing():
            self.refuse_export()
        for fields, boxes, labels, size in self.images(args, kwargs, results):
            if self.rescores:
                corners = boxes.detach().cpu().double().numpy()
                fields['scores'] = self.new_scores(
                    corners, fields['scores'], labels, np.array(size[::-1])
                )
            if self.picks_rows:
                rows = self.rows(fields['scores'], labels)
                fields.update({key: values[rows] for key, values in fields.items()})

    def images(self, args: Any, kwargs: Any, results: Any) -> Iterator[Image]:
        raise NotImplementedError

    def refuse_export(self) -> None:
        raise InputError(
            'A rescorer or final thresholds cannot be traced or scripted: export a model without.'
        )

    def by_id(self, num_classes: int | None) -> np.ndarray:
        """The rescorer's labels in the order of their categories' ids."""
        ids = [(isinstance(key, str), key) for key in self.rescorer.categories]
        return np.array(sorted(self.label_map(num_classes).tolist(), key=ids.__getitem__))


class _Detectron2Hook(_Hook):
    def count_classes(self, detector: Any) -> int | None:
        return getattr(getattr(detector, 'roi_heads', detector), 'num_classes', None)

    def match_labels(self, detector: Any) -> np.ndarray:
        return self.by_id(self.count_classes(detector))

    def images(self, args: Any, kwargs: Any, results: Any) -> Iterator[Image]:
        for found in (result['instances'] for result in results):
            yield found.get_fields(), found.pred_boxes.tensor, found.pred_classes, found.image_size


class _TorchvisionHook(_Hook):
    def count_classes(self, detector: Any) -> int:
        count, has_background = count_labels(detector)
        return count - has_background

    def set_thresholds(self, detector: Any, score_thr: Any) -> None:
        super().set_thresholds(detector, score_thr)
        self.first_label = int(count_labels(detector)[1])

    def match_labels(self, detector: Any) -> np.ndarray:
        ids: list[Any] = list(self.rescorer.categories)
        count, has_background = count_labels(detector)
        if all(type(key) is int and key >= 0 for key in ids) and max(ids) + 1 == count:
            # Its labels are the ids themselves, as in torchvision's COCO weights, which have gaps.
            labels = np.full(count, -1)
            labels[ids] = np.arange(len(ids))
            return labels
        if has_background or count not in (len(ids), len(self.rescorer.detected)):
            return np.append(-1, self.by_id(count - 1))
        return self.by_id(count)

    def images(self, args: Any, kwargs: Any, results: Any) -> Iterator[Image]:
        for image, found in zip(args[0] if args else kwargs['images'], results, strict=True):
            yield found, found['boxes'], found['labels'], tuple(image.shape[-2:])


_HOOKS = {
    **{('detectron2', name): _Detectron2Hook for name in ('GeneralizedRCNN', 'DenseDetector')},
    **{
        ('torchvision', name): _TorchvisionHook
        for name in ('GeneralizedRCNN', 'RetinaNet', 'FCOS', 'SSD')
    },
}


def change_hook(detector: Any, change: Callable[[Attached, Any], None]) -> bool:
    """Adds the hook if it is absent. Returns whether this is a detector that takes one."""
    kinds = lineage(detector) & _HOOKS.keys()
    if not kinds:
        return False
    hooks = detector._forward_hooks
    earlier = next((key for key, own in hooks.items() if isinstance(own, _Hook)), None)
    hook = _HOOKS[kinds.pop()]() if earlier is None else copy.copy(hooks[earlier])
    change(hook, detector)
    if earlier is None:
        detector.register_forward_hook(hook, with_kwargs=True)
    else:
        hooks[earlier] = hook
    vars(detector)['__prepare_scriptable__'] = hook.refuse_export
    return True


def count_labels(detector: Any) -> tuple[int, bool]:
    """How many labels a torchvision detector scores, and whether the first is the background."""
    try:
        if hasattr(detector, 'roi_heads'):
            return detector.roi_heads.box_predictor.cls_score.out_features, True
        head = detector.head.classification_head
        return (
            (head.num_columns, True) if hasattr(head, 'num_columns') else (head.num_classes, False)
        )
    except AttributeError as error:
        raise InputError(
            f'Cannot tell how many classes this {type(detector).__name__} has ({error}). '
            'Rescore its results file with `mmdet-asap rescore apply`.'
        ) from None
