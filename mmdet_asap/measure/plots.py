"""Small figures, drawn with no display."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from mmdet_asap.measure.report import Row


def panels(columns: int, rows: int = 1, height: float = 3.4) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(max(3.9 * columns, 5.5), height * rows), layout='constrained')
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in axes:
        panel.grid(alpha=0.3)
    return figure, axes


def literal(text: str) -> str:
    """Keeps matplotlib from reading a user's name as a formula, or as one to hide."""
    return text.replace('$', r'\$').lstrip('_')


def grouped(rows: Iterable[Row], key: str) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def time_curves(rows: Sequence[Row], x: str, x_label: str) -> Figure:
    """Time against `x` on log axes: a panel for each series, and a curve for each method."""
    series = grouped([row for row in rows if row.get(x)], 'series')
    colors = {method: f'C{i}' for i, method in enumerate(grouped(rows, 'method'))}
    figure, axes = panels(len(series))
    for panel, (title, own) in zip(axes, series.items(), strict=True):
        for method, points in grouped(own, 'method').items():
            values = [row[x] for row in points], [row['ms'] for row in points]
            panel.loglog(*values, 'o-', markersize=3, color=colors[method], label=literal(method))
        panel.set(title=literal(title), xlabel=x_label, ylabel='ms')
    curves = {curve.get_label(): curve for panel in axes for curve in panel.lines}
    figure.legend(handles=list(curves.values()), loc='outside upper center', ncols=7, fontsize=7)
    return figure


def time_bars(rows: Sequence[Row]) -> Figure:
    """A bar for each row, on a log axis."""
    colors = {method: f'C{i}' for i, method in enumerate(grouped(rows, 'method'))}
    figure = Figure(figsize=(8, 0.8 + 0.22 * len(rows)), layout='constrained')
    panel = figure.subplots()
    names = [literal(f'{row["case"]}: {row["method"]}') for row in rows]
    shades = [colors[row['method']] for row in rows]
    panel.barh(range(len(rows)), [row['ms'] for row in rows], color=shades, log=True)
    panel.set_yticks(range(len(rows)), names, fontsize=8)
    panel.set(xlabel='ms', ylim=(len(rows) - 0.4, -0.6))
    panel.grid(axis='x', alpha=0.3)
    return figure


def points(marks: Mapping[str, Sequence[float]], x_label: str, y_label: str) -> Figure:
    """A mark for each name, at its x, the margin of x, its y and the margin of y.

    A y of NaN gives a dotted line at that x.
    """
    figure = Figure(
        figsize=(6 + max(map(len, marks)) / 16, max(4, len(marks) / 5)), layout='constrained'
    )
    panel = figure.subplots()
    for index, (name, (x, across, y, down)) in enumerate(marks.items()):
        marker, label = 'os^Dv<>'[index % 7], literal(name)
        style: dict[str, Any] = dict(color=f'C{index}', label=label)
        if math.isnan(y):
            panel.axvline(x, ls=':', **style)
        else:
            panel.errorbar(x, y, down or None, across or None, marker, mfc='none', **style)
    panel.set(xlabel=x_label, ylabel=y_label, xlim=(0, None))
    panel.margins(y=0.2)
    panel.grid(alpha=0.3)
    figure.legend(loc='outside right upper', fontsize=8)
    return figure
