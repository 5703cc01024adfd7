"""From two files to a table, a figure and the line for a config."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rich
from rich.table import Column, Table
from rich.text import Text

from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath, check_output, refuse_foreign, replacing
from mmdet_asap.markdown import printable
from mmdet_asap.rescoring.coco import Annotations, doubts, read_annotations, read_detections
from mmdet_asap.thresholds.choice import best_threshold, choose
from mmdet_asap.thresholds.curves import Curve, class_curves
from mmdet_asap.thresholds.figure import MOST_PANELS, draw_curves

_MARK = 'mmdet-asap thresholds'
_FLAGS = {
    'few objects': 'under {least} objects, so the threshold may not hold on other images',
    'precision not reached': 'no threshold gives that precision, so 1.0 drops the class',
    'no object found': 'no detection is right, so it has the threshold of all classes together',
    'no objects': 'nothing to measure, so it has the threshold of all classes together',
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
    refuse_foreign(numbers, '"final_score_thr"', 'from `mmdet-asap thresholds`')
    refuse_foreign(picture, _MARK, 'from `mmdet-asap thresholds`')
    truth = read_annotations(annotations)
    labels = _labels_of(classes, truth)
    (found,), unlisted = read_detections(detections, [truth])
    curves, pooled = class_curves(found, truth, labels, iou)
    if not pooled.right[-1]:
        raise InputError(
            f'None of the {int(pooled.said[-1]):,} detections in {detections} matches one of the '
            f'{pooled.objects:,} objects in {annotations}. Give results for labelled images, with '
            'boxes as x, y, w, h in pixels.'
        )
    for path in numbers, picture:
        check_output(path, [detections, annotations])

    choices = [choose(curve, pooled, precision, least_objects) for curve in curves]
    categories = list(truth.categories.items())
    rows: list[dict[str, Any]] = [
        dict(id=categories[label][0], name=categories[label][1], flag=choice.flag)
        | _facts(curve, choice.threshold)
        for label, curve, choice in zip(labels, curves, choices, strict=True)
    ]
    shared = best_threshold(pooled, pooled, precision)
    overall = None if shared is None else _facts(pooled, shared)
    values = [choice.threshold for choice in choices]
    content = dict(
        final_score_thr=values, precision=precision, iou=iou, classes=rows, one_for_all=overall
    )
    figure = draw_curves(list(zip((row['name'] for row in rows), curves, choices, strict=True)))
    with replacing(numbers) as text, replacing(picture) as image:
        text.write_text(json.dumps(content, indent=1) + '\n', 'utf-8')
        figure.savefig(image, metadata={'Software': _MARK})

    rich.print(_table(rows, overall, precision, iou))
    notes = [*_notes(rows, curves, least_objects), *doubts(detections, found, truth)]
    if unlisted:
        notes.append(f'Left out {unlisted:,} detections: {annotations} lacks their images.')
    print(*map(printable, notes), f'Wrote {numbers} and {picture}.', sep='\n')
    print("\nPaste this at the end of a config whose model has type='mmdet_asap.accelerated':")
    # A plain second `model = dict(...)` in one file would drop the first.
    print(f"model = dict(locals().get('model', {{}}), final_score_thr={values})")


def _labels_of(names: Sequence[str] | None, truth: Annotations) -> list[int]:
    """In the file's order, as MMDetection numbers them."""
    known = list(truth.categories.values())
    for name in names or ():
        if name not in known:
            raise InputError(f'{truth.path} has no category {name!r}. Correct --classes.')
    if not known:
        raise InputError(f'{truth.path} has no categories. Give annotations with objects.')
    return [label for label, name in enumerate(known) if not names or name in names]


def _facts(curve: Curve, threshold: float) -> dict[str, Any]:
    rates = curve.rates(threshold)._asdict()
    shares = {key: None if np.isnan(value) else float(value) for key, value in rates.items()}
    return dict(objects=curve.objects, threshold=threshold, **shares)


def _table(rows: list[dict[str, Any]], overall: Any, precision: float | None, iou: float) -> Table:
    aim = 'the best F1' if precision is None else f'a precision of {precision:g}'
    headers = 'Objects', 'Threshold', 'Precision', 'Recall', 'F1'
    table = Table(
        Column('Class', overflow='fold'),
        *(Column(header, justify='right', no_wrap=True) for header in headers),
        'Flag',
        title=f'Thresholds for {aim}, at IoU {iou:g}',
        box=None,
    )
    for row in rows + ([dict(overall, name='(one for all)', flag='')] if overall else []):
        shares = (row[key] for key in ('precision', 'recall', 'f1'))
        cells = ('-' if share is None else f'{share:.3f}' for share in shares)
        name = Text(printable(row['name']))
        table.add_row(name, f'{row["objects"]:,}', str(row['threshold']), *cells, row['flag'])
    return table


def _notes(rows: list[dict[str, Any]], curves: list[Curve], least: int) -> Iterator[str]:
    for flag, meaning in _FLAGS.items():
        if any(flag in row['flag'] for row in rows):
            yield f'{flag.capitalize()}: {meaning.format(least=least)}.'
    if silent := sum(not len(curve.scores) for curve in curves):
        yield (
            f'{silent} of the {len(rows)} categories have no detection. If the detector lacks '
            'them, name those that it has with --classes.'
        )
    if len(rows) > MOST_PANELS:
        yield f'The figure shows the {MOST_PANELS} commonest classes.'
