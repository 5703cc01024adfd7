"""The last step of a detector, in any framework: new scores, then thresholds, then sorting."""

import json
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..files import StrPath
from ..ops.by_class import Threshold, as_column, check_count, check_labels, read_threshold
from .batches import make_batch
from .rescorer import Rescorer

Categories = Mapping[Any, Any]  # each id's name, in the order of their file
Thresholds = float | Sequence[float] | Mapping[Any, float] | StrPath


class Classes(NamedTuple):
    """How a detector numbers its classes."""

    labels: int | None  # how many, with any background. None if that cannot be told.
    names: Sequence[str] = ()  # by label, if it knows them
    by_id: bool = False  # its labels follow the categories' ids, and not their file's order
    may_be_ids: bool = False  # they may be the ids themselves, or leave label 0 unused
    has_background: bool = False  # as label 0

    def places(self, categories: Categories, detected: Collection, source: str) -> np.ndarray:
        """Returns each label's place among the categories, or -1 for a label that has none.

        A detector may also have only the categories that are `detected`.
        """
        ids, names, count = list(categories), list(categories.values()), self.labels
        if self.names and list(self.names) != names:
            uses = Counter(names)
            for name in self.names:
                if not uses[name] and source == 'final_score_thr':
                    raise InputError(f'The detector has the class {name!r}: add it to {source}.')
                if uses[name] != 1:
                    raise _other_classes(f'has the class {name!r}', categories, source)
            return np.array([names.index(name) for name in self.names])
        if self.may_be_ids and all(type(key) is int and key >= 0 for key in ids):
            if max(ids) + 1 == count:  # as in torchvision's COCO weights, whose ids have gaps
                places = np.full(max(ids) + 1, -1)
                places[ids] = np.arange(len(ids))
                return places
        fits = count in (None, len(ids), len(detected))
        skipped = [-1] * (self.has_background or (self.may_be_ids and not fits))
        count = len(ids) if count is None else count - len(skipped)
        if count not in (len(ids), len(detected)):
            raise _other_classes(f'has {count} classes', categories, source)
        order = [place for place, key in enumerate(ids) if count == len(ids) or key in detected]
        if self.by_id:
            order.sort(key=lambda place: (isinstance(ids[place], str), ids[place]))
        return np.array(skipped + order)


@dataclass(frozen=True)
class FinalScores:
    """A function of one image's detections. It keeps no state between calls."""

    classes: Classes
    rescorer: Rescorer | None = None
    path: str = ''  # the rescorer's, for messages
    sort: bool = True
    thresholds: Threshold | None = None
    categories: Categories | None = None  # of the thresholds. None: they follow the labels.

    @property
    def rescores(self) -> bool:
        return self.rescorer is not None and not self.rescorer.keep_scores

    @property
    def sorts(self) -> bool:
        return self.sort and self.rescores  # a head's own scores are in order

    @property
    def acts(self) -> bool:
        return self.rescores or self.thresholds is not None

    def with_rescorer(self, path: StrPath, sort: bool) -> 'FinalScores':
        return replace(self, rescorer=Rescorer.load(path), path=str(path), sort=sort)._checked()

    def with_thresholds(self, given: Thresholds | None) -> 'FinalScores':
        values, categories = read_thresholds(given)
        return replace(self, thresholds=values, categories=categories)._checked()

    def with_names(self, names: Sequence[str]) -> 'FinalScores':
        """MMDetection tells a detector its classes' names only after it is built."""
        # It puts COCO's 80 names on any checkpoint that has none.
        fits = len(names) == self.classes.labels or self.classes.labels is None
        return replace(self, classes=self.classes._replace(names=names)) if fits else self

    def rescorer_labels(self) -> np.ndarray:
        """Returns the rescorer's label for each of the detector's, or -1 for no class."""
        assert self.rescorer is not None
        return self.classes.places(self.rescorer.categories, self.rescorer.detected, self.path)

    def thresholds_by_label(self) -> Threshold | None:
        """Returns one threshold, or one for each of the detector's labels."""
        if not isinstance(self.thresholds, tuple):
            return self.thresholds
        if self.categories is None:
            return (-np.inf,) * self.classes.has_background + self.thresholds
        if None in self.categories.values() and not self.classes.by_id:
            raise InputError('final_score_thr has ids as keys: use the names of the classes.')
        if _are_names(self.categories) and not self.classes.names:
            hint = "set model.dataset_meta = dict(classes=[...]), or give thresholds.json's path."
            raise InputError(
                'final_score_thr has names as keys, but the detector does not know those of its '
                f'classes: {"use ids as keys." if self.classes.by_id else hint}'
            )
        places = self.classes.places(self.categories, self.categories, 'final_score_thr')
        return tuple(self.thresholds[place] if place >= 0 else -np.inf for place in places)

    def __call__(
        self, boxes: Tensor, scores: Tensor, labels: Tensor, size: Sequence[float]
    ) -> tuple[Tensor, Tensor]:
        """Returns the new scores of all detections, and the rows to keep, in their new order.

        `boxes` are (K, 4) corners in the pixels of the original image, whose (height, width) is
        `size`.
        """
        if self.rescores:
            scores = self._new_scores(boxes, scores, labels, size)
        own, floors = scores.detach().float(), self.thresholds_by_label()
        rows = torch.arange(len(own), device=own.device)
        if isinstance(floors, tuple):
            check_labels('final_score_thr', floors, labels)
            rows = rows[own > as_column(floors, own)[labels.long()]]
        elif floors is not None:
            rows = rows[own > floors]
        if self.sorts:
            rows = rows[(-own[rows]).argsort(stable=True)]  # which puts NaN last
        return scores, rows

    def state(self) -> dict[str, Any]:
        """Returns plain values for a pickle, so that it names none of our classes."""
        rescorer = self.rescorer and self.rescorer.content()
        return {**vars(self), 'classes': self.classes._asdict(), 'rescorer': rescorer}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> 'FinalScores':
        rescorer = state['rescorer'] and Rescorer.from_content(state['rescorer'], state['path'])
        return cls(**{**state, 'classes': Classes(**state['classes']), 'rescorer': rescorer})

    def _checked(self) -> 'FinalScores':
        """Refuses what can be seen to be wrong before the first image."""
        places = self.rescorer_labels() if self.rescorer else np.arange(0)
        count, is_list = self.classes.labels, isinstance(self.thresholds, tuple)
        if self.categories is not None:
            if self.classes.by_id or not _are_names(self.categories):
                self.thresholds_by_label()
        elif is_list and self.thresholds is not None:
            if count is not None:
                check_count('final_score_thr', self.thresholds, count - self.classes.has_background)
            if self.classes.by_id and (np.diff(places[places >= 0]) < 0).any():
                raise InputError(
                    f'This detector numbers its classes in another order than {self.path}, so a '
                    "list of thresholds is ambiguous: give thresholds.json's path, or a dict by id."
                )
        return self

    def _new_scores(
        self, own_boxes: Tensor, own_scores: Tensor, own_labels: Tensor, size: Sequence[float]
    ) -> Tensor:
        assert self.rescorer is not None
        boxes, scores = (own.detach().cpu().double().numpy() for own in (own_boxes, own_scores))
        scores, labels, places = scores.copy(), own_labels.cpu().numpy(), self.rescorer_labels()
        rows = np.flatnonzero(np.isfinite(scores) & np.isfinite(boxes).all(1))
        if len(rows) and (label := labels[rows].max()) >= len(places):
            raise _other_classes(f'predicts label {label}', self.rescorer.categories, self.path)
        rows = rows[places[labels[rows]] >= 0]
        if not len(rows):
            return own_scores
        rows = rows[np.argsort(-scores[rows], kind='stable')]
        boxes, counts, sizes = boxes[rows], np.array([len(rows)]), np.array([size[1::-1]])
        boxes[:, 2:] -= boxes[:, :2]
        batch = make_batch(boxes, scores[rows], places[labels[rows]], counts, sizes)
        scores[rows] = self.rescorer.score_batch(batch)
        # Half precision would tie many of the new scores.
        return torch.from_numpy(scores).float().to(own_scores.device)


def read_thresholds(given: Any) -> tuple[Threshold | None, Categories | None]:
    """Returns the values of a `final_score_thr`, and their categories if it names them."""
    categories = None
    if isinstance(given, str | os.PathLike):
        try:
            rows = json.loads(Path(given).expanduser().read_bytes())['classes']
            given, categories = [r['threshold'] for r in rows], {r['id']: r['name'] for r in rows}
        except (OSError, ValueError, LookupError, TypeError) as error:
            cause = getattr(error, 'strerror', 'it is not from `mmdet-asap thresholds`')
            raise InputError(
                f'Cannot read final_score_thr={str(given)!r}: {cause}. Give numbers, or the path '
                'of a thresholds.json.'
            ) from None
    elif isinstance(given, Mapping):
        categories = {key: key if isinstance(key, str) else None for key in given}
        given = list(given.values())
    return None if given is None else read_threshold('final_score_thr', given), categories


def _are_names(categories: Categories) -> bool:
    """Tells a dict by name from a file's categories, which have ids too."""
    return all(key == name for key, name in categories.items())


def _other_classes(fact: str, categories: Categories, source: str) -> InputError:
    names = [str(name or key) for key, name in categories.items()]
    shown = ', '.join(names[:3]) + (' ...' if len(names) > 3 else '')
    return InputError(
        f'The detector {fact}, but {source} was made for {len(names)} other classes ({shown}). '
        "Make it again from this detector's results and categories."
    )
