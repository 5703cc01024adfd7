"""AP and recall on the first images of a test set, unrounded.

mmdet's metrics round AP to a tenth of a point, which is the size of the differences looked for
here, and count the images that were not run as missed.
"""

import contextlib
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor

from mmdet_asap.coco.overlaps import mislabelled_images
from mmdet_asap.measure.agreement import match

_IOUS = torch.linspace(0.5, 0.95, 10)


class Objects(NamedTuple):
    boxes: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray  # crowds in COCO, difficult objects in VOC


class GroundTruth:
    """Scores detections: an image's are (K, 6) boxes in its own pixels, scores and labels.

    `voc` is a VOCMetric's section of a config. Without one, COCO's rules hold.
    """

    def __init__(
        self,
        truths: Sequence[Objects],
        classes: int,
        voc: Mapping[str, Any] | None = None,
        names: Sequence[str] = (),
    ) -> None:
        self.truths, self._classes, self._voc = truths, classes, voc
        self._names = names
        self.labelled = not all(truth.ignored.all() for truth in self.truths)

    def note(self, images: Sequence[np.ndarray]) -> str:
        """What the mAP of these detections means, or why there is none."""
        rules = 'VOC' if self._voc else 'COCO'
        return (
            self._fault(images) or f"mAP is the boxes', by {rules}'s rules, on these images alone."
        )

    def average_precision(self, images: Sequence[np.ndarray]) -> dict[str, float]:
        """'ap' and 'ap50' in percent, for the first images. `note` explains a lack."""
        if self._fault(images):
            return {}
        truths = self.truths[: len(images)]
        return self._voc_ap(truths, images) if self._voc else _coco_ap(truths, images)

    def _fault(self, images: Sequence[np.ndarray]) -> str | None:
        if all(truth.ignored.all() for truth in self.truths[: len(images)]):
            return "These images have no labels of the config's classes, so there is no mAP."
        label = int(max(rows[:, 5].max(initial=0) for rows in images))
        if 0 < self._classes <= label:
            return (
                f'There is no mAP: the detector predicts label {label}, and the test set has '
                f"{self._classes} classes. Give it the detector's, in metainfo.classes."
            )
        if any(map(len, images)) and not any(rows[:, :4].any() for rows in images):
            return 'There is no mAP: the detector gives no boxes.'  # SOLO fills them with zeros.
        objects = [np.column_stack([t.boxes, t.ignored, t.labels]) for t in self.truths]
        count = max(label, *(int(t.labels.max(initial=0)) for t in self.truths)) + 1
        names = self._names if len(self._names) >= count else list(map(str, range(count)))
        fault = mislabelled_images(images, objects[: len(images)], names)
        return fault and f'There is no mAP: {fault}.'

    def _voc_ap(self, truths: Sequence[Objects], images: Sequence[np.ndarray]) -> dict[str, float]:
        from mmdet.evaluation.functional import eval_map

        assert self._voc is not None
        found = [[rows[rows[:, 5] == c, :5] for c in range(self._classes)] for rows in images]
        labels = [
            dict(
                bboxes=t.boxes[~t.ignored],
                labels=t.labels[~t.ignored],
                bboxes_ignore=t.boxes[t.ignored],
                labels_ignore=t.labels[t.ignored],
            )
            for t in truths
        ]
        mode = self._voc.get('eval_mode', '11points')
        options = dict(logger='silent', nproc=1, use_legacy_coordinate=True, eval_mode=mode)
        ious = np.atleast_1d(self._voc.get('iou_thrs', 0.5))
        values = [eval_map(found, labels, iou_thr=iou, **options)[0] for iou in ious]
        return dict(ap=100 * float(np.mean(values)))

    def coverage(self, index: int, proposals: Tensor) -> Tensor:
        """The IoU of each object of an image with its proposal, or 0 where it is below 0.5."""
        truth = self.truths[index]
        objects = torch.from_numpy(truth.boxes[~truth.ignored])
        return match(objects, proposals.cpu().float(), float(_IOUS[0]))


def recall(coverages: Sequence[Tensor]) -> dict[str, float]:
    """'recall50', and 'ar' over IoUs from 0.5 to 0.95, in percent. Nothing without objects."""
    found = torch.cat(list(coverages))[:, None] >= _IOUS
    if not len(found):
        return {}
    shares = 100 * found.double().mean(0)
    return dict(recall50=float(shares[0]), ar=float(shares.mean()))


def _coco_ap(truths: Sequence[Objects], images: Sequence[np.ndarray]) -> dict[str, float]:
    objects = [
        _annotation(image, box, label, iscrowd=int(crowd))
        for image, truth in enumerate(truths)
        for box, label, crowd in zip(*(column.tolist() for column in truth), strict=True)
    ]
    found = [
        _annotation(image, box, label, score=score)
        for image, rows in enumerate(images)
        for *box, score, label in rows.tolist()
    ]
    classes = sorted({each['category_id'] for each in objects})
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints as it goes.
        sets = [_coco(annotations, len(images), classes) for annotations in (objects, found)]
        evaluation = COCOeval(*sets, 'bbox')
        params = evaluation.params
        params.areaRng, params.areaRngLbl, params.maxDets = params.areaRng[:1], ['all'], [100]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = np.ma.masked_less(evaluation.eval['precision'], 0)  # -1: a class of crowds alone
    return dict(ap=100 * float(precision.mean()), ap50=100 * float(precision[0].mean()))


def _annotation(image: int, box: Sequence[float], label: float, **more: float) -> dict[str, Any]:
    width, height = box[2] - box[0], box[3] - box[1]
    bbox = [box[0], box[1], width, height]
    return dict(image_id=image, category_id=int(label), bbox=bbox, area=width * height, **more)


def _coco(annotations: Sequence[dict[str, Any]], images: int, classes: Sequence[int]) -> COCO:
    coco = COCO()
    coco.dataset = dict(
        images=[dict(id=image) for image in range(images)],
        categories=[dict(id=label) for label in classes],
        annotations=[dict(each, id=number) for number, each in enumerate(annotations, 1)],
    )
    coco.createIndex()
    return coco
