"""What a rescorer changes: the analyses of "Seeing without Looking", on a user's own results.

Shapes: I images, C classes.
"""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from mmdet_asap.coco.arrays import Annotations, image_of_rows
from mmdet_asap.coco.matching import find_overlaps, match_targets
from mmdet_asap.files import StrPath, refuse_foreign, replacing
from mmdet_asap.measure.report import SOFTWARE, Column, Table, escape, printable
from mmdet_asap.measure.rescoring.figures import draw_changes, draw_cooccurrence
from mmdet_asap.rescoring.results import RescoredResults

FILES = ('report.md', 'report.json', 'cooccurrence.png', 'most_changed.png', 'most_changed_few.png')

_TITLE = '# Rescoring report'
_FEW_DETECTIONS = 4
_LEAST_SCORE = 0.2
_MOST_CLASSES_IN_MATRIX = 120


def cooccurrence(truth: Annotations, labels: np.ndarray) -> np.ndarray:
    """Eq. 10: entry (i, j) is the mean number of other objects of j in an image that holds i."""
    objects = ~truth.crowd
    places = image_of_rows(truth.starts)[objects], truth.labels[objects]
    shape = len(truth.image_ids), len(truth.categories)
    counts = csr_matrix((np.ones(objects.sum()), places), shape)[:, labels]
    holds = counts.sign().T
    return (holds @ counts).toarray() / np.asarray(holds.sum(1)) - np.eye(len(labels))


def cosine_distances(before: np.ndarray, after: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Eq. 11, (I,): between each image's two vectors of scores, and 0 where one is all zero."""
    dot, old, new = (
        np.bincount(image_of_rows(starts), a * b, len(starts) - 1)
        for a, b in ((before, after), (before, before), (after, after))
    )
    norms = np.sqrt(old * new)
    return 1 - np.divide(dot, norms, out=np.ones(len(dot)), where=norms > 0)


def check_folder(folder: Path) -> None:
    """Refuses a folder in which a report would replace a user's file."""
    page, kind = folder / 'report.md', 'part of a rescoring report'
    refuse_foreign(page, rf'\A{_TITLE}\n\n(Rescored|Kept the original scores of) [\d,]+ de', kind)
    refuse_foreign(folder / 'report.json', r'\n "most_changed": \[.*\n "most_changed_few": ', kind)
    shown = page.read_bytes() if page.is_file() else b''
    for name in FILES[2:]:
        # Release 0.1's pictures have only matplotlib's name, and are known by its page.
        makers = 'mmdet-asap|Matplotlib' if f']({name})'.encode() in shown else 'mmdet-asap'
        refuse_foreign(folder / name, rf'Software\0({makers})', kind)


def write_report(
    results: RescoredResults, folder: StrPath, image_root: StrPath | None, top: int
) -> str:
    """Write `FILES`, but for figures with nothing to show, and return the text of the tables."""
    truth, numbers, figures = results.truth, {}, {}
    lines = results.summary()
    if truth.has_labels:
        numbers = _accuracy(results)
        lines += [f'With the targets as scores: {numbers["AP"]["ceiling"]:.2f}.']
        objects = results.box_ap.objects
        commonest = np.argsort(-objects, kind='stable')[:_MOST_CLASSES_IN_MATRIX]
        labels = np.sort(commonest[objects[commonest] > 0])
        names = np.array(list(truth.categories.values()))[labels].tolist()
        matrix = cooccurrence(truth, labels)
        numbers['cooccurrence'] = {'classes': names, 'matrix': matrix.tolist()}
        figures['cooccurrence.png'] = draw_cooccurrence(matrix, names)

    starts, before = results.detections.starts, results.detections.scores
    distances = cosine_distances(before, results.scores, starts)
    ranking = np.argsort(-distances, kind='stable')[: np.count_nonzero(distances > 1e-9)]
    visible = np.isin(
        ranking, image_of_rows(starts)[np.maximum(before, results.scores) > _LEAST_SCORE]
    )
    few = np.diff(starts)[ranking] <= _FEW_DETECTIONS
    for key, images, least_score, title in (
        ('most_changed', ranking[visible], _LEAST_SCORE, f'boxes ever above {_LEAST_SCORE}'),
        ('most_changed_few', ranking[few], -1, f'of those with up to {_FEW_DETECTIONS} detections'),
    ):
        chosen = {image: distances[image] for image in images[:top]}
        numbers[key] = [{'image_id': truth.image_ids[i], 'distance': d} for i, d in chosen.items()]
        if chosen:
            title = f'The most changed images, {title}'
            figures[f'{key}.png'] = draw_changes(results, chosen, least_score, title, image_root)

    page = [_TITLE, '', *(f'{escape(line)}  ' for line in lines)]
    page += _table(numbers.get('classes', []), True)
    page += [f'\n![{Path(name).stem}]({name})' for name in figures]
    texts = {'report.md': '\n'.join(page), 'report.json': json.dumps(numbers, indent=1)}
    # No file takes its place until all are written.
    with ExitStack() as stack:
        for name, text in texts.items():
            stack.enter_context(replacing(Path(folder, name))).write_text(f'{text}\n', 'utf-8')
        for name, figure in figures.items():
            figure.savefig(stack.enter_context(replacing(Path(folder, name))), metadata=SOFTWARE)
    return '\n'.join([*map(printable, lines), *_table(numbers.get('classes', []), False)])


def _accuracy(results: RescoredResults) -> dict[str, Any]:
    """AP before, after and at the ceiling: overall, and by class from the largest gain down."""
    box_ap, overlaps = results.box_ap, find_overlaps(results.detections, results.truth)
    columns = {
        'before': box_ap.per_class(results.detections.scores),
        'after': box_ap.per_class(results.scores),
        'ceiling': box_ap.per_class(match_targets(overlaps, len(results.scores))),
    }
    classes: list[dict[str, Any]] = [
        {'id': key, 'name': name, 'objects': int(box_ap.objects[label])}
        | {column: values[label] for column, values in columns.items()}
        for label, (key, name) in enumerate(results.truth.categories.items())
        if box_ap.objects[label]
    ]
    return {
        'AP': {column: np.nanmean(values) for column, values in columns.items()},
        'classes': sorted(classes, key=lambda row: row['before'] - row['after']),
    }


def _table(classes: list[dict[str, Any]], for_page: bool) -> list[str]:
    rows = [dict(row, change=row['after'] - row['before']) for row in classes]
    aps = [Column(key, key.capitalize(), 2) for key in ('before', 'after', 'change', 'ceiling')]
    table = Table('', '', [Column('name', 'Class'), Column('objects', 'Objects'), *aps], rows)
    return ['', *table.lines(for_page)] if rows else []
