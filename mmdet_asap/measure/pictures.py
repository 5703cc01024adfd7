"""Pictures and their COCO annotations, read with no framework."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from mmdet_asap.coco.annotations import AnnotationFile, check_size, has_listed_size
from mmdet_asap.coco.entries import Id, read_id
from mmdet_asap.errors import InputError
from mmdet_asap.measure.accuracy import GroundTruth, Objects
from mmdet_asap.measure.report import is_plot

_PICTURES = {'.jpg', '.jpeg', '.png', '.bmp', '.tif', '.tiff', '.webp'}


def pictures_in(folder: Path) -> list[Path]:
    files = sorted(
        file
        for file in folder.rglob('*')
        if file.suffix.lower() in _PICTURES
        and not any(part.startswith('.') for part in file.relative_to(folder).parts)
        and file.is_file()
        and not is_plot(file)
    )
    if not files:
        raise InputError(f'--images {folder} holds no pictures. Give a folder of JPEGs or PNGs.')
    return files


def listed_pictures(annotations: AnnotationFile, folder: Path, count: int) -> list[Path]:
    """The files of the first images."""
    files = []
    for key, image in list(annotations.images.items())[:count]:
        if not image['file_name']:
            raise InputError(f'{annotations.path}: image {key!r} has no "file_name". Add it.')
        files.append(folder / image['file_name'])
        if not files[-1].is_file():
            raise InputError(
                f'{annotations.path} lists {files[-1]}, which is not a file. Check the folder.'
            )
        if not has_listed_size(files[-1], listed := (image['width'], image['height'])):
            with suppress(OSError), Image.open(files[-1]) as stored:  # Loading names damage.
                check_size(files[-1], ImageOps.exif_transpose(stored).size, listed)
    return files


def ground_truth(annotations: AnnotationFile, labels: Mapping[Id, int], count: int) -> GroundTruth:
    """The objects of the first images. `labels` are the detector's, for each category's id."""
    by_image = defaultdict(list)
    for entry in annotations.objects:
        by_image[read_id(entry['image_id'])].append(entry)
    truths = [_objects(by_image[key], labels) for key in list(annotations.images)[:count]]
    return GroundTruth(truths, classes=0)


def in_order(ids: Iterable[Id], first: int = 0) -> dict[Id, int]:
    """Labels that count the categories in the order of their ids."""
    ordered = sorted(ids, key=lambda key: (isinstance(key, str), key))
    return {key: label for label, key in enumerate(ordered, first)}


def _objects(entries: list[dict[str, Any]], labels: Mapping[Id, int]) -> Objects:
    boxes = np.array([entry['bbox'] for entry in entries], np.float32).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return Objects(
        boxes,
        np.array([labels[read_id(entry['category_id'])] for entry in entries], np.int64),
        np.array([entry['iscrowd'] for entry in entries], bool),
    )
