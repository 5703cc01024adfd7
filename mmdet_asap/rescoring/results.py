"""Applies a rescorer to a results file."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mmdet_asap.files import StrPath
from mmdet_asap.rescoring.coco import (
    Annotations,
    Detections,
    doubts,
    read_annotations,
    read_detections,
    with_categories,
)
from mmdet_asap.rescoring.files import read_entries, write_entries
from mmdet_asap.rescoring.precision import BoxAP
from mmdet_asap.rescoring.rescorer import Rescorer


@dataclass
class RescoredResults:
    source: StrPath
    rescorer: Rescorer
    truth: Annotations
    detections: Detections
    scores: np.ndarray  # (D,) the new ones
    unlisted: int  # detections on images that `truth` does not list
    seconds: float  # spent in the rescorer

    @cached_property
    def box_ap(self) -> BoxAP:
        return BoxAP(self.detections, self.truth)

    def summary(self) -> list[str]:
        images = np.count_nonzero(np.diff(self.detections.starts))
        what = f'{len(self.scores):,} detections on {images:,} images'
        if self.rescorer.keep_scores:
            lines = [f'Kept the original scores of {what}: validation showed no gain.']
        else:
            lines = [f'Rescored {what} in {self.seconds:.2f} s.']
        if self.unlisted:
            lines.append(
                f'Left {self.unlisted:,} detections unchanged: '
                f'{self.truth.path} does not list their images.'
            )
        lines += doubts(self.source, self.detections, self.truth) + self._strangers()
        if not self.truth.has_labels:
            return [*lines, f'No AP: the images of {self.truth.path} have no objects to score.']
        before, after = self.box_ap(self.detections.scores), self.box_ap(self.scores)
        return [*lines, f'Box AP: {before:.2f} before, {after:.2f} after ({after - before:+.2f}).']

    def write(self, path: StrPath) -> None:
        """Copy the results file, with the new scores."""
        write_entries(path, self._entries())

    def _strangers(self) -> list[str]:
        """Where there are no objects, only this can show that the labels are shifted."""
        ids, known = list(self.truth.categories), set(self.rescorer.detected)
        found = {ids[label] for label in np.unique(self.detections.labels)}
        if found <= known or known <= found:
            return []
        new, absent = (
            next(key for key in ids if key in part) for part in (found - known, known - found)
        )
        return [
            f'{self.source} has the category {new!r} and lacks {absent!r}, unlike the results that '
            'the rescorer was trained on. Check that its labels are not shifted.'
        ]

    def _entries(self) -> Iterator[dict]:
        scores = np.full(len(self.scores) + self.unlisted, np.nan)
        if not self.rescorer.keep_scores:
            scores[self.detections.entries] = self.scores
        for entry, score, kept in zip(
            read_entries(self.source), scores, np.isnan(scores), strict=True
        ):
            yield entry if kept else {**entry, 'score': float(score)}


def rescore_results(model: StrPath, results: StrPath, annotations: StrPath) -> RescoredResults:
    rescorer = Rescorer.load(model)
    truth = with_categories(read_annotations(annotations), rescorer.categories, str(model))
    (detections,), unlisted = read_detections(results, [truth])
    start = time.perf_counter()
    scores = rescorer.score(detections, truth)
    seconds = time.perf_counter() - start
    return RescoredResults(results, rescorer, truth, detections, scores, unlisted, seconds)
