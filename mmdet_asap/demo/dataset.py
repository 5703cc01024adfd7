"""Write the scenes as a COCO data set, once."""

import json
import os
from contextlib import suppress
from pathlib import Path

from PIL import Image

from mmdet_asap.demo.scenes import CLASSES, HEIGHT, WIDTH, draw_scene
from mmdet_asap.errors import InputError
from mmdet_asap.files import make_folder, replacing, scratch_folder

# Cached copies are found by this name: change it whenever the pixels or the splits change.
FOLDER = 'demo-scenes-1'
# An image's id is its seed.
SPLITS = {'train': range(1001, 1401), 'val': range(1, 51)}


def ensure_scenes(cache: Path) -> Path:
    """Return the data set's folder in `cache`. Files that are missing or cut are drawn again."""
    root = cache / FOLDER
    if not _faulty_files(root):
        return root
    try:
        with scratch_folder(make_folder(cache, 'MMDET_ASAP_CACHE')) as scratch:
            draft = scratch / FOLDER
            for split, seeds in SPLITS.items():
                _write_split(draft, split, seeds)
            with suppress(OSError):  # It is there already, if only from another process.
                draft.rename(root)
            for name in _faulty_files(root):
                _restore(root / name, (draft / name).read_bytes())
    except OSError as error:
        raise InputError(
            f'Cannot write the demo scenes to {cache} ({error.strerror}). '
            'Set MMDET_ASAP_CACHE to a writable folder.'
        ) from error
    return root


def _faulty_files(root: Path) -> list[str]:
    """Told by their last bytes, since this runs whenever a demo config is read."""
    endings = {}
    for split, seeds in SPLITS.items():
        endings[f'annotations/instances_{split}2017.json'] = f'"{CLASSES[-1]}"}}]}}'.encode()
        endings |= {f'{split}2017/{seed:06d}.png': b'IEND\xaeB`\x82' for seed in seeds}
    return [name for name, ending in endings.items() if not _ends_with(root / name, ending)]


def _ends_with(path: Path, ending: bytes) -> bool:
    with suppress(OSError), path.open('rb') as file:
        file.seek(-len(ending), os.SEEK_END)
        return file.read() == ending
    return False


def _restore(path: Path, content: bytes) -> None:
    # A crash can leave zeros where the rest of a file should be.
    if path.exists() and not content.startswith(path.read_bytes().rstrip(b'\0')):
        raise InputError(
            f"{path} is not the demo's file of that name. Move it away, or set MMDET_ASAP_CACHE "
            'to another folder.'
        )
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def _write_split(root: Path, split: str, seeds: range) -> None:
    folder = root / f'{split}2017'
    folder.mkdir(parents=True)
    images: list[dict] = []
    annotations: list[dict] = []
    for seed in seeds:
        pixels, shapes = draw_scene(seed)
        name = f'{seed:06d}.png'
        Image.fromarray(pixels).save(folder / name, compress_level=1)
        images.append(dict(id=seed, file_name=name, width=WIDTH, height=HEIGHT))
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
    (root / 'annotations').mkdir(exist_ok=True)
    (root / 'annotations' / f'instances_{split}2017.json').write_text(json.dumps(coco))
