"""Runs an exported file on pictures. This file needs numpy alone."""

import os
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..errors import InputError
from ..files import StrPath
from .found import Found, size_of
from .masks import paste_masks
from .metadata import Metadata
from .runtimes import Runtime, open_session, runtimes_for
from .whole_masks import finish_masks

_MOST_AT_ONCE = 8  # pictures, which bounds the memory that a long list takes


class ExportedDetector:
    """A loaded file, as a `Backend` of `Detector`."""

    def __init__(self, path: str, runtime: Runtime) -> None:
        self.path, self.runtime, self.metadata = path, runtime, runtime.metadata
        self.classes, self.final_score_thr = self.metadata.classes, self.metadata.final_score_thr

    def __call__(self, pictures: Sequence[np.ndarray], rle: bool = False) -> list[Found]:
        rule, at_once = self.metadata.resize, self.metadata.batch_size or _MOST_AT_ONCE
        # Padding a picture to a larger neighbour's size would change its detections.
        by_size = defaultdict(list)
        for index, picture in enumerate(pictures):
            by_size[rule.sizes(*size_of(picture))[-1]].append(index)
        found = {}
        for indices in by_size.values():
            for first in range(0, len(indices), at_once):
                batch = indices[first : first + at_once]
                outputs = self.runtime.run(*self.inputs([pictures[index] for index in batch]))
                for row, index in enumerate(batch):
                    found[index] = self.found(outputs, row, size_of(pictures[index]), rle)
        return [found[index] for index in range(len(pictures))]

    def inputs(self, pictures: Sequence[np.ndarray]) -> list[np.ndarray]:
        return graph_inputs(self.metadata, pictures)

    def found(
        self, outputs: Sequence[np.ndarray], row: int, size: tuple[int, int], rle: bool = False
    ) -> Found:
        """One picture's part of the graph's padded outputs."""
        count, threshold = outputs[3][row], self.metadata.mask_threshold
        boxes, scores, labels = (whole[row, :count].copy() for whole in outputs[:3])
        if threshold is None:
            return Found(boxes, scores, labels, None)
        if self.metadata.whole_masks:
            found = Found(boxes, scores, labels, outputs[4][row, :count])
            return finish_masks(found, size, self.metadata, rle)
        masks = paste_masks(outputs[4][row, :count], boxes, size, threshold, rle)
        return Found(boxes, scores, labels, masks)


def graph_inputs(metadata: Metadata, pictures: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns the graph's inputs, for pictures that resize to one shape."""
    pixels, *pairs = zip(*map(metadata.resize.apply, pictures), strict=True)
    if metadata.takes_original_sizes:
        pairs.append(tuple(map(size_of, pictures)))
    return [np.stack(pixels), *(np.array(pair, np.float32) for pair in pairs)]


def open_file(
    path: StrPath, runtime: str | None = None, threads: int | None = None
) -> ExportedDetector:
    """Opens a file of `mmdet-asap export`, to run on the CPU. `Detector` has the arguments."""
    path = os.path.expanduser(path)
    choices = runtimes_for(path)
    if runtime not in (None, *choices):
        raise InputError(f'runtime is {runtime!r}: for {path}, use {" or ".join(choices)}.')
    try:
        open(path, 'rb').close()
    except OSError as error:
        raise InputError(f'Cannot read {path}: {error.strerror}. Check the path.') from error
    return ExportedDetector(path, open_session(path, runtime, threads))
