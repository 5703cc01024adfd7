"""Reads an annotation file: mends in memory what has one meaning, and names the rest."""

import json
import reprlib
from collections import Counter
from typing import Any

from mmdet_asap.coco.entries import (
    MAX_COORDINATE,
    BadEntry,
    Id,
    check_each,
    overhangs,
    read_box,
    read_id,
    read_number,
    reading,
    unknown_category,
)
from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath

_FLAGS = {'0': 0, '0.0': 0, 'false': 0, '1': 1, '1.0': 1, 'true': 1}

# What may make AP wrong, but is also found in sound data sets: the key to show, what it is, and
# what is done about it.
_DOUBTS = {
    'image': ('image_id', 'are on images that the file does not list', 'They are left out'),
    'category': ('category_id', 'are of categories that it does not list', 'They are left out'),
    'backwards': ('bbox', 'have a negative width or height', 'Their corners are put in order'),
    'empty': ('bbox', 'have no width or no height', 'No detection can match them'),
    'outside': (
        'bbox',
        'reach far outside their image',
        "Check the images' sizes, and that boxes are x, y, w, h from the top left corner",
    ),
    'twice': ('bbox', 'repeat the box and category of another', 'AP expects a detection for each'),
    'ignore': ('ignore', 'are marked "ignore"', 'AP counts them all the same: use "iscrowd"'),
    'crowd': (
        'iscrowd',
        'are crowds, as CVAT marks every painted mask',
        'Training and AP skip them: set "iscrowd" to 0 on single objects',
    ),
    'rotated': (
        'attributes',
        'are rotated boxes',
        'The rotation is not read: export polygons, or upright boxes',
    ),
    'score': ('score', 'have a score, as predictions do', 'They count as true objects'),
    'area': ('area', 'have an area that does not fit their box', 'It is measured again'),
}


class AnnotationFile:
    """A file's content in the form that pycocotools reads rightly, but for the objects' own ids.

    Args:
        boxes_only: drops masks as they are read, since they are most of a file.
        strict: refuses an unknown category, and an image of no size even if it has no objects.

    Attributes:
        categories, images: the entries by `read_id` of their ids, in the file's order.
        objects: the entries on those images and of those categories.
        notes: a line for each kind of doubt, with a count and an example.
    """

    def __init__(self, path: StrPath, *, boxes_only: bool = False, strict: bool = False) -> None:
        self.path, self._boxes_only, self._strict = path, boxes_only, strict
        self.content = _parse(path, boxes_only)
        self.categories: dict[Id, dict] = {}
        self.images: dict[Id, dict] = {}
        self.objects: list[dict] = []
        self._doubts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._boxes: dict[tuple, Any] = {}
        self._unknown: set[Id] = set()

        check_each(path, 'category', self.content.get('categories') or [], self._take_category)
        check_each(path, 'image', self.content['images'], self._take_image)
        _spell_alike(self.categories)
        _spell_alike(self.images)
        entries = self.content.get('annotations') or []
        check_each(path, 'annotation', entries, self._take_object)
        self._boxes.clear()
        self._refuse_shift()
        self._refuse_fractions()
        self.notes = [*self._describe_doubts(len(entries)), *self._describe_twins()]
        self.content.update(
            info=self.content.get('info') or {},  # Some releases of pycocotools demand it.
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
        if self._strict and not (entry['width'] and entry['height']):
            raise BadEntry('has no usable size. Give its "width" and "height" in pixels.')

    def _take_object(self, entry: dict) -> None:
        image = self.images.get(read_id(entry['image_id']))
        category = self.categories.get(key := read_id(entry['category_id']))
        if category is None:
            if self._strict:
                raise unknown_category(key, self.categories)
            self._unknown.add(key)
            return self._doubt('category', entry)
        # A split is often made by cutting the list of images alone.
        if image is None:
            return self._doubt('image', entry)
        entry['image_id'], entry['category_id'] = image['id'], category['id']
        self._read_marks(entry)
        self._mend_box(entry, image)

        same = image['id'], key, *entry['bbox']
        first = self._boxes.setdefault(same, entry)
        if first is not entry:
            if first.get('id') is not None and first['id'] == entry.get('id'):
                return None  # One entry, written twice.
            self._doubt('twice', entry)
        if not self._boxes_only:
            self._mend_mask(entry, image)
        return self.objects.append(entry)

    def _read_marks(self, entry: dict) -> None:
        entry['iscrowd'] = _read_flag(entry, 'iscrowd')
        if 'ignore' in entry:
            entry['ignore'] = _read_flag(entry, 'ignore')
            if entry['ignore'] > entry['iscrowd']:
                self._doubt('ignore', entry)
        if isinstance(attributes := entry.get('attributes'), dict):  # CVAT's
            if entry['iscrowd']:
                self._doubt('crowd', entry)
            if read_number(attributes.get('rotation', 0)) % 180 > 0:
                self._doubt('rotated', entry)
        if read_number(entry.get('score', 1)) < 1:
            self._doubt('score', entry)

    def _mend_box(self, entry: dict, image: dict) -> None:
        x, y, w, h = box = read_box(entry['bbox'])
        if not (image['width'] and image['height']):
            raise BadEntry(
                f'is on image {image["id"]!r}, which has no usable size. '
                'Give its "width" and "height" in pixels.'
            )
        if w < 0 or h < 0:
            self._doubt('backwards', entry)
            x, y, w, h = box = [min(x, x + w), min(y, y + h), abs(w), abs(h)]
        if not (w and h):
            self._doubt('empty', entry)
        elif overhangs(x, y, w, h, image['width'], image['height']):
            self._doubt('outside', entry)
        entry['bbox'] = box

    def _mend_mask(self, entry: dict, image: dict) -> None:
        """Training drops an object of no area, and AP one whose area is negative or huge."""
        mask = entry.get('segmentation')
        if mask and isinstance(mask, list) and isinstance(mask[0], int | float):
            entry['segmentation'] = [mask]
        _, _, w, h = entry['bbox']
        area = read_number(entry.get('area'))
        # A thin mask fills little of its box, and polygons that overlap are counted twice.
        if not w * h / 1000 <= area <= 2 * (w + 1) * (h + 1):
            if entry.get('area') is not None:
                self._doubt('area', entry)
            area = _mask_area(entry, image) or w * h
        entry['area'] = area

    def _doubt(self, kind: str, entry: dict) -> None:
        self._doubts[kind] += 1
        if kind not in self._examples:
            key = _DOUBTS[kind][0]
            name = f'id {reprlib.repr(entry["id"])}' if 'id' in entry else 'one'
            self._examples[kind] = f'{name} has the {key} {reprlib.repr(entry[key])}'

    def _describe_doubts(self, total: int) -> list[str]:
        return [
            f'{self.path}: {self._doubts[kind]:,} of {total:,} objects {what} '
            f'({self._examples[kind]}). {outcome}.'
            for kind, (_, what, outcome) in _DOUBTS.items()
            if self._doubts[kind]
        ]

    def _describe_twins(self) -> list[str]:
        names = Counter(image['file_name'] for image in self.images.values())
        twins = [name for name, count in names.items() if name and count > 1]
        if not twins:
            return []
        return [
            f'{self.path}: {len(twins):,} pictures are listed under several ids ({twins[0]!r}, '
            'for one). Each id is scored on its own objects alone: join them, if they are one.'
        ]

    def _refuse_shift(self) -> None:
        """A file cut down to some categories has unknown ones too, but leaves no end unused."""
        ids = sorted(key for key in self.categories if isinstance(key, int))
        if not (ids and self._unknown):
            return
        used = {read_id(entry['category_id']) for entry in self.objects}
        for unknown, unused in (ids[0] - 1, ids[-1]), (ids[-1] + 1, ids[0]):
            if unknown in self._unknown and unused not in used:
                fault = unknown_category(unknown, ids)
                raise InputError(f'{self.path}: no object is of category {unused}, and one {fault}')

    def _refuse_fractions(self) -> None:
        if self.objects and all(max(entry['bbox']) <= 1 for entry in self.objects):
            raise InputError(
                f'{self.path}: every box lies within one pixel ({self.objects[0]["bbox"]}, for '
                'one). Give x, y, w, h in pixels, and not as fractions of the image.'
            )


def _parse(path: StrPath, boxes_only: bool) -> dict[str, Any]:
    with reading(path) as stream:
        text = stream.read()
    try:
        content = json.loads(text, object_hook=_without_mask if boxes_only else None)
    except (ValueError, RecursionError) as error:
        raise InputError(f'{path} is not valid JSON ({error}). Write it again.') from None
    if not isinstance(content, dict) or not content.get('images'):
        raise InputError(f'{path} lists no "images". Give a COCO annotation file.')
    for key in ('images', 'categories', 'annotations'):
        if not isinstance(content.get(key) or [], list):
            raise InputError(f'{path}: "{key}" is not a list. Give a COCO annotation file.')
    return content


def _without_mask(entry: dict) -> dict:
    entry.pop('segmentation', None)
    return entry


def _own_id(entry: dict) -> Id:
    """A string keeps its spelling, so that results name it as the file does."""
    key = read_id(entry['id'])
    if not isinstance(entry['id'], str):
        entry['id'] = key
    return key


def _spell_alike(table: dict[Id, dict]) -> None:
    """pycocotools would sort a mix of numbers and strings as strings, which then match nothing."""
    if len({type(entry['id']) for entry in table.values()}) > 1:
        numbers = all(isinstance(key, int) for key in table)
        for key, entry in table.items():
            entry['id'] = key if numbers else str(entry['id'])


def _read_flag(entry: dict, key: str) -> int:
    """To pycocotools the string "0" is true."""
    flag = _FLAGS.get(str(entry.get(key) or 0).lower())
    if flag is None:
        raise BadEntry(f'has {key} {reprlib.repr(entry[key])}. Give 0 or 1.')
    return flag


def has_mask(entry: dict, image: dict) -> bool:
    """Whether pycocotools can draw an object's mask on its image."""
    mask: Any = entry.get('segmentation')
    if isinstance(mask, dict):
        size = [image['height'], image['width']]
        return isinstance(mask.get('counts'), list | str) and mask.get('size') == size
    try:
        return len(mask[0]) > 4 and sum(sum(map(abs, part)) for part in mask) < MAX_COORDINATE
    except (TypeError, IndexError):
        return False


def _mask_area(entry: dict, image: dict) -> float:
    if not has_mask(entry, image):
        return 0
    from pycocotools import mask as mask_api

    mask, size = entry['segmentation'], (image['height'], image['width'])
    if isinstance(mask, list):
        mask = mask_api.merge(mask_api.frPyObjects(mask, *size))
    elif isinstance(mask['counts'], list):
        mask = mask_api.frPyObjects(mask, *size)
    return float(mask_api.area(mask))
