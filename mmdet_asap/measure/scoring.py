"""Box AP, mask AP, recall and agreement on some images of a test set, and the margin of a loss.

mmdet's metrics round AP to a tenth of a point, which is the size of the differences looked for
here, and count the images that were not run as missed.

Shapes: I images, R resamples of them, T IoU thresholds, K detections.
"""

import contextlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmdet_asap.coco.matching import IOU_THRESHOLDS
from mmdet_asap.coco.overlaps import mislabelled_images
from mmdet_asap.measure.agreement import agreement, match, shared_detections

METRICS = {
    'ap': 'mAP',
    'mask_ap': 'mask mAP',
    'ar': 'AR',
    'matched': 'Matched %',
    'agreement': 'Same %',
}
_KINDS = {'ap': 'bbox', 'mask_ap': 'segm'}
_RECALLS = np.linspace(0, 1, 101)
_RESAMPLES = 200
_CONFIDENT = 0.3  # the least score of the detections that a user would look at


class Objects(NamedTuple):
    boxes: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray  # crowds in COCO, difficult objects in VOC
    masks: Sequence[Any] = ()  # for each object, COCO's polygons, an RLE or None
    size: tuple[int, int] = (0, 0)  # the image's height and width, for polygons


@dataclass(eq=False)
class Detections:
    """What a detector found in one image, in the image's own pixels."""

    rows: np.ndarray  # (K, 6) boxes, scores and labels
    masks: list[Any] | None = None  # RLEs
    matches: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # COCOeval's, cached


Results = Mapping[int, Detections]  # by the image's index


class Loss(NamedTuple):
    """Points of a metric that are lost against a reference, and the 95% margin of that."""

    metric: str  # a key of METRICS
    value: float
    margin: float = 0.0


@dataclass
class GroundTruth:
    """The objects of each image. `voc` is a VOCMetric's config; without one, COCO's rules hold."""

    objects: Sequence[Objects]
    classes: Sequence[str] = ()
    voc: Mapping[str, Any] | None = None

    def note(self, results: Results) -> str:
        """What the mAP of these results means, or why there is none."""
        rules = f"mAP follows {'VOC' if self.voc else 'COCO'}'s rules, on these images alone."
        return self._fault(results) or rules

    def average_precision(self, results: Results) -> dict[str, float]:
        """'ap', 'ap50' and 'mask_ap' in percent, where they apply. `note` explains a lack."""
        scores, once = {}, np.ones((1, len(results)))
        for key in self._metrics(results):
            if self.voc and key == 'ap':
                scores[key] = self._voc_ap(results, self.voc)
            else:
                (by_iou,) = self._coco_ap(results, _KINDS[key], once)
                scores |= {key: float(by_iou.mean()), f'{key}50': float(by_iou[0])}
        return scores

    def loss(self, results: Results, reference: Results) -> Loss:
        """The larger loss of box and mask AP, by COCO's rules. Without labels, it is the percent of
        either result's confident detections that have no partner in the other.

        The margin comes from resampling the images, with the same draws for both results.
        """
        reference, count = {index: reference[index] for index in results}, len(results)
        draws = np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES)
        weights = np.vstack([np.ones(count), draws])
        losses, least = {}, 0.0
        for key in self._metrics(reference):
            before, after = (self._coco_ap(r, _KINDS[key], weights) for r in (reference, results))
            losses[key] = (before - after).mean(1)
        if not losses:
            counts = [
                np.add(_confident(own, reference[index]), _confident(reference[index], own))
                for index, own in results.items()
            ]
            total, matched = (weights @ counts).T
            losses['matched'] = 100 * (total - matched) / np.maximum(total, 1)
            least = 300 / max(total[0], 1)  # the margin of a share when no case was seen
        worst = max(losses, key=lambda key: losses[key][0])
        margin = max(least, *(1.96 * np.nanstd(own[1:]) for own in losses.values()))
        return Loss(worst, float(losses[worst][0]), float(margin))

    def coverage(self, index: int, proposals: torch.Tensor) -> np.ndarray:
        """The IoU of each object of an image with its proposal, or 0 where it is below 0.5."""
        truth = self.objects[index]
        return match(
            truth.boxes[~truth.ignored], proposals.float().cpu().numpy(), IOU_THRESHOLDS[0]
        )

    def _metrics(self, results: Results) -> list[str]:
        if self._fault(results):
            return []
        has_masks = any(
            results[i].masks is not None and any(self.objects[i].masks) for i in results
        )
        return ['ap'] * _has_boxes(results) + ['mask_ap'] * has_masks

    def _fault(self, results: Results) -> str | None:
        truths, rows = [self.objects[i] for i in results], [own.rows for own in results.values()]
        if all(truth.ignored.all() for truth in truths):
            return "These images have no labels of the config's classes, so there is no mAP."
        label = int(max(own[:, 5].max(initial=0) for own in rows))
        if 0 < len(self.classes) <= label:
            return (
                f'There is no mAP: the detector predicts label {label}, and the test set has '
                f"{len(self.classes)} classes. Give it the detector's, in metainfo.classes."
            )
        if not _has_boxes(results):
            is_scored = any(any(truth.masks) for truth in truths)
            return None if is_scored else 'There is no mAP: the detector gives no boxes.'
        count = max(label, *(int(truth.labels.max(initial=0)) for truth in truths)) + 1
        names = self.classes if len(self.classes) >= count else list(map(str, range(count)))
        objects = [np.column_stack([t.boxes, t.ignored, t.labels]) for t in truths]
        fault = mislabelled_images(rows, objects, names)
        return fault and f'There is no mAP: {fault}.'

    def _voc_ap(self, results: Results, metric: Mapping[str, Any]) -> float:
        from mmdet.evaluation.functional import eval_map

        labels = range(len(self.classes))
        found = [[own.rows[own.rows[:, 5] == c, :5] for c in labels] for own in results.values()]
        truths = [
            dict(
                bboxes=t.boxes[~t.ignored],
                labels=t.labels[~t.ignored],
                bboxes_ignore=t.boxes[t.ignored],
                labels_ignore=t.labels[t.ignored],
            )
            for t in map(self.objects.__getitem__, results)
        ]
        mode = metric.get('eval_mode', '11points')
        options = dict(logger='silent', nproc=1, use_legacy_coordinate=True, eval_mode=mode)
        ious = np.atleast_1d(metric.get('iou_thrs', 0.5))
        return 100 * float(
            np.mean([eval_map(found, truths, iou_thr=t, **options)[0] for t in ious])
        )

    def _coco_ap(self, results: Results, kind: str, weights: np.ndarray) -> np.ndarray:
        """(R, T) AP in percent, where each image counts as often as the (R, I) `weights` say."""
        by_class: dict[int, dict[int, dict[str, Any]]] = {}
        for place, (index, found) in enumerate(results.items()):
            if kind not in found.matches:
                found.matches[kind] = _match(found, self.objects[index], kind)
            for own in found.matches[kind]:
                by_class.setdefault(own['category_id'], {})[place] = own
        total, classes = np.zeros((len(weights), len(IOU_THRESHOLDS))), np.zeros((len(weights), 1))
        for images in by_class.values():
            own_weights, matches = weights[:, list(images)], list(images.values())
            objects = own_weights @ [np.count_nonzero(own['gtIgnore'] == 0) for own in matches]
            classes[:, 0] += objects > 0
            total += _class_ap(matches, own_weights, np.maximum(objects, 1))
        return np.divide(100 * total, classes, out=np.full_like(total, np.nan), where=classes > 0)


def _has_boxes(results: Results) -> bool:
    """SOLO fills its boxes with zeros."""
    rows = np.concatenate([own.rows for own in results.values()])
    return not len(rows) or bool(rows[:, :4].any())


def _match(found: Detections, truth: Objects, kind: str) -> list[dict[str, Any]]:
    """COCOeval's matches in one image, for each class that it holds or that was detected."""
    sets = []
    for boxes, labels, masks, key, values in (
        (truth.boxes, truth.labels, truth.masks, 'iscrowd', truth.ignored),
        (found.rows[:, :4], found.rows[:, 5], found.masks, 'score', found.rows[:, 4]),
    ):
        entries = []
        for row, (x, y, right, bottom) in enumerate(boxes.tolist()):
            entry: dict[str, Any] = dict(
                id=row + 1, image_id=0, category_id=int(labels[row]), area=1
            )
            entry |= {key: values[row].item(), 'bbox': [x, y, right - x, bottom - y]}
            if kind == 'bbox':
                entries.append(entry)
            elif masks and masks[row]:
                entries.append(dict(entry, segmentation=masks[row]))
        sets.append(entries)
    image = dict(id=0, height=truth.size[0], width=truth.size[1])
    categories = [dict(id=label) for label in {own['category_id'] for own in sets[0] + sets[1]}]
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints as it goes.
        both = COCO(), COCO()
        for coco, entries in zip(both, sets, strict=True):
            coco.dataset = dict(images=[image], categories=categories, annotations=entries)
            coco.createIndex()
        evaluation = COCOeval(*both, kind)
        evaluation.params.areaRng, evaluation.params.maxDets = evaluation.params.areaRng[:1], [100]
        evaluation.evaluate()
    return list(filter(None, evaluation.evalImgs))


def _class_ap(
    matches: list[dict[str, Any]], weights: np.ndarray, objects: np.ndarray
) -> np.ndarray:
    """COCOeval's `accumulate` for one class, with (R, I) weights of the images. Returns (R, T)."""
    order = np.argsort(-np.concatenate([own['dtScores'] for own in matches]), kind='stable')
    hit, ignored = (
        np.hstack([own[key] for own in matches])[:, order] > 0 for key in ('dtMatches', 'dtIgnore')
    )
    counts = np.repeat(weights, [len(own['dtScores']) for own in matches], 1)[:, order]  # (R, K)
    turns = (hit | ignored).any(0)  # Elsewhere precision only falls, so those need no column.
    seen, counts = counts.cumsum(1)[:, None, turns], counts[:, None, turns]
    right, skipped = ((counts * own[:, turns]).cumsum(2) for own in (hit & ~ignored, ignored))
    precision = right / np.maximum(seen - skipped, 1)
    envelope = np.maximum.accumulate(precision[..., ::-1], 2)[..., ::-1]
    reached = np.searchsorted(_RECALLS, right / objects[:, None, None], 'right')
    return (envelope * np.diff(reached, axis=2, prepend=0)).sum(2) / len(_RECALLS)


def recall(coverages: Sequence[np.ndarray]) -> dict[str, float]:
    """'recall50', and 'ar' over IoUs from 0.5 to 0.95, in percent. Nothing without objects."""
    found = 100.0 * (np.concatenate(coverages)[:, None] >= IOU_THRESHOLDS)
    return dict(recall50=float(found[:, 0].mean()), ar=float(found.mean())) if len(found) else {}


def shares(results: Results, reference: Results) -> dict[str, float]:
    """The percent of all detections that equal the reference's but for rounding, 'agreement', and
    that have a partner there, 'matched'. Nothing if neither found any."""
    total, same, matched = _shared_counts(results, reference).sum(0).tolist()
    return dict(agreement=100 * same / total, matched=100 * matched / total) if total else {}


def _shared_counts(results: Results, reference: Results) -> np.ndarray:
    """(I, 3): the detections of the result that has more, the equal ones, and the matched ones."""
    counts = []
    for index, found in results.items():
        other = reference[index]
        total = max(len(found.rows), len(other.rows))
        same = agreement(torch.from_numpy(found.rows), torch.from_numpy(other.rows))
        masks = (found.masks, other.masks) if found.masks and other.masks else ()
        counts.append(
            [total, total * same / 100, shared_detections(found.rows, other.rows, masks=masks)]
        )
    return np.array(counts, float)


def _confident(found: Detections, other: Detections) -> tuple[int, int]:
    """The number of confident detections, and of those that have a partner in `other`."""
    rows = np.flatnonzero(found.rows[:, 4] >= _CONFIDENT)
    masks = ([found.masks[i] for i in rows], other.masks) if found.masks and other.masks else ()
    return len(rows), shared_detections(found.rows[rows], other.rows, masks=masks)
