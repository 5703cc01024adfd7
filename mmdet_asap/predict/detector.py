"""`Detector`: one call from pictures to detections, on a config, a file or a built model."""

import os
import sys
from collections.abc import Generator, Sequence
from numbers import Integral
from typing import Any, Literal, overload

import numpy as np

from ..errors import InputError
from ..files import StrPath
from .exported import open_file
from .found import Backend, Found, PictureError, size_of
from .pictures import OnError, read_picture, report
from .runtimes import RUNTIMES
from .sources import is_path, read_ahead
from .tiles import detect_in_tiles

Picture = np.ndarray | StrPath  # (height, width, 3) uint8 in BGR, or its file

_LEAST_TILE = 32
_MOST_READ_AT_ONCE = 8  # files, which bounds the memory that a long list of them takes


class Detector:
    """Call it on a BGR picture, a picture's path, or a list of them, from any thread.

    Args:
        source: an MMDetection config (a path, a shipped name or a `Config`), which is accelerated;
            a file of `mmdet-asap export`; or a built model, which runs as it is. Detectron2's
            comes as its `DefaultPredictor`.
        checkpoint: a config's weights. The default is its `test_checkpoint`.
        tile: cuts a larger picture into squares of this side, and merges their detections.
        masks: 'pixels' gives a bool array, and 'rle' a list of COCO's run-length encodings.
        runtime: for an .onnx, 'onnxruntime' or 'openvino'.
        threads: an ONNX runtime's, or else torch's, which are those of the whole process.
        overlap: the least share of its side that a tile has in common with the next.
        device: such as 'cuda'. By default a config runs on the CPU, and a model where it is.
        network: for a config, as for `accelerate`. It replaces the config's own.
        classes: the name of each label, in place of the model's.
    """

    def __init__(
        self,
        source: Any,
        checkpoint: StrPath | None = None,
        *,
        tile: int | None = None,
        masks: Literal['pixels', 'rle'] = 'pixels',
        runtime: str | None = None,
        threads: int | None = None,
        overlap: float = 0.2,
        device: Any = None,
        network: str | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        if masks not in ('pixels', 'rle'):
            raise InputError(f"masks is {masks!r}: give 'pixels' or 'rle'.")
        for name, value, least in (('tile', tile, _LEAST_TILE), ('threads', threads, 1)):
            if value is not None and not (isinstance(value, Integral) and value >= least):
                raise InputError(f'{name} is {value!r}: give a whole number, {least} or more.')
        if not (isinstance(overlap, int | float) and 0.05 <= overlap <= 0.5):
            raise InputError(f'overlap is {overlap!r}: give a share of the tile, 0.05 to 0.5.')
        self.tile, self.overlap = tile, overlap
        self.masks, self.threads, self._file = masks, threads and int(threads), None
        self.backend: Backend
        if is_exported(source):
            _refuse('an exported file', checkpoint=checkpoint, network=network)
            _refuse('an exported file', device=None if str(device) == 'cpu' else device)
            self._file = os.path.abspath(os.path.expanduser(source)), runtime
        else:
            from .live import open_model

            _refuse('a config or a built model', runtime=runtime)
            if _is_config(source):
                from .live.mmdet import load_model

                source = load_model(source, checkpoint, device, network)
            else:
                _refuse('a built model', checkpoint=checkpoint, network=network)
            self.backend = open_model(source, device)
        self._start()
        self.classes = list(self.backend.classes if classes is None else classes)
        if not self.classes:
            raise InputError("Cannot tell this model's classes. Name them with classes=[...].")
        if len(self.backend.classes) not in (0, len(self.classes)):
            raise InputError(
                f'classes has {len(self.classes)} names: give {len(self.backend.classes)}.'
            )

    @property
    def final_score_thr(self) -> float | Sequence[float] | None:
        """The threshold that the model applies itself: one, one for each label, or None."""
        return self.backend.final_score_thr

    @overload
    def __call__(self, pictures: Picture) -> Found: ...
    @overload
    def __call__(self, pictures: list[Any] | tuple[Any, ...]) -> list[Found]: ...
    def __call__(self, pictures: Any) -> Any:
        if not isinstance(pictures, list | tuple):
            return self([pictures])[0]
        step = _MOST_READ_AT_ONCE if any(map(is_path, pictures)) else len(pictures) or 1
        batches = (pictures[first : first + step] for first in range(0, len(pictures), step))
        return [found for batch in batches for found in self._detect(batch)]

    def stream(
        self, source: Any, on_error: OnError = None
    ) -> Generator[tuple[str | int, np.ndarray, Found], None, None]:
        """Yields (name, picture, found) for each picture of a source, and keeps none of them.

        Args:
            source: the path of a picture, a folder or a video, or an iterable of pictures or
                paths. A name is a file's path, or else the picture's place.
            on_error: is called with the InputError of a picture that cannot be read or run, and the
                stream goes on. By default the error is raised.
        """
        for name, picture in read_ahead(source, on_error):
            try:
                (found,) = self._detect([picture])
            except PictureError as error:
                report(PictureError(f'Picture {name}: {error}'), on_error)
            else:
                yield name, picture, found

    def _detect(self, pictures: Sequence[Any]) -> list[Found]:
        arrays = [read_picture(own) if is_path(own) else own for own in pictures]
        for picture in arrays:
            size_of(picture)
        rle = self.masks == 'rle'
        if self.tile is None:
            return self.backend(arrays, rle)
        return [detect_in_tiles(self.backend, own, self.tile, self.overlap, rle) for own in arrays]

    def _start(self) -> None:
        """Does what each process must do for itself: a runtime's session cannot be pickled."""
        is_onnx = self._file is not None and self._file[0].lower().endswith('.onnx')
        if self._file:
            self.backend = open_file(*self._file, self.threads if is_onnx else None)
        if self.threads and not is_onnx:
            import torch

            torch.set_num_threads(self.threads)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), 'backend': None if self._file else self.backend}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()


def is_exported(source: Any) -> bool:
    return is_path(source) and os.fspath(source).lower().endswith(tuple(RUNTIMES.values()))


def _is_config(source: Any) -> bool:
    mmengine = sys.modules.get('mmengine')
    return is_path(source) or (mmengine is not None and isinstance(source, mmengine.Config))


def _refuse(kind: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InputError(f'{name} is {value!r}, but {kind} takes none. Leave it out.')
