"""COCO annotations and results, checked and turned into arrays.

Shapes: I images, G ground-truth boxes, D detections. Boxes are (x, y, w, h) in pixels.
"""

import reprlib
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmdet_asap.coco.annotations import AnnotationFile
from mmdet_asap.coco.entries import (
    NOTABLE_SHARE,
    BadEntry,
    Id,
    check_each,
    overhangs,
    read_box,
    read_id,
    read_json,
    read_number,
    unknown_category,
)
from mmdet_asap.coco.overlaps import Overlaps, mislabelling
from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath

_SCORE_ROUNDING = 1e-3


@dataclass(frozen=True)
class Annotations:
    """An annotation file. Images are in order of id, and boxes in order of image."""

    path: StrPath
    categories: dict[Id, str]  # id to name; a label is a place in this dict
    image_ids: list[Id]
    file_names: list[str | None]
    sizes: np.ndarray  # (I, 2) width, height
    starts: np.ndarray  # (I + 1,) image i owns the rows starts[i]:starts[i + 1]
    boxes: np.ndarray  # (G, 4)
    labels: np.ndarray  # (G,)
    crowd: np.ndarray  # (G,)
    notes: list[str]  # on odd entries

    @property
    def has_labels(self) -> bool:
        return not self.crowd.all()

    def require_labels(self) -> None:
        if not self.has_labels:
            raise InputError(
                f'The images of {self.path} have no objects but {len(self.crowd):,} crowds, which '
                'AP skips. Give a labelled file, with "iscrowd" 0 on single objects. '
                f'{" ".join(self.notes)}'.rstrip()
            )


@dataclass(frozen=True)
class Detections:
    """The detections on one annotation file's images: by image, then by falling score."""

    starts: np.ndarray  # (I + 1,)
    boxes: np.ndarray  # (D, 4)
    labels: np.ndarray  # (D,)
    scores: np.ndarray  # (D,)
    entries: np.ndarray  # (D,) places in the results file


def image_of_rows(starts: np.ndarray) -> np.ndarray:
    """Returns each row's image number, given the row at which each image starts."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def _starts(images: np.ndarray, num_images: int) -> np.ndarray:
    return np.concatenate([[0], np.bincount(images, minlength=num_images).cumsum()])


def read_annotations(path: StrPath) -> Annotations:
    """Reads an annotation file. It may list images only, as COCO's test-dev does."""
    file = AnnotationFile(path, boxes_only=True)
    for key, image in file.images.items():
        if not (image['width'] and image['height']):
            raise InputError(f'{path}: image {key!r} has no usable size. Give it in pixels.')
    # pycocotools breaks ties between images in this order.
    image_ids = sorted(file.images, key=lambda key: (isinstance(key, str), key))
    images = [file.images[key] for key in image_ids]
    place = {image['id']: index for index, image in enumerate(images)}
    label = {category['id']: index for index, category in enumerate(file.categories.values())}
    rows = array('d')
    for box in file.objects:
        rows.extend((place[box['image_id']], label[box['category_id']], box['iscrowd']))
        rows.extend(box['bbox'])
    table = np.asarray(rows).reshape(-1, 7)
    table = table[np.argsort(table[:, 0], kind='stable')]
    return Annotations(
        path=path,
        categories={key: category['name'] for key, category in file.categories.items()},
        image_ids=image_ids,
        file_names=[image['file_name'] for image in images],
        sizes=np.array([(image['width'], image['height']) for image in images], dtype=float),
        starts=_starts(table[:, 0].astype(np.int64), len(image_ids)),
        boxes=table[:, 3:].copy(),
        labels=table[:, 1].astype(np.int64),
        crowd=table[:, 2] > 0,
        notes=file.notes,
    )


def with_categories(truth: Annotations, categories: Mapping[Id, str], owner: str) -> Annotations:
    """Renumbers the labels as in `categories`. The file may omit some, but not disagree."""
    for key, name in truth.categories.items():
        # A category without a name goes by its id.
        if key not in categories or name not in (categories[key], str(key)):
            theirs = repr(categories[key]) if key in categories else 'no such id'
            raise InputError(
                f'{truth.path}: category {key!r} is {name!r}, but {owner} was made for other '
                f'classes (it has {theirs}). Use files with the same categories.'
            )
    label = {key: index for index, key in enumerate(categories)}
    renumber = np.array([label[key] for key in truth.categories], dtype=np.int64)
    return replace(truth, categories=dict(categories), labels=renumber[truth.labels])


def _detected_box(entry: dict) -> list[float]:
    if entry.get('bbox') or not isinstance(entry.get('segmentation'), dict):
        return read_box(entry['bbox'])
    from pycocotools import mask as mask_api

    try:
        return read_box(mask_api.toBbox(entry['segmentation']).tolist())
    except (TypeError, ValueError, IndexError):
        raise BadEntry('has no bbox, and its mask is not compressed RLE. Add a bbox.') from None


def read_detections(path: StrPath, splits: Sequence[Annotations]) -> tuple[list[Detections], int]:
    """Reads a results file, and divides it among splits with equal categories and distinct images.

    Returns each split's detections, and the number on images that no split lists.
    """
    if str(path).endswith(('.pkl', '.pickle')):
        raise InputError(
            f'{path} is a pickle, and not COCO results. Write those with '
            '`mmdet-asap test ... --cfg-options test_evaluator.outfile_prefix=PREFIX`.'
        )
    entries = read_json(path)
    if not isinstance(entries, list):
        raise InputError(
            f'{path} is not a JSON list. Give a COCO results file: '
            '[{"image_id": ..., "category_id": ..., "bbox": [x, y, w, h], "score": ...}, ...]. '
            'Where predictions were exported as a data set, that is its "annotations".'
        )
    label = {key: index for index, key in enumerate(splits[0].categories)}
    place = {key: (s, i) for s, split in enumerate(splits) for i, key in enumerate(split.image_ids)}
    rows = array('d')  # of split, image, label, score and box

    def take(entry: dict) -> None:
        image, category = read_id(entry['image_id']), read_id(entry['category_id'])
        box, score = _detected_box(entry), read_number(entry['score'])
        if not -_SCORE_ROUNDING <= score <= 1 + _SCORE_ROUNDING:
            raise BadEntry(
                f'has the score {reprlib.repr(entry["score"])}. Give a finite number from 0 to 1.'
            )
        if image in place and category not in label:
            raise unknown_category(category, label)
        rows.extend((*place.get(image, (-1, -1)), label.get(category, -1), score, *box))

    check_each(path, 'entry', entries, take, 'image_id')
    table = np.asarray(rows).reshape(-1, 8)
    unlisted = np.count_nonzero(table[:, 0] < 0)
    if entries and unlisted == len(entries):
        raise InputError(
            f'{path}: no detection is on an image of {splits[0].path} (entry 0 has image_id '
            f'{entries[0]["image_id"]!r}; the first listed id is {splits[0].image_ids[0]!r}). '
            'Give the annotations that the detector was run on.'
        )
    order = np.lexsort((-table[:, 3], table[:, 1]))
    found = []
    for number, truth in enumerate(splits):
        own = order[table[order, 0] == number]
        starts = _starts(table[own, 1].astype(np.int64), len(truth.image_ids))
        labels = table[own, 2].astype(np.int32)
        found.append(Detections(starts, table[own, 4:], labels, table[own, 3], own))
        _check_units_and_labels(path, found[-1], truth)
    return found, int(unlisted)


def _check_units_and_labels(path: StrPath, found: Detections, truth: Annotations) -> None:
    """Refuses results whose boxes are in other units, or whose labels are mixed up."""
    images = image_of_rows(found.starts)
    x, y, w, h = found.boxes.T
    for odd, what in (
        (overhangs(x, y, w, h, *truth.sizes[images].T), 'reach far outside their image'),
        ((w <= 1) & (h <= 1), 'are at most a pixel wide and high'),
    ):
        if odd.sum() > max(1, NOTABLE_SHARE * len(odd)):
            raise InputError(
                f'{path}: {odd.sum():,} of {len(odd):,} detections {what}. Give boxes as '
                f'x, y, w, h, in the pixels of the image sizes in {truth.path}.'
            )
    overlaps = Overlaps(found.boxes, images, truth.boxes, image_of_rows(truth.starts), truth.crowd)
    names = list(truth.categories.values())
    if fault := mislabelling(overlaps, found.scores, found.labels, truth.labels, names):
        raise InputError(
            f'{path} does not fit {truth.path}, since {fault}. Write each detection with the id '
            'that its class has under "categories".'
        )


def notes_on(path: StrPath, found: Detections, truth: Annotations) -> list[str]:
    """A line for each odd thing in the annotations, or in the results at `path`."""
    lines = list(truth.notes)
    labelled = np.diff(truth.starts) > 0
    missed = np.count_nonzero(labelled & (np.diff(found.starts) == 0))
    if missed > NOTABLE_SHARE * labelled.sum():
        lines.append(
            f'{path} has no detection on {missed:,} of the {labelled.sum():,} images with objects '
            f'in {truth.path}. AP counts those objects as missed.'
        )
    return lines
