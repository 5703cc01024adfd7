"""Runs an exported file on pictures. This file needs numpy alone."""

import importlib
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from ..errors import BuildError, InputError
from ..files import StrPath
from .masks import paste
from .resizing import Resized
from .runtimes import RUNTIMES, Runtime

_MOST_AT_ONCE = 8  # pictures, which bounds the memory that a long list takes


class Found(NamedTuple):
    """One picture's detections, in its own pixels."""

    boxes: np.ndarray  # (K, 4) x1, y1, x2, y2
    scores: np.ndarray  # (K,)
    labels: np.ndarray  # (K,) places in the detector's `classes`
    masks: np.ndarray | None  # (K, height, width) bool, if the model has them


class ExportedDetector:
    """Call it on a BGR picture, or on a list of them."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.metadata = runtime, runtime.metadata
        self.classes = self.metadata.classes

    @overload
    def __call__(self, pictures: np.ndarray) -> Found: ...
    @overload
    def __call__(self, pictures: Sequence[np.ndarray]) -> list[Found]: ...
    def __call__(self, pictures: Any) -> Any:
        if not isinstance(pictures, list | tuple):
            return self([pictures])[0]
        rule = self.metadata.resize
        # Padding a picture to a larger neighbour's size would change its detections.
        by_size = defaultdict(list)
        for index, picture in enumerate(pictures):
            by_size[rule.sizes(*_size_of(picture))[-1]].append(index)
        found = {}
        for indices in by_size.values():
            for first in range(0, len(indices), _MOST_AT_ONCE):
                batch = indices[first : first + _MOST_AT_ONCE]
                outputs = self.runtime.run(*as_inputs([rule.apply(pictures[i]) for i in batch]))
                for row, index in enumerate(batch):
                    found[index] = self.found(outputs, row, _size_of(pictures[index]))
        return [found[index] for index in range(len(pictures))]

    def found(self, outputs: Sequence[np.ndarray], row: int, size: tuple[int, int]) -> Found:
        """One picture's part of the graph's padded outputs."""
        count, threshold = outputs[3][row], self.metadata.mask_threshold
        boxes, scores, labels = (whole[row, :count].copy() for whole in outputs[:3])
        if threshold is None:
            return Found(boxes, scores, labels, None)
        return Found(boxes, scores, labels, paste(outputs[4][row, :count], boxes, size, threshold))


def as_inputs(batch: Sequence[Resized]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    pixels, sizes, scales = zip(*batch, strict=True)
    return np.stack(pixels), np.array(sizes, np.float32), np.array(scales, np.float32)


def _size_of(picture: Any) -> tuple[int, int]:
    if not isinstance(picture, np.ndarray):
        got = (
            'None, as from a file that was not read' if picture is None else type(picture).__name__
        )
    elif picture.dtype != np.uint8 or picture.shape[2:] != (3,) or not picture.size:
        got = f'{picture.dtype} of shape {list(picture.shape)}'
    else:
        return picture.shape[0], picture.shape[1]
    raise InputError(f'Got {got}: pass a (height, width, 3) uint8 array in BGR, or a list of them.')


def runtimes_for(path: StrPath) -> list[str]:
    """Those that run a file of this name, the default first."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in RUNTIMES.values():
        raise InputError(f'{path} ends in neither .pt2 nor .onnx. Give a name that does.')
    return [name for name, own in RUNTIMES.items() if own == suffix]


def load(path: StrPath, runtime: str | None = None, threads: int | None = None) -> ExportedDetector:
    """Opens a file of `mmdet-asap export`, to run on the CPU.

    Args:
        runtime: 'torch' for a .pt2. For an .onnx, 'onnxruntime', the default, or 'openvino'.
        threads: for an .onnx. The default is the runtime's. A .pt2 uses torch's threads.
    """
    path = os.path.expanduser(path)
    choices = runtimes_for(path)
    runtime = runtime or choices[0]
    if runtime not in choices:
        raise InputError(f'runtime is {runtime!r}: for {path}, use {" or ".join(choices)}.')
    if threads is not None and (runtime == 'torch' or type(threads) is not int or threads < 1):
        raise InputError(
            f'threads is {threads!r}: give 1 or more, or for a .pt2 call torch.set_num_threads.'
        )
    try:
        open(path, 'rb').close()
    except OSError as error:
        raise InputError(f'Cannot read {path}: {error.strerror}. Check the path.') from error
    try:
        module = importlib.import_module(f'.runtimes.{runtime}', __package__)
    except ImportError as error:
        raise BuildError(
            f'{path} needs {runtime} ({error}). Run `pip install {runtime}`.'
        ) from None
    return ExportedDetector(module.Session(path, threads))
