"""Draws detections on their picture, with OpenCV."""

import colorsys
from collections.abc import Sequence

import cv2
import numpy as np

from .found import Found
from .masks import crop

_FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw(picture: np.ndarray, found: Found, classes: Sequence[str], side: int) -> None:
    """Draws RLE masks, boxes, names and scores in place, sized to suit a view of `side` pixels."""
    line, font = max(round(side / 450), 1), max(side / 1500, 0.35)
    for mask, label in zip(found.masks or (), found.labels, strict=False):
        box, pixels = crop(mask)
        tinted = picture[box] // 2 + np.array(_colour(label), np.uint8) // 2
        np.copyto(picture[box], tinted, where=pixels[:, :, None])
    for row in np.argsort(found.scores):  # The best lie on top.
        x1, y1, x2, y2 = found.boxes[row].clip(0, picture.shape[1::-1] * 2).astype(int).tolist()
        colour = _colour(found.labels[row])
        cv2.rectangle(picture, (x1, y1), (x2, y2), colour, line)
        text = f'{classes[found.labels[row]]} {found.scores[row]:.2f}'
        (width, height), below = cv2.getTextSize(text, _FONT, font, 1)
        left, bottom = max(min(x1, picture.shape[1] - width), 0), max(y1, height + below)
        cv2.rectangle(picture, (left, bottom - height - below), (left + width, bottom), colour, -1)
        cv2.putText(picture, text, (left, bottom - below), _FONT, font, (0, 0, 0), 1, cv2.LINE_AA)


def _colour(label: int) -> tuple[int, ...]:
    """Light enough for black text. Steps of the golden ratio keep near labels' hues apart."""
    return tuple(
        round(255 * part) for part in colorsys.hsv_to_rgb((0.3 + label * 0.618) % 1, 0.6, 1)
    )
