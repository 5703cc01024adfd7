"""Runs a demo detector stock and accelerated, prints the times, and draws the detections."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from PIL import Image
from rich import box
from rich.console import Console
from rich.table import Table

import mmdet_asap
from mmdet_asap.files import replacing
from mmdet_asap.hosts.mmdet.rpn import set_gamma
from mmdet_asap.measure.choices import choose
from mmdet_asap.measure.detectors import ConfigSubject, load_pair
from mmdet_asap.measure.fps.compare import ACCELERATED, STOCK, Step
from mmdet_asap.measure.subjects import STAGES, Inputs, take_turns

MIN_SCORE = 0.5
SCENES = 2
# What tells the picture from a user's: matplotlib drew it, at 1200 x 540 or 1200 x 1010 pixels.
PICTURE_MARK = r'\A.{12}IHDR\0\0\x04\xb0\0\0(\x02\x1c|\x03\xf2).{17}Software\0Matplotlib'
_TIMES = {
    **{key: STAGES[key] for key in ('proposals_ms', 'pooling_ms', 'final_nms_ms')},
    'ms': 'Whole model',
}

Colour = tuple[float, float, float]
Comparison = Mapping[Step, ConfigSubject]


def compare(config: str, *, images: int, gamma: float) -> Comparison:
    """Times a config of `configs/demo` on the CPU. `gamma` goes to the accelerated RPN."""
    inputs = Inputs([mmdet_asap.config(f'demo/{config}')], max_images=images)
    (choice,) = choose(inputs, ())
    stock, ours = load_pair(choice, inputs)
    set_gamma(ours.model, gamma)
    for index in (0, *range(images)):  # The first turn warms up, and the second replaces it.
        take_turns([stock, ours], index)
    return {STOCK: stock, ACCELERATED: ours}


def print_table(comparisons: Mapping[str, Comparison]) -> None:
    table = Table('', box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for heading in ('mAP', *_TIMES.values()):
        table.add_column(heading, justify='right')
    for name, runs in comparisons.items():
        table.add_row(name, style='bold')
        for step, run in runs.items():
            assert run.truth
            ap = run.truth.average_precision(run.results)['ap']
            table.add_row(f' {step.name}', f'{ap:.1f}', *_times(run, runs[STOCK]))
    Console().print(table)


def _times(run: ConfigSubject, stock: ConfigSubject) -> Iterator[str]:
    for key in _TIMES:
        ms, before = median(run.series(key)), median(stock.series(key))
        gain = f'{before / ms:.1f}x' if ms and run is not stock else ''
        yield f'{ms:.{1 if key == "ms" else 2}f} {gain:>5}' if ms else ''


def save_picture(runs: Comparison, detector: str, path: Path) -> None:
    """Saves the first scenes, one a row, with boxes coloured by class."""
    dataset = runs[STOCK].dataset
    colours = [(r / 255, g / 255, b / 255) for r, g, b in dataset.metainfo['palette']]
    rows = min(SCENES, len(runs[STOCK].results))
    figure = Figure(figsize=(12, 4.7 * rows + 0.7), layout='constrained')
    grid = figure.subplots(rows, 2, squeeze=False)
    for column, (name, step) in enumerate({'Greedy NMS': STOCK, 'ASAP-NMS': ACCELERATED}.items()):
        for row in range(rows):
            scene = dataset.get_data_info(row)
            _draw(grid[row, column], scene, runs[step].results[row].rows, name, colours)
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
