"""Writes the scenes as a COCO data set, once."""

import json
from pathlib import Path

from PIL import Image

from mmdet_asap.demo.scenes import CLASSES, HEIGHT, WIDTH, draw_scene
from mmdet_asap.files import make_folder, replacing

# Cached copies are found by this name: change it whenever the pixels or the splits change.
FOLDER = 'demo-scenes-1'
# An image's id is its seed.
SPLITS = {'train': range(1001, 1401), 'val': range(1, 51)}


def ensure_scenes(cache: Path) -> Path:
    """Returns the data set's folder in `cache`. Files that are missing are drawn."""
    root = cache / FOLDER
    for split, seeds in SPLITS.items():
        pictures = {seed: root / f'{split}2017' / f'{seed:06d}.png' for seed in seeds}
        ann_file = root / 'annotations' / f'instances_{split}2017.json'
        if not all(path.exists() for path in (ann_file, *pictures.values())):
            make_folder(root, 'MMDET_ASAP_CACHE')
            _write_split(split, pictures, ann_file)
    return root


def _write_split(split: str, pictures: dict[int, Path], ann_file: Path) -> None:
    images: list[dict] = []
    annotations: list[dict] = []
    for seed, path in pictures.items():
        pixels, shapes = draw_scene(seed)
        if not path.exists():
            with replacing(path) as scratch:
                Image.fromarray(pixels).save(scratch, compress_level=1)
        images.append(dict(id=seed, file_name=path.name, width=WIDTH, height=HEIGHT))
        for shape in shapes:
            annotations.append(
                dict(
                    id=len(annotations) + 1,
                    image_id=seed,
                    category_id=shape.label + 1,
                    bbox=[shape.x, shape.y, shape.width, shape.height],
                    area=shape.width * shape.height,
                    iscrowd=0,
                )
            )
    coco = dict(
        info=dict(description=f'mmdet_asap demo scenes, {split}'),
        images=images,
        annotations=annotations,
        categories=[dict(id=label + 1, name=name) for label, name in enumerate(CLASSES)],
    )
    if not ann_file.exists():
        with replacing(ann_file) as scratch:
            scratch.write_text(json.dumps(coco))
