"""The plots of the table of whole detectors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mmdet_asap.measure import plots
from mmdet_asap.measure.timed import STAGES


def stage_bars(rows: Sequence[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(8, 1.6 + 0.35 * len(rows)), layout='constrained')
    panel, left = figure.subplots(), np.zeros(len(rows))
    for color, (stage, title) in enumerate(STAGES.items()):
        ms = [row.get(stage, 0) for row in rows]
        if any(ms):
            panel.barh(range(len(rows)), ms, left=left, label=title, color=f'C{color}')
            left += ms
    panel.set_yticks(range(len(rows)), [plots.literal(row['config']) for row in rows])
    panel.set(xlabel='ms an image', xlim=(0, 1.03 * left.max()))
    panel.invert_yaxis()
    figure.legend(loc='outside upper center', ncols=4, fontsize=8)
    return figure


def fps_against_map(rows: Sequence[dict[str, Any]]) -> Figure:
    figure, (panel,) = plots.panels(1)
    for index, row in enumerate(rows):
        error = row['fps'] * (row['spread_ms'] or 0) / row['ms']
        style = dict(fmt='os^Dv'[index % 5], fillstyle='none', capsize=3)
        panel.errorbar(
            row['fps'], row['ap'], xerr=error, label=plots.literal(row['config']), **style
        )
    panel.set(xlabel='FPS, with its 95% margin', ylabel='mAP')
    panel.set_xlim(left=0)
    panel.margins(y=0.2)
    panel.legend(fontsize=8)
    return figure
