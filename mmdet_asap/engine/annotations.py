"""Checks that a run's annotation files agree with its config and with each other, before it starts.

MMDetection gives label i to the i-th category of each file whose name is among the classes.
"""

import contextlib
import io
import os
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from mmengine.evaluator import Evaluator
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.registry import DATASETS
from mmengine.runner import Runner

from mmdet_asap.engine.coco_readers import CheckedMetric, Labels, checked_data, checked_metrics
from mmdet_asap.errors import InputError
from mmdet_asap.hosts.swap import swap


def check_annotations(runner: Runner) -> None:
    """Makes a Runner that has yet to build its loops read its COCO files through our checks."""
    swap(runner, _CheckedRunner)
    runner.register_hook(AnnotationCheckHook())


def checked_dataset(settings: dict[str, Any]) -> Any:
    """A data set that is read through the same checks, for use without a Runner."""
    settings = checked_data(settings)
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints.
        dataset = DATASETS.build(settings)
    _report(list(_labels_of(dataset)))
    return dataset


class _CheckedRunner:
    """Changes the types only as they are built, so that the dumped config stays the user's."""

    def build_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        dataloader = checked_data(dataloader)
        return super().build_dataloader(dataloader, *args, **kwargs)  # type: ignore[misc]

    def build_evaluator(self, evaluator: Any) -> Any:
        return super().build_evaluator(checked_metrics(evaluator))  # type: ignore[misc]


class AnnotationCheckHook(Hook):
    """CocoMetric would first look at the ground truth after the run."""

    def before_train(self, runner: Runner) -> None:
        files = list(_labels_of(runner.train_dataloader.dataset))
        scored = []
        if runner.val_loop:
            scored = _ground_truth(runner.val_dataloader.dataset, runner.val_evaluator)
        _report(files + scored)
        for trained in files:
            for other in files + scored:
                _refuse_other_order(trained, other, scored=other in scored)

    def before_test(self, runner: Runner) -> None:
        _report(_ground_truth(runner.test_dataloader.dataset, runner.test_evaluator))


def _labels_of(dataset: Any) -> Iterator[Labels]:
    """What was read for a data set, or for those that it wraps."""
    if getattr(dataset, 'file_labels', None):
        yield dataset.file_labels
    elif hasattr(dataset, 'datasets'):
        for part in dataset.datasets:
            yield from _labels_of(part)
    elif hasattr(dataset, 'dataset'):
        yield from _labels_of(dataset.dataset)


def _report(files: list[Labels]) -> None:
    for note in dict.fromkeys(note for labels in files for note in labels.notes):
        MMLogger.get_current_instance().warning(note)


def _ground_truth(dataset: Any, evaluator: Evaluator) -> list[Labels]:
    """The files that the metrics score against."""
    files = []
    for metric in evaluator.metrics:
        if not isinstance(metric, CheckedMetric):
            continue
        if metric.file is None:
            own = list(_labels_of(dataset))
        else:
            own = [metric.prepare()]
            if type(evaluator) is Evaluator:  # Others give each metric a part of the data set.
                _compare_images(dataset, metric, own[0])
        if own and not metric.format_only and not any(labels.objects for labels in own):
            raise InputError(
                f'{own[0].path} has no objects of the config\'s classes under "annotations", '
                'crowds apart, so there is no mAP. Give a labelled file, or only write results, '
                f'with format_only and outfile_prefix. {" ".join(own[0].notes)}'.rstrip()
            )
        files += own
    return files


def _compare_images(dataset: Any, metric: CheckedMetric, labels: Labels) -> None:
    """A config names the file twice, and a user often changes only one."""
    if metric.format_only or not any(_labels_of(dataset)):
        return
    listed, run = metric._coco_api.imgs, set()
    for info in map(dataset.get_data_info, range(len(dataset))):
        key, path = info['img_id'], info['img_path']
        name = listed[key]['file_name'] if key in listed else ''
        if key not in listed or _stem(name or path) != _stem(path):
            theirs = f'gives that id to {name}' if name else 'lacks that id'
            raise InputError(
                f"The data set has {path} as image {key!r}, but the evaluator's {labels.path} "
                f'{theirs}. Give both the same ann_file.'
            )
        run.add(key)
    if len(run) < len(listed):
        labels.notes.append(
            f'The data set has {len(run):,} of the {len(listed):,} images in {labels.path}. '
            'mAP counts the objects of the others as missed.'
        )


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _refuse_other_order(trained: Labels, other: Labels, scored: bool) -> None:
    if trained.classes != other.classes or not other.by_class:
        return
    for label, (name, theirs) in enumerate(zip_longest(trained.names, other.names)):
        if name is not None and name != theirs and (scored or theirs is not None):
            raise InputError(
                f'Label {label} is {name!r} in {trained.path}, but '
                f'{"absent" if theirs is None else repr(theirs)} in {other.path}. List the same '
                '"categories" in both files, in the order of metainfo.classes.'
            )
