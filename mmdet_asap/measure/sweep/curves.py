"""The paper's Figure 5, with stock's line and a mark on the choice."""

import math
from collections.abc import Sequence

from matplotlib.figure import Figure

from mmdet_asap.measure import plots
from mmdet_asap.measure.report import Row

_TITLES = {
    'ap': 'mAP',
    'recall50': 'Recall at IoU 0.5',
    'ar': 'AR',
    'agreement': "% of stock's proposals",
    'ms': 'Proposals, ms',
    'model_ms': 'Whole model, ms',
}


def gamma_curves(rows: Sequence[Row], stock: Row, chosen: Row) -> Figure:
    """Exact NMS is gamma = 0. A choice that has no gamma is marked there too."""
    titles = {key: title for key, title in _TITLES.items() if key in chosen}
    columns = 3 if len(titles) != 4 else 2
    figure, axes = plots.panels(columns, math.ceil(len(titles) / columns))
    for panel in axes[len(titles) :]:
        panel.remove()
    for panel, (key, title) in zip(axes, titles.items(), strict=False):
        for color, (kept, own) in enumerate(plots.grouped(rows, 'kept').items()):
            curves = [row for row in own if row['method'] in ('exact', 'ASAP')]
            for strided, points in plots.grouped(curves, 'strided_above').items():
                label = f'{kept:,} kept' + (', strided' if strided else '')
                values = [row['gamma'] or 0 for row in points], [row.get(key) for row in points]
                panel.plot(*values, '.--' if strided else '.-', color=f'C{color}', label=label)
        label = f'stock, {stock["kept"]:,} kept'
        panel.axhline(stock.get(key, 100), color='black', ls=':', label=label)  # 100% its own
        label = plots.literal(f'choice: {chosen["setting"]}, {chosen["kept"]:,} kept')
        panel.plot(chosen['gamma'] or 0, chosen[key], 'k*', ms=14, fillstyle='none', label=label)
        panel.set(xlabel='gamma (0 is exact)', ylabel=title)
        if key == 'ms':
            panel.set_yscale('log')
        elif key == 'model_ms':
            panel.set_ylim(0, 1.1 * panel.get_ylim()[1])
    figure.legend(*axes[0].get_legend_handles_labels(), loc='outside upper center', ncols=5)
    return figure
