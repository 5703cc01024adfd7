"""The report's pictures."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image, ImageOps

from mmdet_asap.coco.arrays import Annotations
from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath
from mmdet_asap.rescoring.results import RescoredResults

_MOST_BOXES = 200
_MOST_CAPTIONS = 6
_PANEL_INCHES = 2.8


def draw_cooccurrence(matrix: np.ndarray, names: Sequence[str]) -> Figure:
    side = 4.5 + 0.14 * len(names)
    figure = Figure((side + 1, side), layout='constrained')
    axes = figure.subplots()
    # On a linear scale the diagonal would hide the rest.
    cells = axes.imshow(matrix, cmap='Blues', norm=PowerNorm(0.5, 0, max(matrix.max(), 0.1)))
    names = [name[:30] for name in names]
    axes.set_xticks(range(len(names)), names, rotation=90, fontsize=8, parse_math=False)
    axes.set_yticks(range(len(names)), names, fontsize=8, parse_math=False)
    axes.set(title='Co-occurrence', ylabel='In an image that holds', xlabel='other objects of')
    figure.colorbar(cells, shrink=0.6, label='mean number')
    return figure


def draw_changes(
    results: RescoredResults,
    distances: Mapping[int, float],
    least_score: float,
    title: str,
    image_root: StrPath | None,
) -> Figure:
    """Each image of `distances` three times: before, after and ground truth."""
    truth, found = results.truth, results.detections
    names = [name[:20] for name in truth.categories.values()]
    across = min(2, len(distances))
    down = math.ceil(len(distances) / across)
    height = down * _PANEL_INCHES * 0.85 + 0.7
    figure = Figure((3 * across * _PANEL_INCHES, height))
    figure.suptitle(title, y=1 - 0.1 / height)
    margins = dict(left=0.01, right=0.99, bottom=0.1 / height, top=1 - 0.7 / height)
    grid = figure.add_gridspec(down, 3 * across, wspace=0.05, hspace=0.2, **margins)
    for place, (image, distance) in enumerate(distances.items()):
        picture = _read_picture(truth, image, image_root) if image_root else None
        rows, true = (slice(*part.starts[image : image + 2]) for part in (found, truth))
        name = f'Image {truth.image_ids[image]}'[:28]
        titles = f'{name}: before', f'after (distance {distance:.3f})', 'ground truth'
        panels = [figure.add_subplot(grid[3 * place + column]) for column in range(3)]
        for axes, text in zip(panels, titles, strict=True):
            _draw_frame(axes, text, truth.sizes[image], picture)
        # Both panels show the same boxes, so that each score can be followed.
        strength = np.maximum(found.scores[rows], results.scores[rows])
        order = np.argsort(-strength, kind='stable')[: np.count_nonzero(strength > least_score)]
        boxes, labels = found.boxes[rows][order], found.labels[rows][order]
        for axes, scores in zip(panels, (found.scores, results.scores), strict=False):
            shown = scores[rows][order]
            captions = {i: f'{names[labels[i]]} {score:.2f}' for i, score in enumerate(shown)}
            _draw_boxes(axes, boxes, labels, 0.4 + 3.6 * shown, captions)
        labels, crowd = truth.labels[true], truth.crowd[true]
        captions = {i: names[labels[i]] for i in np.unique(labels, return_index=True)[1]}
        _draw_boxes(panels[2], truth.boxes[true], labels, np.where(crowd, 0.6, 2), captions)
    return figure


def _read_picture(truth: Annotations, image: int, root: StrPath) -> Image.Image:
    name, key = truth.file_names[image], truth.image_ids[image]
    if name is None:
        raise InputError(f'{truth.path}: image {key!r} has no file_name. Leave out --image-root.')
    try:
        with Image.open(Path(root, name)) as stored:
            picture = ImageOps.exif_transpose(stored).convert('RGB')
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f'Cannot read image {key!r} ({error}). Correct --image-root, or leave it out.'
        ) from None
    picture.thumbnail((512, 512))
    return picture


def _draw_frame(axes: Axes, title: str, size: np.ndarray, picture: Image.Image | None) -> None:
    width, height = size
    if picture is not None:
        axes.imshow(picture, extent=(0, width, height, 0))
    axes.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[], aspect=1, facecolor='0.95')
    axes.set_title(title, fontsize=9, parse_math=False)


def _draw_boxes(
    axes: Axes,
    boxes: np.ndarray,
    labels: np.ndarray,
    widths: np.ndarray,
    captions: Mapping[int, str],
) -> None:
    colours = colormaps['tab10'](labels % 10)
    for box, colour, width in zip(boxes[:_MOST_BOXES], colours, widths, strict=False):
        axes.add_patch(Rectangle(box[:2], *box[2:], fill=False, color=colour, lw=width))
    right, bottom = axes.get_xlim()[1], axes.get_ylim()[0]
    line = max(bottom * 0.075, right * 0.055)
    taken: list[tuple[float, float]] = []
    for index, text in islice(captions.items(), _MOST_CAPTIONS):
        corner = np.clip(boxes[index, :2], 0, (right, bottom))
        x = min(corner[0], max(0, right - 5 * line))
        # Duplicates share a corner, so a caption takes the free line nearest above its box.
        lines = np.arange(corner[1] % line + line, bottom, line)
        free = [
            y
            for y in lines
            if all(abs(x - u) > 6 * line or abs(y - v) > 0.99 * line for u, v in taken)
        ]
        y = min(free, key=lambda y: abs(y - corner[1] + line / 4), default=corner[1])
        taken.append((x, y))
        axes.plot((x, corner[0]), (y, corner[1]), ':', color=colours[index], lw=0.8)
        box = dict(facecolor=colours[index], edgecolor='none', pad=1)
        axes.text(x, y, text, color='white', size=7, va='bottom', parse_math=False, bbox=box)
