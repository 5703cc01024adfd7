"""Applies a rescorer to a results file."""

import time
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mmdet_asap.coco.arrays import (
    Annotations,
    Detections,
    notes_on,
    read_annotations,
    read_detections,
    with_categories,
)
from mmdet_asap.coco.entries import read_json, write_entries
from mmdet_asap.coco.matching import BoxAP
from mmdet_asap.files import StrPath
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
        lines += notes_on(self.source, self.detections, self.truth)
        if not self.truth.has_labels:
            return [*lines, f'No AP: the images of {self.truth.path} have no objects to score.']
        before, after = self.box_ap(self.detections.scores), self.box_ap(self.scores)
        return [*lines, f'Box AP: {before:.2f} before, {after:.2f} after ({after - before:+.2f}).']

    def write(self, path: StrPath) -> None:
        """Copies the results file, with the new scores."""
        entries = read_json(self.source)
        if not self.rescorer.keep_scores:
            for place, score in zip(self.detections.entries, self.scores.tolist(), strict=True):
                entries[place]['score'] = score
        write_entries(path, entries)


def rescore_results(model: StrPath, results: StrPath, annotations: StrPath) -> RescoredResults:
    rescorer = Rescorer.load(model)
    truth = with_categories(read_annotations(annotations), rescorer.categories, str(model))
    (detections,), unlisted = read_detections(results, [truth])
    start = time.perf_counter()
    scores = rescorer.score(detections, truth)
    seconds = time.perf_counter() - start
    return RescoredResults(results, rescorer, truth, detections, scores, unlisted, seconds)
