"""Reads a COCO annotation file. Faults with one clear fix are fixed in memory; others raise."""

import reprlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from mmdet_asap.coco.entries import (
    MAX_COORDINATE,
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
from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath

_FLAGS = {'0': 0, '0.0': 0, 'false': 0, '1': 1, '1.0': 1, 'true': 1}
_ORIENTATION = 0x0112  # EXIF's tag. Values above 4 swap width and height.

# Oddities that good data sets have too, which are only logged: the key to show, and the message.
_NOTES = {
    'unlisted': ('image_id', 'are on images that the file does not list, and are left out'),
    'empty': ('bbox', 'have no width or no height'),
    'outside': ('bbox', 'reach far outside their image'),
    'twice': ('bbox', 'repeat the box and category of another'),
    'score': ('score', 'have a score, as predictions do'),
}


class AnnotationFile:
    """A checked annotation file, ready for pycocotools once its objects are given unique ids.

    Args:
        boxes_only: drops masks as they are read, since they are most of a file.

    Attributes:
        categories, images: the entries by `read_id` of their ids, in the file's order.
        objects: the entries on those images.
        notes: a line for each kind of odd entry, with a count and an example.
    """

    def __init__(self, path: StrPath, *, boxes_only: bool = False) -> None:
        self.path, self._boxes_only = path, boxes_only
        self.content = content = read_json(path, _without_mask if boxes_only else None)
        if not isinstance(content, dict) or not content.get('images'):
            raise InputError(f'{path} lists no "images". Give a COCO annotation file.')
        self.categories: dict[Id, dict] = {}
        self.images: dict[Id, dict] = {}
        self.objects: list[dict] = []
        self._odd: dict[str, list[dict]] = defaultdict(list)  # by the keys of _NOTES
        self._boxes: dict[tuple, dict] = {}

        check_each(path, 'category', content.get('categories') or [], self._take_category)
        check_each(path, 'image', content['images'], self._take_image)
        _spell_alike(self.categories)
        _spell_alike(self.images)
        entries = content.get('annotations') or []
        check_each(path, 'annotation', entries, self._take_object)
        self._boxes.clear()
        self._refuse_other_units()
        self.notes = self._describe_odd_entries(len(entries))
        content.update(
            info=content.get('info') or {},  # Some releases of pycocotools demand it.
            categories=list(self.categories.values()),
            images=list(self.images.values()),
            annotations=self.objects,
        )

    def _take_category(self, entry: dict) -> None:
        key, name = _own_id(entry), entry.get('name')
        entry['name'] = str(key if name in (None, '') else name)
        if self.categories.setdefault(key, entry)['name'] != entry['name']:
            raise BadEntry('repeats an id. Give each category its own.')

    def _take_image(self, entry: dict) -> None:
        for side in 'width', 'height':
            pixels = read_number(entry.get(side))
            if not 1 <= pixels < MAX_COORDINATE:
                pixels = 0.0
            entry[side] = int(pixels) if pixels.is_integer() else pixels
        name = entry.get('file_name')
        # Tools on Windows write its separator.
        entry['file_name'] = name.replace('\\', '/') if isinstance(name, str) else None
        first = self.images.setdefault(_own_id(entry), entry)
        if first is not entry and (first['file_name'] or '') != entry['file_name']:
            raise BadEntry('repeats an id. Give each image its own.')

    def _take_object(self, entry: dict) -> None:
        image = self.images.get(read_id(entry['image_id']))
        if image is None:  # A split is often made by cutting the list of images alone.
            return self._odd['unlisted'].append(entry)
        category = self.categories.get(key := read_id(entry['category_id']))
        if category is None:
            raise unknown_category(key, self.categories)
        entry['image_id'], entry['category_id'] = image['id'], category['id']
        _read_flags(entry)
        self._mend_box(entry, image)
        if read_number(entry.get('score', 1)) < 1:
            self._odd['score'].append(entry)
        first = self._boxes.setdefault((image['id'], key, *entry['bbox']), entry)
        if first is not entry:
            if first.get('id') is not None and first['id'] == entry.get('id'):
                return None  # One entry, written twice.
            self._odd['twice'].append(entry)
        if not self._boxes_only:
            _mend_area(entry, image)
        return self.objects.append(entry)

    def _mend_box(self, entry: dict, image: dict) -> None:
        x, y, w, h = read_box(entry['bbox'])
        if not (image['width'] and image['height']):
            raise BadEntry(
                f'is on image {image["id"]!r}, which has no usable size. '
                'Give its "width" and "height" in pixels.'
            )
        # A box that was drawn from its far corner has negative sides.
        x, y, w, h = entry['bbox'] = [min(x, x + w), min(y, y + h), abs(w), abs(h)]
        if not (w and h):
            self._odd['empty'].append(entry)
        elif overhangs(x, y, w, h, image['width'], image['height']):
            self._odd['outside'].append(entry)

    def _refuse_other_units(self) -> None:
        if self.objects and all(max(entry['bbox']) <= 1 for entry in self.objects):
            raise InputError(
                f'{self.path}: every box lies within one pixel ({self.objects[0]["bbox"]}, for '
                'one). Give x, y, w, h in pixels, and not as fractions of the image.'
            )
        outside = self._odd['outside']
        if len(outside) > max(1, NOTABLE_SHARE * len(self.objects)):
            raise InputError(
                f'{self.path}: {len(outside):,} of {len(self.objects):,} objects reach far outside '
                f"their image ({outside[0]['bbox']}, for one). Check the images' sizes, and that "
                'boxes are x, y, w, h from the top left corner.'
            )

    def _describe_odd_entries(self, total: int) -> list[str]:
        notes = [
            f'{self.path}: {len(odd):,} of {total:,} objects {what} '
            f'(one has the {key} {reprlib.repr(odd[0][key])}).'
            for kind, (key, what) in _NOTES.items()
            if (odd := self._odd[kind])
        ]
        names = Counter(image['file_name'] for image in self.images.values())
        if repeated := [name for name, count in names.items() if name and count > 1]:
            notes.append(
                f'{self.path}: {len(repeated):,} pictures are listed under several ids '
                f'({repeated[0]!r}, for one). Each id is scored on its own objects.'
            )
        return notes


def has_mask(entry: Mapping[str, Any], image: Mapping[str, Any]) -> bool:
    """Whether pycocotools can draw an object's mask on its image."""
    mask: Any = entry.get('segmentation')
    if isinstance(mask, dict):
        size = [image['height'], image['width']]
        return isinstance(mask.get('counts'), list | str) and mask.get('size') == size
    try:
        return len(mask[0]) > 4 and sum(sum(map(abs, part)) for part in mask) < MAX_COORDINATE
    except (TypeError, IndexError):
        return False


def has_listed_size(path: StrPath, listed: tuple[Any, Any]) -> bool:
    """Whether a picture's header has the listed (width, height), and no EXIF tag that turns it."""
    from PIL import Image  # `rescore apply` reads annotations without it.

    try:
        with Image.open(path) as image:
            # PNG's own `getexif` would decode the pixels.
            turned = Image.Image.getexif(image).get(_ORIENTATION, 1) > 4
            return not all(listed) or (image.size == listed and not turned)
    except Exception:  # The loader may know more formats, and names a damaged file.
        return False


def check_size(path: StrPath, loaded: tuple[int, ...], listed: tuple[Any, Any]) -> None:
    """Refuses a picture whose (width, height), as it was loaded, is not the listed one."""
    if not all(listed) or tuple(loaded) == listed:
        return
    hint = 'Use the pictures that were labelled, or correct the sizes and boxes'
    if tuple(loaded) == listed[::-1]:
        hint = (
            'Its EXIF tag may turn it. If it was labelled upright, swap the listed sides. If it '
            "was labelled as stored, give LoadImageFromFile color_type='color_ignore_orientation'"
        )
    raise InputError(
        f'{path} loads as {loaded[0]} x {loaded[1]} pixels, but its annotations list '
        f'{listed[0]} x {listed[1]}. {hint}.'
    )


def _without_mask(entry: dict) -> dict:
    entry.pop('segmentation', None)
    return entry


def _own_id(entry: dict) -> Id:
    """Returns the entry's normalised id. A string in the entry is left, so results repeat it."""
    key = read_id(entry['id'])
    if not isinstance(entry['id'], str):
        entry['id'] = key
    return key


def _spell_alike(table: dict[Id, dict]) -> None:
    """Gives all ids one type. pycocotools sorts a mix as strings, which then match nothing."""
    if len({type(entry['id']) for entry in table.values()}) > 1:
        numbers = all(isinstance(key, int) for key in table)
        for key, entry in table.items():
            entry['id'] = key if numbers else str(entry['id'])


def _read_flags(entry: dict) -> None:
    """Sets "iscrowd" to 0 or 1. pycocotools takes "0" for true, and never reads "ignore"."""
    flags = {key: _FLAGS.get(str(entry.pop(key, 0) or 0).lower()) for key in ('iscrowd', 'ignore')}
    for key, flag in flags.items():
        if flag is None:
            raise BadEntry(f'has an "{key}" that is neither true nor false. Give 0 or 1.')
    entry['iscrowd'] = flags['iscrowd'] or flags['ignore']
    attributes = entry.get('attributes')  # CVAT's
    if not isinstance(attributes, dict):
        return
    if flags['iscrowd']:
        raise BadEntry(
            'is a crowd, as CVAT marks every painted mask, and training and AP skip crowds. Set '
            '"iscrowd" to 0 on single objects, and take "attributes" off real crowds.'
        )
    if read_number(attributes.get('rotation', 0)) % 180 > 0:
        raise BadEntry(
            f'is a box rotated by {attributes["rotation"]} degrees, whose "bbox" does not enclose '
            'the object. Export polygons, or upright boxes.'
        )


def _mend_area(entry: dict, image: dict) -> None:
    """Recomputes an area that does not fit its box. Training and AP would drop the object."""
    mask = entry.get('segmentation')
    if mask and isinstance(mask, list) and isinstance(mask[0], int | float):
        entry['segmentation'] = [mask]
    _, _, w, h = entry['bbox']
    area = read_number(entry.get('area'))
    # A thin mask fills little of its box, and polygons that overlap are counted twice.
    if not w * h / 1000 <= area <= 2 * (w + 1) * (h + 1):
        area = (has_mask(entry, image) and _mask_area(entry['segmentation'], image)) or w * h
    entry['area'] = area


def _mask_area(mask: Any, image: dict) -> float:
    from pycocotools import mask as mask_api

    size = image['height'], image['width']
    if isinstance(mask, list):
        mask = mask_api.merge(mask_api.frPyObjects(mask, *size))
    elif isinstance(mask['counts'], list):
        mask = mask_api.frPyObjects(mask, *size)
    return float(mask_api.area(mask))
