"""Draw greedy's detections beside ASAP's."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from mmdet.structures import DetDataSample
from PIL import Image

from mmdet_asap.demo.compare import Comparison
from mmdet_asap.files import replacing

MIN_SCORE = 0.5
SCENES = 2

Colour = tuple[float, float, float]


def save_picture(comparison: Comparison, detector: str, path: Path) -> None:
    """Save the first scenes, one a row, with boxes coloured by class."""
    colours = [(r / 255, g / 255, b / 255) for r, g, b in comparison.metainfo['palette']]
    rows = min(SCENES, len(comparison.stock.samples))
    figure = Figure(figsize=(12, 4.7 * rows + 0.7), layout='constrained')
    grid = figure.subplots(rows, 2, squeeze=False)
    rivals = {'Greedy NMS': comparison.stock, 'ASAP-NMS': comparison.fast}
    for column, (name, outcome) in enumerate(rivals.items()):
        for row in range(rows):
            _draw(grid[row, column], outcome.samples[row], name, colours)
    figure.suptitle(f'{detector}: detections that score {MIN_SCORE} or more')
    legend = [
        Patch(fill=False, edgecolor=colour, linewidth=2, label=name)
        for name, colour in zip(comparison.metainfo['classes'], colours, strict=True)
    ]
    figure.legend(handles=legend, loc='outside lower center', ncols=len(legend), frameon=False)
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=100)


def _draw(axes: Axes, sample: DetDataSample, name: str, colours: list[Colour]) -> None:
    with Image.open(sample.img_path) as image:
        # Faded, so that the boxes stand out. The extent puts pixel edges on whole numbers.
        axes.imshow(image, alpha=0.45, extent=(0, image.width, image.height, 0))
    found = sample.pred_instances[sample.pred_instances.scores >= MIN_SCORE]
    for (x1, y1, x2, y2), label in zip(found.bboxes.tolist(), found.labels.tolist(), strict=True):
        box = Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=colours[label], linewidth=1.5)
        axes.add_patch(box)
    axes.set_title(f'{name}: {len(found)} boxes for {len(sample.gt_instances)} objects')
    axes.set_axis_off()
