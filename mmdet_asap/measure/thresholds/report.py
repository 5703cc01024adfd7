"""`mmdet-asap thresholds`: from results and annotations to a table, a figure and a config line."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mmdet_asap.coco.arrays import Annotations, notes_on, read_annotations, read_detections
from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath, refuse_foreign, replacing
from mmdet_asap.measure.report import Column, Table, printable
from mmdet_asap.measure.thresholds.curves import (
    Choice,
    Curve,
    best_threshold,
    choose,
    class_curves,
    lacks_weak_detections,
)

_SOFTWARE = 'mmdet-asap thresholds'
_JSON_MARK = r'\A\{\n "final_score_thr": \[\n.*\n "classes": \[.*\n "one_for_all": '
_MOST_PANELS = 120
_GRID = np.linspace(0, 1, 201)
_COLUMNS = (
    Column('name', 'Class'),
    Column('objects', 'Objects'),
    *(
        Column(key, key.capitalize(), 3)
        for key in ('threshold', 'precision', 'recall', 'f1', 'flag')
    ),
)
_COMMON = 'so it has the threshold of all classes together'
_FLAG_MEANINGS = {
    'few objects': f'fewer than --min-objects, {_COMMON}',
    'precision not reached': 'no threshold gives that precision, so 1.0 drops the class',
    'no object found': f'no detection is right, {_COMMON}',
    'no objects': f'nothing to measure, {_COMMON}',
}


def report_thresholds(
    detections: StrPath,
    annotations: StrPath,
    folder: StrPath,
    *,
    precision: float | None,
    iou: float,
    least_objects: int,
    classes: Sequence[str] | None,
) -> None:
    numbers, picture = Path(folder, 'thresholds.json'), Path(folder, 'thresholds.png')
    refuse_foreign(numbers, _JSON_MARK, f'from `{_SOFTWARE}`')
    refuse_foreign(picture, rf'Software\0{_SOFTWARE}', f'from `{_SOFTWARE}`')
    truth = read_annotations(annotations)
    truth.require_labels()
    labels = _labels_of(classes, truth)
    (found,), unlisted = read_detections(detections, [truth])
    curves, pooled = class_curves(found, truth, labels, iou)
    if not pooled.right[-1]:
        raise InputError(
            f'None of the {int(pooled.kept[-1]):,} detections in {detections} matches one of the '
            f'{pooled.objects:,} objects in {annotations}. Give results for labelled images, with '
            'boxes as x, y, w, h in pixels.'
        )
    cuts = [
        lacks_weak_detections(curve, precision)
        for curve in curves
        if curve.objects >= least_objects
    ]
    if 2 * sum(cuts) > len(cuts):
        raise InputError(
            f'{detections} lacks the weak detections, so the best thresholds may lie below its '
            'scores. Write it again without final_score_thr, and with a low score_thr.'
        )

    choices = [choose(curve, pooled, precision, least_objects) for curve in curves]
    categories = list(truth.categories.items())
    rows: list[dict[str, Any]] = [
        dict(id=categories[label][0], name=categories[label][1], flag=choice.flag)
        | _rates_at(curve, choice.threshold)
        for label, curve, choice in zip(labels, curves, choices, strict=True)
    ]
    shared = best_threshold(pooled, pooled, precision)
    overall = None if shared is None else _rates_at(pooled, shared)
    values = [choice.threshold for choice in choices]
    content = dict(
        final_score_thr=values, precision=precision, iou=iou, classes=rows, one_for_all=overall
    )
    figure = _draw_curves(list(zip((row['name'] for row in rows), curves, choices, strict=True)))
    with replacing(numbers) as text, replacing(picture) as image:
        text.write_text(json.dumps(content, indent=1) + '\n', 'utf-8')
        figure.savefig(image, metadata={'Software': _SOFTWARE})

    aim = 'the best F1' if precision is None else f'a precision of {precision:g}'
    table = Table(
        '', '', _COLUMNS, rows + ([dict(overall, name='(one for all)')] if overall else [])
    )
    print(f'Thresholds for {aim}, at IoU {iou:g}', *table.lines(), sep='\n')
    notes = [*_notes(rows, curves), *notes_on(detections, found, truth)]
    if unlisted:
        notes.append(f'Left out {unlisted:,} detections: {annotations} lacks their images.')
    print(*map(printable, notes), f'Wrote {numbers} and {picture}.', sep='\n')
    print("\nPaste this at the end of a config whose model has type='mmdet_asap.accelerated':")
    # Of two categories with one name, the one with objects comes last.
    rows.sort(key=lambda row: row['objects'] > 0)
    by_name = dict.fromkeys(categories[label][1] for label in labels)
    by_name |= {row['name']: row['threshold'] for row in rows}
    # A plain second `model = dict(...)` in one file would drop the first.
    print(f"model = dict(locals().get('model', {{}}), final_score_thr={by_name!a})")


def _labels_of(names: Sequence[str] | None, truth: Annotations) -> list[int]:
    """The places of these classes among the file's categories. No names means all."""
    known = list(truth.categories.values())
    for name in names or ():
        if name not in known:
            raise InputError(f'{truth.path} has no category {name!r}. Correct --classes.')
    if not names:
        return list(range(len(known)))
    # Of two with one name, such as Roboflow's empty parent and a class, the one with objects.
    counts = np.bincount(truth.labels, minlength=len(known))
    places = {known[label]: int(label) for label in np.argsort(counts, kind='stable')}
    return [places[name] for name in names]


def _rates_at(curve: Curve, threshold: float) -> dict[str, Any]:
    rates = curve.rates(threshold)._asdict()
    shares = {key: None if np.isnan(value) else float(value) for key, value in rates.items()}
    return dict(objects=curve.objects, threshold=threshold, **shares)


def _notes(rows: list[dict[str, Any]], curves: list[Curve]) -> Iterator[str]:
    for flag, meaning in _FLAG_MEANINGS.items():
        if any(flag == row['flag'] for row in rows):
            yield f'{flag.capitalize()}: {meaning}.'
    if silent := sum(not len(curve.scores) for curve in curves):
        yield (
            f'{silent} of the {len(rows)} categories have no detection. If the detector lacks '
            'them, name those that it has with --classes.'
        )
    if len(rows) > _MOST_PANELS:
        yield f'The figure shows the {_MOST_PANELS} commonest classes.'


def _draw_curves(classes: Sequence[tuple[str, Curve, Choice]]) -> Figure:
    """A panel for each of the commonest classes, in their given order."""
    commonest = np.argsort([-curve.objects for _, curve, _ in classes], kind='stable')
    shown = [classes[place] for place in sorted(commonest[:_MOST_PANELS])]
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
