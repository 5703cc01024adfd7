"""Trains a rescorer on mmengine's Runner."""

import math
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import Config, print_log
from mmengine.dist import is_main_process
from mmengine.evaluator import Evaluator
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch.utils.data import Dataset

from mmdet_asap.coco.arrays import (
    Annotations,
    Detections,
    notes_on,
    read_annotations,
    read_detections,
    with_categories,
)
from mmdet_asap.coco.matching import BoxAP, find_overlaps, in_crowds, match_targets
from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath
from mmdet_asap.rescoring.base import build_network, check_counts
from mmdet_asap.rescoring.batches import gather
from mmdet_asap.rescoring.rescorer import Rescorer
from mmdet_asap.rescoring.selection import RescoredAP, SelectionHook

# In AP points. A gain that prints as 0.00 is none.
_LEAST_GAIN = 0.01
_VAL_BATCH_SIZE = 256
_RUNNER_KEYS = (
    'train_cfg optim_wrapper param_scheduler default_hooks custom_hooks load_from resume launcher '
    'env_cfg log_processor log_level visualizer randomness auto_scale_lr default_scope'
).split()
# Read here, or by the Runner from the config itself.
_OTHER_KEYS = (
    'model batch_size max_images selection work_dir custom_imports model_wrapper_cfg compile'
).split()


class Split(Dataset):
    """A data set of the images that have detections. An item is an index, for `collate`."""

    def __init__(self, detections: Detections, truth: Annotations, source: StrPath) -> None:
        self.detections, self.truth = detections, truth
        self.images = np.flatnonzero(np.diff(detections.starts))
        self.metainfo = {'classes': list(truth.categories.values())}
        self.notes = notes_on(source, detections, truth)
        truth.require_labels()
        if not len(self.images):
            raise InputError(
                f'{source} has no detection on the images of {truth.path}. '
                'Run the detector on them.'
            )
        overlaps = find_overlaps(detections, truth)
        targets = match_targets(overlaps, len(detections.scores))
        if not targets.any():
            raise InputError(
                f'No detection in {source} matches a box of {truth.path} (entry '
                f'{detections.entries[0]}, for one, has the bbox {detections.boxes[0].tolist()}). '
                'Check that both have boxes, as x, y, w, h in pixels, and the same category ids.'
            )
        self.targets = targets.astype(np.float32)
        self.weights = (~in_crowds(overlaps, targets)).astype(np.float32)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> int:
        return self.images[index]

    def collate(self, images: Sequence[int]) -> dict[str, Any]:
        batch, rows = gather(self.detections, self.truth, images)
        labels = {'targets': self.targets[rows], 'weights': self.weights[rows]}
        return {'inputs': batch, 'data_samples': {k: torch.tensor(v) for k, v in labels.items()}}

    def loader(self, batch_size: int, shuffle: bool) -> dict[str, Any]:
        """Returns a data loader's config. A sampler needs the ranks, which the Runner starts."""
        sampler = dict(type='DefaultSampler', shuffle=shuffle)
        return dict(dataset=self, batch_size=batch_size, sampler=sampler, collate_fn=self.collate)

    def __deepcopy__(self, memo: dict) -> 'Split':
        # The Runner copies a loader's config, which would double the memory of a large split.
        return self


def read_splits(
    detections: StrPath,
    annotations: StrPath,
    val_annotations: StrPath,
    val_detections: StrPath | None = None,
) -> tuple[Split, Split, int]:
    """The training and validation splits, and the number of detections in neither."""
    train = read_annotations(annotations)
    val = with_categories(read_annotations(val_annotations), train.categories, str(annotations))
    names = dict(zip(train.image_ids, train.file_names, strict=True))
    for key, name in zip(val.image_ids, val.file_names, strict=True):
        if key in names and (val_detections is None or (name and name == names[key])):
            raise InputError(
                f'Image {key!r} is in both {annotations} and {val_annotations}. Validate on other '
                'images; if only the ids repeat, give theirs apart with --val-detections.'
            )
    if val_detections is None:
        (on_train, on_val), unlisted = read_detections(detections, [train, val])
    else:
        (on_train,), unlisted = read_detections(detections, [train])
        (on_val,), more = read_detections(val_detections, [val])
        unlisted += more
    val_source = val_detections or detections
    return Split(on_train, train, detections), Split(on_val, val, val_source), unlisted


def train_rescorer(cfg: Config, train: Split, val: Split, unlisted: int, hook: Hook) -> Rescorer:
    """Trains, and saves the weights with the best validation AP to cfg.work_dir/rescorer.pth."""
    categories = train.truth.categories
    settings = {**cfg.to_dict()['model'], 'num_classes': len(categories)}
    box_ap = BoxAP(val.detections, val.truth)
    before = box_ap(val.detections.scores)
    data = [
        (zlib.crc32(s.detections.scores.data), zlib.crc32(s.targets.data)) for s in (train, val)
    ]
    try:
        selection = SelectionHook({'settings': settings, 'data': data}, **cfg.get('selection', {}))
    except TypeError as error:
        raise InputError(f'{error}. Correct the settings under "selection".') from None

    runner = _build_runner(cfg, settings, train, val, box_ap)
    runner.register_hook(selection, 'LOW')
    runner.register_hook(hook)
    log = runner.logger.info
    for name, split in (('Training', train), ('Validation', val)):
        log(f'{name}: {len(split.targets):,} detections on {len(split):,} images.')
    for note in (*train.notes, *val.notes, *_unread_settings(cfg, len(categories))):
        runner.logger.warning(note)
    log(f'Skipped {unlisted:,} detections on images that no annotation file lists.')
    log(f'Validation AP with the original scores: {before:.2f}')
    runner.train()

    best = selection.best
    if best['state_dict'] is None:
        raise InputError('No validation ran, so no weights were chosen. Lower train_cfg.val_begin.')
    network = build_network(settings).eval()
    network.load_state_dict(best['state_dict'])
    counts = np.bincount(train.detections.labels, minlength=len(categories))
    rescorer = Rescorer(
        network=network,
        settings=settings,
        categories=categories,
        detected=[key for key, count in zip(categories, counts, strict=True) if count],
        validation={'before': before, 'after': best['AP'], 'epoch': best['epoch']},
        keep_scores=best['AP'] < before + _LEAST_GAIN,
    )
    path = Path(runner.work_dir, 'rescorer.pth')
    if is_main_process():
        rescorer.save(path)
    log(f'Validation AP: {before:.2f} before, {best["AP"]:.2f} after (epoch {best["epoch"]}).')
    if rescorer.keep_scores:
        log('Validation shows no gain, so this rescorer keeps the original scores.')
    log(f'Wrote {path}')
    return rescorer


def _unread_settings(cfg: Config, num_classes: int) -> Iterator[str]:
    """Yields warnings of unused settings. They are no error, as a config may have variables."""
    if unread := [key for key in cfg if key not in (*_RUNNER_KEYS, *_OTHER_KEYS)]:
        yield f'A rescorer has no use for these settings: {", ".join(unread)}.'
    if cfg.model.get('num_classes', num_classes) != num_classes:
        yield f'model.num_classes is not used: the annotations have {num_classes} categories.'


def _build_runner(
    cfg: Config, settings: dict[str, Any], train: Split, val: Split, box_ap: BoxAP
) -> Runner:
    loop: Any = cfg.get('train_cfg') or {}
    check_counts(
        batch_size=cfg.batch_size,
        max_epochs=loop.get('max_epochs'),
        val_interval=loop.get('val_interval', 1),
    )
    if cfg.get('max_images') is not None:
        check_counts(max_images=cfg.max_images)
        epochs = math.ceil(cfg.max_images / len(train))
        if epochs < loop.max_epochs:
            print_log(f'max_images lowers train_cfg.max_epochs from {loop.max_epochs} to {epochs}.')
            loop.max_epochs = epochs
    # The Runner sets the seed only after the first weights are drawn.
    if (seed := cfg.get('randomness', {}).get('seed')) is not None:
        torch.manual_seed(seed)
    return Runner(
        model=build_network(settings),
        work_dir=cfg.work_dir,
        train_dataloader=train.loader(cfg.batch_size, shuffle=True),
        val_dataloader=val.loader(_VAL_BATCH_SIZE, shuffle=False),
        val_evaluator=Evaluator(RescoredAP(box_ap)),
        val_cfg={},
        # Runs of one name and second would share a logger.
        experiment_name=Path(cfg.work_dir).resolve().name,
        cfg=cfg,
        **{key: cfg[key] for key in _RUNNER_KEYS if key in cfg},
    )
