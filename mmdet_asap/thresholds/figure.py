"""Each class's curves, with its threshold."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from mmdet_asap.markdown import printable
from mmdet_asap.thresholds.choice import Choice
from mmdet_asap.thresholds.curves import Curve

MOST_PANELS = 120
_GRID = np.linspace(0, 1, 201)


def draw_curves(classes: Sequence[tuple[str, Curve, Choice]]) -> Figure:
    """A panel for each of the commonest classes, in their given order."""
    commonest = np.argsort([-curve.objects for _, curve, _ in classes], kind='stable')
    shown = [classes[place] for place in sorted(commonest[:MOST_PANELS])]
    across = min(len(shown), max(4, math.ceil(math.sqrt(len(shown)))))
    width, height = 2.6 * max(across, 2) + 0.6, 2.1 * math.ceil(len(shown) / across) + 1
    figure = Figure((width, height))
    margins = dict(left=0.5 / width, right=1 - 0.2 / width, bottom=0.6 / height)
    grid = figure.add_gridspec(
        math.ceil(len(shown) / across), across, hspace=0.5, top=1 - 0.85 / height, **margins
    )
    for place, (name, curve, (threshold, flag)) in enumerate(shown):
        axes = figure.add_subplot(grid[place], xlim=(0, 1), ylim=(-0.02, 1.02))
        for label, values in zip(('precision', 'recall', 'F1'), curve.rates(_GRID), strict=True):
            axes.plot(_GRID, values, label=label)
        axes.axvline(threshold, color='black', linestyle=':', label='chosen')
        axes.set(xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
        title = f'{printable(name)[:20]}: {threshold:.3g}\n{flag or f"{curve.objects:,} objects"}'
        axes.set_title(title, size=9, color='C3' if flag else 'black', y=1, parse_math=False)
    figure.legend(handles=list(axes.lines), loc='upper center', ncols=4, frameon=False)
    figure.supxlabel('score threshold', size=10, y=0.1 / height)
    return figure
