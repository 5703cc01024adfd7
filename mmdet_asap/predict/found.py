"""What a detector takes and gives, and the back end that `Detector` runs."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..errors import InputError


class PictureError(InputError):
    """One picture cannot be run, and others may."""


class Found(NamedTuple):
    """One picture's detections, in its own pixels."""

    boxes: np.ndarray  # (K, 4) x1, y1, x2, y2
    scores: np.ndarray  # (K,)
    labels: np.ndarray  # (K,) places in the detector's `classes`
    masks: Any  # (K, height, width) bool or a list of COCO's RLE dicts. None: the model has none.

    def above(self, score_thr: float | Sequence[float] | None) -> 'Found':
        """Those whose scores exceed one threshold, or their label's in a list. None keeps all."""
        if score_thr is None:
            return self
        if isinstance(score_thr, Mapping | str):
            raise InputError('Give one threshold, or a list in the order of detector.classes.')
        limits = np.asarray(score_thr, np.float32)
        return self.rows(self.scores > (limits[self.labels] if limits.ndim else limits))

    def rows(self, wanted: np.ndarray) -> 'Found':
        """Those for which a (K,) bool array is true."""
        masks = self.masks
        if masks is not None:
            masks = list(compress(masks, wanted)) if isinstance(masks, list) else masks[wanted]
        return Found(self.boxes[wanted], self.scores[wanted], self.labels[wanted], masks)

    def with_mask_boxes(self) -> 'Found':
        """With the boxes of its RLE masks, if the model gives only zeros, as SOLO does."""
        if not isinstance(self.masks, list) or not self.masks or self.boxes.any():
            return self
        from pycocotools.mask import toBbox

        boxes = np.array([toBbox(mask) for mask in self.masks], np.float32)
        boxes[:, 2:] += boxes[:, :2]
        return self._replace(boxes=boxes)


class Backend(Protocol):
    """A loaded file or a live model. Threads may call it at the same time."""

    classes: list[str]

    @property
    def final_score_thr(self) -> float | Sequence[float] | None: ...

    def __call__(self, pictures: Sequence[np.ndarray], rle: bool = False) -> list[Found]:
        """Each BGR picture's detections, which do not depend on the other pictures."""


def size_of(picture: Any) -> tuple[int, int]:
    """A picture's height and width. Raises InputError for anything but a BGR array."""
    if not isinstance(picture, np.ndarray):
        got = (
            'None, as from a file that was not read' if picture is None else type(picture).__name__
        )
    elif picture.dtype != np.uint8 or picture.shape[2:] != (3,) or not picture.size:
        got = f'{picture.dtype} of shape {list(picture.shape)}'
    else:
        return picture.shape[0], picture.shape[1]
    raise PictureError(
        f'Got {got}: pass a (height, width, 3) uint8 array in BGR, or a list of them.'
    )
