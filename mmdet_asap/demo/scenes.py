"""Draws one crowded scene of overlapping shapes.

All arithmetic is on integers and numpy has frozen RandomState's stream, so a seed gives the same
pixels on any machine.
"""

from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 256, 192
MIN_SIDE, MAX_SIDE = 16, 72
TRIES = 56
CLASSES_A_SCENE = 3  # Not all of them: an image's other detections then say something about each.

# Whether (u, v) is inside the shape that fills the square from -r to r. v points down.
_SHAPES = {
    'ellipse': lambda u, v, r: u * u + v * v <= r * r,
    'rectangle': lambda u, v, r: np.maximum(abs(u), abs(v)) <= r,
    'triangle': lambda u, v, r: 2 * abs(u) <= v + r,
    'diamond': lambda u, v, r: abs(u) + abs(v) <= r,
    'cross': lambda u, v, r: 3 * np.minimum(abs(u), abs(v)) <= r,
}
CLASSES = tuple(_SHAPES)


@dataclass(frozen=True)
class Shape:
    """An object's class and its whole box, the hidden part included."""

    label: int
    x: int
    y: int
    width: int
    height: int


def draw_scene(seed: int) -> tuple[np.ndarray, list[Shape]]:
    """Returns an RGB image and its shapes, back to front. Each is at least half visible."""
    random = np.random.RandomState(seed)
    image = _background(random)
    labels = random.permutation(len(CLASSES))[:CLASSES_A_SCENE]
    shapes: list[Shape] = []
    owner = np.full((HEIGHT, WIDTH), TRIES)  # The shape that shows at each pixel; TRIES for none.
    may_hide = np.full(TRIES + 1, WIDTH * HEIGHT)  # How many more pixels each shape may lose.
    for _ in range(TRIES):
        shape = _random_shape(random, int(labels[random.randint(CLASSES_A_SCENE)]))
        mask = _mask(shape)
        window = np.s_[shape.y : shape.y + shape.height, shape.x : shape.x + shape.width]
        hidden = np.bincount(owner[window][mask], minlength=len(may_hide))
        if (hidden > may_hide).any():
            continue
        may_hide -= hidden
        may_hide[len(shapes)] = mask.sum() // 2
        owner[window][mask] = len(shapes)
        colour = random.randint(70, 256, size=3)
        image[window][mask] = colour // 4
        image[window][_interior(mask)] = colour
        shapes.append(shape)
    return image, shapes


def _background(random: np.random.RandomState) -> np.ndarray:
    top, bottom = random.randint(150, 240, size=(2, 1, 1, 3))
    rows = np.arange(HEIGHT)[:, None, None]
    return (top + (bottom - top) * rows // HEIGHT).astype(np.uint8).repeat(WIDTH, axis=1)


def _random_shape(random: np.random.RandomState, label: int) -> Shape:
    size = random.randint(MIN_SIDE, MAX_SIDE + 1)
    width, height = np.maximum(size * random.randint(60, 101, size=2) // 100, MIN_SIDE).tolist()
    x, y = random.randint(WIDTH - width + 1), random.randint(HEIGHT - height + 1)
    return Shape(label, int(x), int(y), width, height)


def _mask(shape: Shape) -> np.ndarray:
    width, height = shape.width, shape.height
    u, v = _offsets(width) * height, _offsets(height) * width
    return _SHAPES[CLASSES[shape.label]](u[None, :], v[:, None], width * height)


def _offsets(side: int) -> np.ndarray:
    """Half pixels from the centre to each pixel's nearer edge, so that tips reach the box."""
    centres = 2 * np.arange(side, dtype=np.int64) + 1 - side
    return centres - np.sign(centres)


def _interior(mask: np.ndarray) -> np.ndarray:
    padded = np.pad(mask, 1)
    return padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
