"""Validates a rescorer by AP, keeps its best weights, and lowers the rate or stops early."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from mmdet_asap.coco.matching import BoxAP
from mmdet_asap.errors import InputError
from mmdet_asap.ops.arguments import check_fraction
from mmdet_asap.rescoring.base import check_counts


class RescoredAP(BaseMetric):
    """The box AP of the new scores. It is given those of each image with detections, in order."""

    default_prefix = 'val'

    def __init__(self, box_ap: BoxAP) -> None:
        super().__init__()
        self.box_ap = box_ap

    def process(self, data_batch: Any, data_samples: Sequence[np.ndarray]) -> None:
        self.results.extend(data_samples)

    def compute_metrics(self, results: list[np.ndarray]) -> dict[str, float]:
        scores = np.concatenate(results)
        return {'AP': self.box_ap(scores) if np.isfinite(scores).all() else 0.0}


def _network(runner: Runner) -> torch.nn.Module:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


class SelectionHook(Hook):
    """Keeps the weights with the best validation AP, also across a resume.

    Args:
        run: what must be the same in a checkpoint for training to go on from it.
        decay_after: after this many validations with no gain, return to the best weights and
            multiply the learning rate by `decay`.
        stop_after: after this many, stop.
    """

    def __init__(
        self,
        run: dict[str, Any],
        decay_after: int | None = None,
        decay: float = 0.2,
        stop_after: int | None = None,
    ) -> None:
        check_counts(decay_after=decay_after or 1, stop_after=stop_after or 1)
        self.run, self.decay_after, self.decay = run, decay_after, check_fraction('decay', decay)
        self.stop_after = stop_after or math.inf
        self.best: dict[str, Any] = {'AP': -1.0, 'epoch': 0, 'state_dict': None}
        self.stale = 0

    def before_train(self, runner: Runner) -> None:
        # A checkpoint is written before its epoch's validation, so a resumed run makes up for it.
        loop = runner.train_loop
        due = runner.epoch % loop.val_interval == 0 or runner.epoch >= loop.max_epochs
        if runner.epoch and due:
            runner.val_loop.run()

    def before_train_epoch(self, runner: Runner) -> None:
        # So that a resumed run draws what an unbroken one would.
        torch.manual_seed(hash((runner.seed, runner.epoch, runner.rank)))

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        self.stale += 1
        if metrics['val/AP'] > self.best['AP']:
            weights = copy.deepcopy(_network(runner).state_dict())
            self.best = {'AP': metrics['val/AP'], 'epoch': runner.epoch, 'state_dict': weights}
            self.stale = 0
        elif self.stale >= self.stop_after:
            runner.logger.info(f'No gain since epoch {self.best["epoch"]}: stopping.')
            runner.train_loop.stop_training = True
        elif self.decay_after and self.stale % self.decay_after == 0:
            runner.logger.info(f'Back to epoch {self.best["epoch"]}, at a lower learning rate.')
            _network(runner).load_state_dict(self.best['state_dict'])
            for group in runner.optim_wrapper.param_groups:
                group['lr'] *= self.decay

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint['selection'] = {'run': self.run, 'best': self.best, 'stale': self.stale}

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if not runner.cfg.get('resume'):
            return
        saved = checkpoint.get('selection', {})
        for key, value in self.run.items():
            if saved.get('run', {}).get(key) != value:
                raise InputError(
                    f'The checkpoint to resume is from a run with other {key}. '
                    'Repeat that command, or leave out --resume.'
                )
        self.best, self.stale = saved['best'], saved['stale']
        # The Runner would run this text as Python.
        checkpoint['meta'].pop('config', None)
