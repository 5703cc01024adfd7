"""Runs an exported file on pictures. This file needs numpy alone."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from ..errors import BuildError, InputError
from ..files import StrPath
from .runtimes import RUNTIMES, Runtime, open_session

_MOST_AT_ONCE = 8  # pictures, which bounds the memory that a long list takes


class Found(NamedTuple):
    """One picture's detections, in its own pixels."""

    boxes: np.ndarray  # (K, 4) x1, y1, x2, y2
    scores: np.ndarray  # (K,)
    labels: np.ndarray  # (K,) places in the detector's `classes`
    masks: np.ndarray | None  # (K, height, width) bool, if the model has them


class ExportedDetector:
    """A loaded file. Call it on a BGR picture, or on a list of them, from any thread."""

    def __init__(self, path: str, runtime: Runtime) -> None:
        self.path, self.runtime, self.metadata = path, runtime, runtime.metadata
        self.classes, self.final_score_thr = self.metadata.classes, self.metadata.final_score_thr

    @overload
    def __call__(self, pictures: np.ndarray) -> Found: ...
    @overload
    def __call__(self, pictures: Sequence[np.ndarray]) -> list[Found]: ...
    def __call__(self, pictures: Any) -> Any:
        if not isinstance(pictures, list | tuple):
            return self([pictures])[0]
        rule, at_once = self.metadata.resize, self.metadata.batch_size or _MOST_AT_ONCE
        # Padding a picture to a larger neighbour's size would change its detections.
        by_size = defaultdict(list)
        for index, picture in enumerate(pictures):
            by_size[rule.sizes(*_size_of(picture))[-1]].append(index)
        found = {}
        for indices in by_size.values():
            for first in range(0, len(indices), at_once):
                batch = indices[first : first + at_once]
                outputs = self.runtime.run(*self.inputs([pictures[index] for index in batch]))
                for row, index in enumerate(batch):
                    found[index] = self.found(outputs, row, _size_of(pictures[index]))
        return [found[index] for index in range(len(pictures))]

    def inputs(self, pictures: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The graph's inputs, for pictures that resize to one shape."""
        pixels, *pairs = zip(*map(self.metadata.resize.apply, pictures), strict=True)
        if self.metadata.takes_original_sizes:
            pairs.append(tuple(map(_size_of, pictures)))
        return [np.stack(pixels), *(np.array(pair, np.float32) for pair in pairs)]

    def found(self, outputs: Sequence[np.ndarray], row: int, size: tuple[int, int]) -> Found:
        """One picture's part of the graph's padded outputs."""
        count, threshold = outputs[3][row], self.metadata.mask_threshold
        boxes, scores, labels = (whole[row, :count].copy() for whole in outputs[:3])
        if threshold is None:
            return Found(boxes, scores, labels, None)
        masks = paste_masks(outputs[4][row, :count], boxes, size, threshold)
        return Found(boxes, scores, labels, masks)


def paste_masks(
    masks: np.ndarray, boxes: np.ndarray, size: tuple[int, int], threshold: float
) -> np.ndarray:
    """`ops.paste_masks` in numpy: (K, height, width) bool from (K, h, w) probabilities."""
    result = np.zeros((len(masks), *size), bool)
    for whole, mask, (x1, y1, x2, y2) in zip(result, masks, boxes, strict=True):
        rows, down = _weights(y1, y2, size[0], mask.shape[0])
        columns, across = _weights(x1, x2, size[1], mask.shape[1])
        whole[rows, columns] = down @ mask @ across.T >= threshold
    return result


def _weights(low: float, high: float, pixels: int, cells: int) -> tuple[slice, np.ndarray]:
    """The pixels within one of a box along a side, and their bilinear weights on a mask's cells."""
    first, end = np.clip([np.floor(low) - 1, np.ceil(high) + 1], 0, pixels).astype(int)
    centres = np.arange(first, end) + 0.5
    shares = (centres - low) / (high - low) if high != low else np.full_like(centres, 0.5)
    distances = np.abs(shares[:, None] * cells - 0.5 - np.arange(cells))
    return slice(first, end), (1 - distances).clip(min=0).astype(np.float32)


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
    """The runtimes that take a file of this name, the default first."""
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
        return ExportedDetector(path, open_session(path, runtime, threads))
    except ImportError as error:
        raise BuildError(
            f'{path} needs {runtime} ({error}). Run `pip install {runtime}`.'
        ) from None
