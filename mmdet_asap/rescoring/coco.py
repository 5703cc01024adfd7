"""COCO annotations and results, checked and turned into arrays.

Shapes: I images, G ground-truth boxes, D detections. Boxes are (x, y, w, h) in pixels.
"""

import math
import reprlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pycocotools import mask as mask_api

from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath
from mmdet_asap.rescoring.files import read_entries, read_without_masks

Id = int | str

# Far beyond any image, and small enough that areas stay finite in fp32.
_MAX_COORDINATE = 1e9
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

    @property
    def has_labels(self) -> bool:
        return not self.crowd.all()


@dataclass(frozen=True)
class Detections:
    """The detections on one annotation file's images: by image, then by falling score."""

    starts: np.ndarray  # (I + 1,)
    boxes: np.ndarray  # (D, 4)
    labels: np.ndarray  # (D,)
    scores: np.ndarray  # (D,)
    entries: np.ndarray  # (D,) places in the results file


def owners(starts: np.ndarray) -> np.ndarray:
    """The image of each row."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


class _BadEntry(Exception):
    """What is wrong with an entry. The reader adds which entry, of which file."""


def _id(value: Any) -> Id:
    """7, 7.0, "7" and "007" are one id: tools disagree on the type."""
    if type(value) is int:
        return value
    if isinstance(value, str):
        return int(value) if value.isdecimal() and len(value) < 100 else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    raise _BadEntry(f'has the id {reprlib.repr(value)}. Use whole numbers or strings.')


def _box(value: Any) -> tuple[float, ...]:
    try:
        x, y, w, h = box = tuple(map(float, value))
        if isinstance(value, list) and abs(x) + abs(y) + abs(w) + abs(h) < _MAX_COORDINATE:
            return box
    except (TypeError, ValueError, OverflowError):
        pass
    raise _BadEntry(f'has the bbox {reprlib.repr(value)}. Give four finite numbers: x, y, w, h.')


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _check_each(
    path: StrPath, noun: str, entries: Iterator[Any] | list, take: Callable[[dict], None]
) -> None:
    for index, entry in enumerate(entries):
        try:
            if not isinstance(entry, dict):
                raise _BadEntry(f'is {reprlib.repr(entry)}. Each must be a JSON object.')
            take(entry)
        except (KeyError, _BadEntry) as error:
            problem = f'has no {error}. Add it.' if isinstance(error, KeyError) else error
            key = 'image_id' if noun == 'entry' else 'id'
            known = isinstance(entry, dict) and key in entry
            name = f' ({key} {reprlib.repr(entry[key])})' if known else ''
            raise InputError(f'{path}: {noun} {index}{name} {problem}') from None


def _starts(images: np.ndarray, num_images: int) -> np.ndarray:
    return np.concatenate([[0], np.bincount(images, minlength=num_images).cumsum()])


def read_annotations(path: StrPath) -> Annotations:
    """Read an annotation file. It may list images only, as COCO's test-dev does."""
    content = read_without_masks(path)
    if not isinstance(content, dict) or not content.get('images'):
        raise InputError(f'{path} lists no "images". Give a COCO annotation file.')
    for key in ('images', 'categories', 'annotations'):
        if not isinstance(content.get(key) or [], list):
            raise InputError(f'{path}: "{key}" is not a list. Give a COCO annotation file.')

    categories: dict[Id, str] = {}
    images: dict[Id, tuple[tuple[float, float], str | None]] = {}

    def take_category(entry: dict) -> None:
        key = _id(entry['id'])
        if key in categories:
            raise _BadEntry('repeats an id. Give each category its own.')
        categories[key] = str(entry.get('name') or key)

    def take_image(entry: dict) -> None:
        key, size = _id(entry['id']), (_number(entry.get('width')), _number(entry.get('height')))
        if key in images:
            raise _BadEntry('repeats an id. Give each image its own.')
        if not all(1 <= side < _MAX_COORDINATE for side in size):
            raise _BadEntry('has no usable size. Give its "width" and "height" in pixels.')
        name = entry.get('file_name')
        images[key] = size, name if isinstance(name, str) else None

    _check_each(path, 'category', content.get('categories') or [], take_category)
    _check_each(path, 'image', content['images'], take_image)
    # pycocotools breaks ties between images in this order.
    image_ids = sorted(images, key=lambda key: (isinstance(key, str), key))
    place = {key: index for index, key in enumerate(image_ids)}
    label = {key: index for index, key in enumerate(categories)}
    rows = array('d')

    def take_annotation(entry: dict) -> None:
        image, category = _id(entry['image_id']), _id(entry['category_id'])
        if category not in label:
            raise _BadEntry(f'has the unknown category {category!r}. Add it to "categories".')
        crowd = _number(entry.get('iscrowd') or 0)
        if crowd not in (0, 1):
            raise _BadEntry(f'has iscrowd {reprlib.repr(entry["iscrowd"])}. Give 0 or 1.')
        # A split is often made by cutting the list of images alone.
        if image in place:
            rows.extend((place[image], label[category], crowd, *_box(entry['bbox'])))

    _check_each(path, 'annotation', content.get('annotations') or [], take_annotation)
    table = np.asarray(rows).reshape(-1, 7)
    table = table[np.argsort(table[:, 0], kind='stable')]
    return Annotations(
        path=path,
        categories=categories,
        image_ids=image_ids,
        file_names=[images[key][1] for key in image_ids],
        sizes=np.array([images[key][0] for key in image_ids]),
        starts=_starts(table[:, 0].astype(np.int64), len(image_ids)),
        boxes=table[:, 3:].copy(),
        labels=table[:, 1].astype(np.int64),
        crowd=table[:, 2] > 0,
    )


def with_categories(truth: Annotations, categories: Mapping[Id, str], owner: str) -> Annotations:
    """Number the labels as `categories` does. The file may leave some out, but not disagree."""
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


def _detected_box(entry: dict) -> tuple[float, ...]:
    if entry.get('bbox') or not isinstance(entry.get('segmentation'), dict):
        return _box(entry['bbox'])
    try:
        return _box(mask_api.toBbox(entry['segmentation']).tolist())
    except (TypeError, ValueError, IndexError):
        raise _BadEntry('has no bbox, and its mask is not compressed RLE. Add a bbox.') from None


def read_detections(path: StrPath, splits: Sequence[Annotations]) -> tuple[list[Detections], int]:
    """Share a results file out among splits that have the same categories and no common image.

    Returns each split's detections, and the number on images that no split lists.
    """
    if str(path).endswith(('.pkl', '.pickle')):
        raise InputError(
            f'{path} is a pickle, and not COCO results. Write those with '
            '`mmdet-asap test ... --cfg-options test_evaluator.outfile_prefix=PREFIX`.'
        )
    label = {key: index for index, key in enumerate(splits[0].categories)}
    columns: list[list[array]] = [[array(code) for code in 'iiqdd'] for _ in splits]
    place = {
        key: (index, columns[number])
        for number, split in enumerate(splits)
        for index, key in enumerate(split.image_ids)
    }
    total, example = 0, None

    def take(entry: dict) -> None:
        nonlocal total, example
        example, category = _id(entry['image_id']), _id(entry['category_id'])
        box, score = _detected_box(entry), _number(entry['score'])
        if not -_SCORE_ROUNDING <= score <= 1 + _SCORE_ROUNDING:
            raise _BadEntry(
                f'has the score {reprlib.repr(entry["score"])}. Give a finite number from 0 to 1.'
            )
        if example in place:
            if category not in label:
                raise _BadEntry(
                    f'has the unknown category {category!r}. '
                    f'Use the category ids of {splits[0].path}.'
                )
            image, (images, labels, entries, scores, boxes) = place[example]
            images.append(image)
            labels.append(label[category])
            entries.append(total)
            scores.append(score)
            boxes.extend(box)
        total += 1

    _check_each(path, 'entry', read_entries(path), take)
    found = [_in_order(len(s.image_ids), c) for s, c in zip(splits, columns, strict=True)]
    unlisted = total - sum(len(detections.scores) for detections in found)
    if total and unlisted == total:
        raise InputError(
            f'{path}: no detection is on an image of {splits[0].path} (entry {total - 1} has '
            f'image_id {example!r}; the first listed id is {splits[0].image_ids[0]!r}). '
            'Give the annotations that the detector was run on.'
        )
    return found, unlisted


def _in_order(num_images: int, columns: list[array]) -> Detections:
    images, labels, entries, scores, boxes = map(np.asarray, columns)
    order = np.lexsort((-scores, images))
    return Detections(
        starts=_starts(images, num_images),
        boxes=boxes.reshape(-1, 4)[order],
        labels=labels[order],
        scores=scores[order],
        entries=entries[order],
    )
