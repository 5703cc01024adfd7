"""Pictures and their COCO annotations, read with no framework."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from mmdet_asap.coco.annotations import AnnotationFile, check_size, has_listed_size, has_mask
from mmdet_asap.coco.entries import Id, read_id
from mmdet_asap.errors import InputError
from mmdet_asap.measure.report import is_plot
from mmdet_asap.measure.scoring import GroundTruth, Objects
from mmdet_asap.predict import pictures


def pictures_in(folder: Path) -> list[Path]:
    """A folder's pictures, without the plots of an earlier report."""
    found = pictures.pictures_in(folder) if folder.is_dir() else []
    files = [file for file in found if not is_plot(file)]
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
    images: dict[Id, Any] = {
        key: dict(image, instances=[]) for key, image in annotations.images.items()
    }
    for entry in annotations.objects:
        (x, y, w, h), label = entry['bbox'], labels[read_id(entry['category_id'])]
        own = dict(bbox=[x, y, x + w, y + h], bbox_label=label, mask=entry.get('segmentation'))
        images[read_id(entry['image_id'])]['instances'].append(
            dict(own, ignore_flag=entry['iscrowd'])
        )
    return GroundTruth([objects_of(image) for image in list(images.values())[:count]])


def in_order(ids: Iterable[Id], first: int = 0) -> dict[Id, int]:
    """Labels that count the categories in the order of their ids."""
    ordered = sorted(ids, key=lambda key: (isinstance(key, str), key))
    return {key: label for label, key in enumerate(ordered, first)}


def objects_of(image: Mapping[str, Any]) -> Objects:
    """Reads an image's record, in the form of MMDetection's data sets."""
    objects = image.get('instances') or []
    masks = [own.get('mask') for own in objects]
    return Objects(
        np.array([own['bbox'] for own in objects], np.float32).reshape(-1, 4),
        np.array([own['bbox_label'] for own in objects], np.int64),
        np.array([own.get('ignore_flag', 0) for own in objects], bool),
        [mask if has_mask(dict(segmentation=mask), image) else None for mask in masks],
        (image.get('height', 0), image.get('width', 0)),
    )
