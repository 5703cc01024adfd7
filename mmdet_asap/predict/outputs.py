"""What `mmdet-asap predict` writes: a COCO file, and the drawn pictures or video."""

import json
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..errors import InputError
from ..files import check_output, make_folder, refuse_foreign, replacing
from .found import Found
from .pictures import DRAWN_MARK, video_path

_DESCRIPTION = 'Detections of mmdet-asap predict'


class CocoFile:
    """Collects detections on disk, so that memory does not grow with their number."""

    def __init__(self, path: Path, classes: Sequence[str], inputs: Sequence[Path]) -> None:
        check_output(path, inputs)
        refuse_foreign(path, _DESCRIPTION, 'from `mmdet-asap predict`')
        self.path, self.classes = path, classes
        self.images = self.annotations = 0
        self._lines = tempfile.TemporaryFile(dir=path.parent)  # two for each picture
        self._saved, self._next_save = 0, 0.0

    def add(self, image: dict[str, Any], found: Found) -> None:
        key = self.images + 1
        entries = [
            {'id': number, 'image_id': key, **entry}
            for number, entry in enumerate(_annotations(found), self.annotations + 1)
        ]
        lines = json.dumps({'id': key, **image}), json.dumps(entries)[1:-1], ''
        self._lines.write('\n'.join(lines).encode())
        self.images, self.annotations = key, self.annotations + len(entries)
        # Even a killed run keeps nearly all, for a fiftieth of its time at most.
        if (start := time.monotonic()) >= self._next_save:
            self._save()
            self._next_save = start + max(10, 50 * (time.monotonic() - start))

    def close(self) -> None:
        """Saves what was added. If that is nothing, an earlier file stays."""
        with self._lines:
            if self.images > self._saved:
                self._save()

    def _save(self) -> None:
        categories = [{'id': key, 'name': name} for key, name in enumerate(self.classes, 1)]
        head = json.dumps({'info': {'description': _DESCRIPTION}, 'categories': categories})
        with replacing(self.path) as scratch, scratch.open('wb') as file:
            file.write(head[:-1].encode())
            for first, key in enumerate((b'images', b'annotations')):
                self._lines.seek(0)
                lines = filter(
                    None, map(bytes.strip, islice(self._lines, first, 2 * self.images, 2))
                )
                file.write(b',\n"%s": [\n%s' % (key, next(lines, b'')))
                file.writelines(b',\n' + line for line in lines)
                file.write(b']')
            file.write(b'}\n')
        self._lines.seek(0, os.SEEK_END)
        self._saved = self.images


def _annotations(found: Found) -> Iterator[dict[str, Any]]:
    boxes = found.boxes.astype(float)
    boxes[:, 2:] -= boxes[:, :2]
    for row, box in enumerate(boxes.round(2).tolist()):
        entry = {
            'category_id': int(found.labels[row]) + 1,
            'bbox': box,
            'score': round(float(found.scores[row]), 5),
            'area': round(box[2] * box[3], 2),
            'iscrowd': 0,
        }
        if found.masks is not None:
            from pycocotools.mask import area

            mask = found.masks[row]
            entry['area'] = int(area(mask))
            entry['segmentation'] = {'size': mask['size'], 'counts': mask['counts'].decode()}
        yield entry


class DrawnPictures:
    """Writes each picture under its own name. One that is no JPEG or PNG gets '.png' added."""

    def __init__(self, folder: Path, names: Sequence[str], inputs: Sequence[Path]) -> None:
        self.paths, taken = {}, set(names)
        for name in names:
            own = name
            if not name.lower().endswith(('.jpg', '.jpeg', '.png')):
                while own in taken:
                    own += '.png'
                taken.add(own)
            self.paths[name] = folder / own
        _claim(folder, list(self.paths.values()), inputs)

    def add(self, name: str, picture: np.ndarray) -> None:
        path = self.paths[name]
        content = cv2.imencode(path.suffix, picture)[1]
        with replacing(path) as scratch:
            scratch.write_bytes(content.data)

    def close(self) -> None:
        pass


class DrawnVideo:
    """Writes frames as MPEG-4, which each build of OpenCV can."""

    def __init__(self, folder: Path, source: Path, rate: float) -> None:
        self.path, self.rate = folder / f'{source.stem}.mp4', rate if 0 < rate <= 1000 else 25
        video_path(os.path.realpath(self.path))
        _claim(folder, [self.path], [source])
        self._frames, self._stack = 0, ExitStack()

    def add(self, name: str, picture: np.ndarray) -> None:
        if not self._frames:
            self._scratch = str(self._stack.enter_context(replacing(self.path)))
            code, size = cv2.VideoWriter.fourcc(*'mp4v'), picture.shape[1::-1]
            self._writer = cv2.VideoWriter(self._scratch, cv2.CAP_FFMPEG, code, self.rate, size)
        self._writer.write(picture)
        self._frames += 1

    def close(self) -> None:
        """Keeps the frames so far, however the run ended."""
        if not self._frames:
            return
        with self._stack:
            self._writer.release()
            # OpenCV's writer reports no failure.
            written = cv2.VideoCapture(self._scratch, cv2.CAP_FFMPEG).get(cv2.CAP_PROP_FRAME_COUNT)
            if written != self._frames:
                raise InputError(
                    f'Cannot write {self.path}: the disk is full, or a side is over 8,190 pixels. '
                    'Make room, or give --no-draw.'
                )


def _claim(folder: Path, outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Makes the folder of drawings, unless a file of the user's could be lost in it."""
    read = set(map(os.path.realpath, inputs))
    for path in outputs:
        if os.path.realpath(path) in read:
            raise InputError(f'The output {path} is also an input. Give another --out.')
    mark = make_folder(folder, '--out') / DRAWN_MARK
    if not mark.exists() and any(folder.iterdir()):
        raise InputError(
            f'{folder} is not from `mmdet-asap predict`, so it stays. Give another --out.'
        )
    mark.touch()
