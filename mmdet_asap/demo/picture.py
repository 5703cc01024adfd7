"""Draw greedy's detections beside ASAP's."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from PIL import Image

from mmdet_asap.analysis.fps.compare import ACCELERATED, STOCK
from mmdet_asap.demo.compare import Comparison
from mmdet_asap.files import replacing

MIN_SCORE = 0.5
SCENES = 2

Colour = tuple[float, float, float]


def save_picture(comparison: Comparison, detector: str, path: Path) -> None:
    """Save the first scenes, one a row, with boxes coloured by class."""
    runs, dataset = comparison
    colours = [(r / 255, g / 255, b / 255) for r, g, b in dataset.metainfo['palette']]
    rows = min(SCENES, len(runs[STOCK].detections))
    figure = Figure(figsize=(12, 4.7 * rows + 0.7), layout='constrained')
    grid = figure.subplots(rows, 2, squeeze=False)
    for column, (name, step) in enumerate({'Greedy NMS': STOCK, 'ASAP-NMS': ACCELERATED}.items()):
        for row in range(rows):
            scene = dataset.get_data_info(row)
            _draw(grid[row, column], scene, runs[step].detections[row], name, colours)
    figure.suptitle(f'{detector}: detections that score {MIN_SCORE} or more')
    legend = [
        Patch(fill=False, edgecolor=colour, linewidth=2, label=name)
        for name, colour in zip(dataset.metainfo['classes'], colours, strict=True)
    ]
    figure.legend(handles=legend, loc='outside lower center', ncols=len(legend), frameon=False)
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=100)


def _draw(
    axes: Axes, scene: dict[str, Any], detections: np.ndarray, name: str, colours: list[Colour]
) -> None:
    with Image.open(scene['img_path']) as image:
        # Faded, so that the boxes stand out. The extent puts pixel edges on whole numbers.
        axes.imshow(image, alpha=0.45, extent=(0, image.width, image.height, 0))
    found = detections[detections[:, 4] >= MIN_SCORE]
    for x1, y1, x2, y2, _, label in found.tolist():
        colour = colours[int(label)]
        axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=colour, lw=1.5))
    axes.set_title(f'{name}: {len(found)} boxes for {len(scene["instances"])} objects')
    axes.set_axis_off()
