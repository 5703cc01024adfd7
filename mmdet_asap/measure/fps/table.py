"""The table of whole detectors' times by stage, and its plots."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from mmdet_asap.measure import plots
from mmdet_asap.measure.report import Column, Report, Row, Table
from mmdet_asap.measure.subjects import LAYERS, STAGES, Subject
from mmdet_asap.measure.timing import margin

_COLUMNS = (
    Column('config', 'Config'),
    Column('gamma', 'Gamma', 2),
    Column('fps', 'FPS'),
    Column('ap', 'mAP', 1),
    Column('mask_ap', 'Mask mAP', 1),
    Column('ms', 'ms'),
    Column('spread_ms', '+/-'),
    *(Column(key, title) for key, title in STAGES.items()),
    Column('outside_layers', 'Outside %', 1),
)
_LEGEND = (
    'Times are means in ms an image, without loading it. +/- is the 95% margin of the total. '
    "Outside % is the time outside the backbone, the neck and the heads' own layers."
)


def put_table(subjects: Sequence[Subject], report: Report, notes: Sequence[str] = ()) -> None:
    rows = [_row(subject) for subject in subjects]
    on_ap = dict.fromkeys(own.truth.note(own.results) for own in subjects if own.truth)
    report.put(Table('fps', 'Whole detectors', _COLUMNS, rows, [_LEGEND, *on_ap, *notes]))
    report.plot('stages', _stage_bars(rows))
    points = {
        row['config']: (row['fps'], row['fps'] * (row['spread_ms'] or 0) / row['ms'], row['ap'], 0)
        for row in rows
        if 'ap' in row
    }
    if points:
        report.plot('map', plots.points(points, 'FPS, with its 95% margin', 'mAP'))


def _row(subject: Subject) -> Row:
    row = dict(config=subject.name, gamma=subject.gamma, **subject.row())
    # An image without detections has no masks, so any image may lack a stage.
    row |= {
        key: subject.mean(key)
        for key in dict.fromkeys(k for t in subject.times.values() for k in t)
    }
    row['spread_ms'] = margin(subject.series('ms'))
    if not subject.has_untimed_layers:
        row['outside_layers'] = 100 * (1 - subject.mean(*LAYERS) / row['ms'])
    return row


def _stage_bars(rows: Sequence[Row]) -> Figure:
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
