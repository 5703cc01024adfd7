"""Draws detections on their picture, with OpenCV."""

import colorsys
from collections.abc import Sequence

import cv2
import numpy as np

from .found import Found
from .masks import crop

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_CAPTIONS = 0.08  # the share of a picture that they may cover


def draw(picture: np.ndarray, found: Found, classes: Sequence[str], side: int) -> None:
    """Draws RLE masks, boxes, names and scores in place, sized to suit a view of `side` pixels."""
    line, font = max(round(side / 450), 1), max(side / 1500, 0.35)
    for mask, label in zip(found.masks or (), found.labels, strict=False):
        box, pixels = crop(mask)
        tinted = picture[box] // 2 + np.array(_colour(label), np.uint8) // 2
        np.copyto(picture[box], tinted, where=pixels[:, :, None])
    order = np.argsort(-found.scores, kind='stable')
    boxes = found.boxes.clip(0, picture.shape[1::-1] * 2).astype(int).tolist()
    for row in order[::-1]:  # The best lie on top.
        cv2.rectangle(picture, boxes[row][:2], boxes[row][2:], _colour(found.labels[row]), line)
    # The best get a caption, where it hides no other and the picture still shows.
    covered, room = np.zeros(picture.shape[:2], bool), _CAPTIONS * picture[:, :, 0].size
    for row in order:
        text = f'{classes[found.labels[row]]} {found.scores[row]:.2f}'
        (width, height), below = cv2.getTextSize(text, _FONT, font, 1)
        left = max(min(boxes[row][0], picture.shape[1] - width), 0)
        top = max(boxes[row][1] - height - below, 0)
        caption = np.s_[top : top + height + below, left : left + width]
        if room > 0 and not covered[caption].any():
            covered[caption], picture[caption] = True, _colour(found.labels[row])
            room -= covered[caption].size
            cv2.putText(picture, text, (left, top + height), _FONT, font, (0, 0, 0), 1, cv2.LINE_AA)


def _colour(label: int) -> tuple[int, ...]:
    """Light enough for black text. Steps of the golden ratio keep near labels' hues apart."""
    return tuple(
        round(255 * part) for part in colorsys.hsv_to_rgb((0.3 + label * 0.618) % 1, 0.6, 1)
    )
