"""Changes that labelling tools make to an annotation file. Each edits the content in place."""

import copy
import math


def each(part, **changes):
    """Sets keys of every entry of a part: to a value, by a function of the entry, or `...` away."""

    def edit(coco):
        for entry in coco[part]:
            for key, change in changes.items():
                entry[key] = change(entry) if callable(change) else change
                if change is ...:
                    del entry[key]

    return edit


def first(part, **changes):
    return lambda coco: each(part, **changes)({part: coco[part][:1]})


def both(*edits):
    return lambda coco: [edit(coco) for edit in edits]


def repeated(part):
    return lambda coco: coco[part].append(copy.deepcopy(coco[part][0]))


def parent(name):
    """Roboflow's first category."""
    return lambda coco: coco['categories'].insert(0, dict(id=0, name=name, supercategory='none'))


def shifted(step):
    return each('annotations', category_id=lambda entry: entry['category_id'] + step)


def _backwards(entry):
    x, y, w, h = entry['bbox']
    return [x + w, y + h, -w, -h]


def _corners(entry):
    x, y, w, h = entry['bbox']
    return [x, y, x + w, y + h]


def _from_zero(coco):
    for number, entry in enumerate(coco['annotations']):
        entry['id'] = number


# These mean what the clean file means.
SAME = {
    'ids from 0': _from_zero,
    'one id for all': each('annotations', id=1),
    'ids as words': each('annotations', id=lambda entry: f'box-{entry["id"]}'),
    'no ids': each('annotations', id=...),
    'quoted references': each(
        'annotations',
        image_id=lambda entry: str(entry['image_id']),
        category_id=lambda entry: float(entry['category_id']),
    ),
    'quoted image ids': each('images', id=lambda entry: f'{entry["id"]:04}'),
    'one quoted image id': first('images', id=lambda entry: str(entry['id'])),
    'quoted category ids': each('categories', id=lambda entry: f'{entry["id"]:03}'),
    'quoted sizes': each('images', width=lambda entry: str(entry['width'])),
    'quoted boxes': each('annotations', bbox=lambda entry: list(map(str, entry['bbox']))),
    'quoted flags': each('annotations', iscrowd=lambda entry: str(entry['iscrowd']), ignore='0'),
    'boolean iscrowd': each('annotations', iscrowd=lambda entry: bool(entry['iscrowd'])),
    'no area': each('annotations', area=...),
    'zero area': each('annotations', area=0),
    'negative area': each('annotations', area=-1),
    'infinite area': each('annotations', area=math.inf),
    'boxes drawn backwards': each('annotations', bbox=_backwards),
    'an object twice': repeated('annotations'),
    'an image twice': repeated('images'),
    'a category twice': repeated('categories'),
    "CVAT's attributes": each(
        'annotations', attributes=lambda e: None if e['iscrowd'] else dict(rotation=0.0)
    ),
    'null iscrowd': each('annotations', iscrowd=lambda entry: entry['iscrowd'] or None),
    'crowds marked as ignored': each('annotations', ignore=lambda e: e['iscrowd'], iscrowd=...),
    'categories in reverse': lambda coco: coco['categories'].reverse(),
    'a parent category': parent('things'),
    'a parent named as a class': lambda coco: parent(coco['categories'][1]['name'])(coco),
}

# These are read, with a note.
DOUBTED = {
    r'1 of \d+ objects are on images that the file does not list.*has the image_id 999': (
        first('annotations', image_id=999)
    ),
    'have no width or no height': first('annotations', bbox=[9, 9, 0, 5]),
    'reach far outside their image': first('annotations', bbox=[200, 100, 200, 200]),
    'repeat the box': lambda coco: coco['annotations'].append({**coco['annotations'][0], 'id': 0}),
    'have a score': first('annotations', score=0.4),
    'listed under several ids': lambda coco: coco['images'].append(
        {**coco['images'][0], 'id': 999}
    ),
}

REFUSED = {
    r'annotation 0 \(id 1\) has the bbox \[nan': first('annotations', bbox=[math.nan, 0, 9, 9]),
    r'has the bbox \[0, 0, inf': first('annotations', bbox=[0, 0, math.inf, 9]),
    r'has the bbox \[\]': first('annotations', bbox=[]),
    "has no 'bbox'": first('annotations', bbox=...),
    'fractions of the image': each('annotations', bbox=[0.1, 0.2, 0.5, 0.5]),
    'reach far outside their image': each('annotations', bbox=_corners),
    'as CVAT marks every painted mask': first('annotations', iscrowd=1, attributes={}),
    'rotated by 30.5': first('annotations', iscrowd=0, attributes=dict(rotation=30.5)),
    'no usable size': each('images', width=None),
    'image 1 .* repeats an id': each('images', id=1),
    'category 1 .* repeats an id': each('categories', id=1),
    'unknown category 0': shifted(-1),
    'unknown category 4': shifted(1),
    'lists no "images"': lambda coco: coco['images'].clear(),
}
