"""Rescoring under a TTA model that was built around the detector, as in MMDetection's tools.

Such a model tells its detector nothing. It calls `test_step` on each view, zips the lists that
come back, merges the samples of each image, and assigns the merge to the first of them. So our
lists hold rescored samples, but when several of them are zipped they yield views with the
detector's own scores, and a view rescores what is assigned to it. Other merges get a warning.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakSet

Rescore = Callable[[Sequence[Any]], None]

_CURE = 'If a TTA model merges them, call attach_rescorer on that model.'


class Readers:
    """The iterators over one detector's results that are yet to start: `zip` makes all first."""

    def __init__(self, rescore: Rescore) -> None:
        self.rescore = rescore
        self.waiting: WeakSet[_Reader] = WeakSet()

    def start(self) -> None:
        readers = list(self.waiting)
        self.waiting.clear()
        lists = [reader.results[:] for reader in readers]
        zipped = len(lists) > 1
        # MMDetection's merge needs this key, and its plain test pipelines do not make it.
        augmented = all('flip' in sample for samples in lists for sample in samples)
        if zipped and augmented:
            for place in range(min(map(len, lists))):
                if any(len(reader.results.own[place][1]) for reader in readers):
                    merge = _Merge(self.rescore)
                    for reader, samples in zip(readers, lists, strict=True):
                        samples[place] = _view(samples[place], *reader.results.own[place], merge)
        elif (zipped or augmented) and all(lists):
            message = f'Views of an image may have been rescored one by one. {_CURE}'
            warnings.warn(message, stacklevel=3)
        for reader, samples in zip(readers, lists, strict=True):
            reader.samples = iter(samples)


class Results(list):
    """A batch's rescored samples."""

    own: Sequence[tuple[Any, Any]]  # for each, all its instances, and the detector's own scores
    readers: Readers | None = None  # None in a copy that mmengine makes by calling the type

    @classmethod
    def of(cls, samples: Sequence[Any], own: Sequence[Any], readers: Readers) -> 'Results':
        results = cls(samples)
        results.own, results.readers = own, readers
        return results

    def __iter__(self) -> Iterator[Any]:
        return _Reader(self, self.readers) if self.readers else super().__iter__()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (self[:],)


class _Reader(Iterator[Any]):
    def __init__(self, results: Results, readers: Readers) -> None:
        self.results, self.readers = results, readers
        self.samples: Any = None
        readers.waiting.add(self)

    def __next__(self) -> Any:
        if self.samples is None:
            self.readers.start()
        return next(self.samples)


class _Merge:
    """What the views of one image share."""

    def __init__(self, rescore: Rescore) -> None:
        self.rescore, self.done = rescore, False

    def __del__(self) -> None:
        if not self.done:
            warnings.warn(f'Views of an image were not rescored. {_CURE}', stacklevel=1)


class _View:
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == 'pred_instances':
            object.__setattr__(self, '__class__', type(self).__bases__[1])
            if merge := vars(self).pop('_merge', None):  # A clone has none.
                merge.done = True
                merge.rescore([self])


@functools.cache
def _view_class(kind: type) -> type:
    return type(kind.__name__, (_View, kind), {})


def _view(sample: Any, instances: Any, own_scores: Any, merge: _Merge) -> Any:
    view = sample.new()
    view.pred_instances = instances.new()
    view.pred_instances.scores = own_scores
    vars(view)['_merge'] = merge
    object.__setattr__(view, '__class__', _view_class(view.__class__))
    return view
