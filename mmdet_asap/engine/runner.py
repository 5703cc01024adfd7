"""Builds mmengine's Runner, with checks that make a run fail at its start or not at all."""

import re
from typing import Any

from mmdet.models import RPN
from mmdet.registry import RUNNERS
from mmdet.utils import setup_cache_size_limit_of_dynamo
from mmengine import Config
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmdet_asap.acceleration import accelerate, attach_thresholds, move_step_after_tta
from mmdet_asap.engine.annotations import check_annotations
from mmdet_asap.engine.checkpoints import fit_weights, unwrapped, use_safe_loaders
from mmdet_asap.engine.configs import sections
from mmdet_asap.engine.distributed import start_ranks
from mmdet_asap.errors import BuildError, InputError
from mmdet_asap.hosts.mmdet.extra_options import needs_our_code
from mmdet_asap.hosts.swap import stock_class
from mmdet_asap.stack.packages import mmcv_fault

_CLASSIFYING_HEAD = re.compile(r'(roi_head\.)?(bbox|mask)_head(\.\d+)?')


class CheckpointFitHook(Hook):
    """Refuses a checkpoint that does not fit the model, where the Runner would only warn."""

    priority = 'LOWEST'

    def __init__(self, fine_tuning: bool) -> None:
        self.fine_tuning = fine_tuning

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        name = runner.cfg.get('load_from') or f'in {runner.work_dir}'
        if not self.fine_tuning:
            fit_weights(runner.model, checkpoint, name)
        if runner.cfg.get('resume'):
            if not {'meta', 'message_hub'} <= checkpoint.keys():
                raise InputError(
                    f'Checkpoint {name} has no training state to resume. '
                    'Start from its weights with --cfg-options load_from=PATH.'
                )
            # Resuming would run this text as Python, only to read MMDetection 2's gpu_ids.
            checkpoint['meta'].pop('config', None)


class LabelCheckHook(Hook):
    """Refuses a label that a head has no output for. Losses take the first such for background."""

    def before_train(self, runner: Runner) -> None:
        model = unwrapped(runner.model)
        self.counts = {
            name: head.num_classes
            for name, head in model.named_modules()
            if _CLASSIFYING_HEAD.fullmatch(name)
            and isinstance(getattr(head, 'num_classes', None), int)
            and not getattr(head, 'class_agnostic', False)
        }
        if isinstance(model, RPN) or hasattr(model, 'language_model'):  # These renumber labels.
            self.counts = {}

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if not self.counts or not isinstance(data_batch, dict):
            return
        head = min(self.counts, key=self.counts.__getitem__)
        for sample in data_batch.get('data_samples', ()):
            labels: Any = getattr(getattr(sample, 'gt_instances', None), 'labels', ())
            if len(labels) and (label := int(labels.max())) >= self.counts[head]:
                classes = runner.train_dataloader.dataset.metainfo.get('classes') or ()
                raise InputError(
                    f'model.{head}.num_classes is {self.counts[head]}, but the training data has '
                    f'the label {label}. Set num_classes to {max(len(classes), label + 1)}, or '
                    'list fewer classes in metainfo.classes.'
                )


class AllDetectionsHook(Hook):
    """Takes `final_score_thr` off a model that is scored, since mAP needs the weak detections."""

    def before_val(self, runner: Runner) -> None:
        self._before_scoring(runner, runner.cfg.val_evaluator)

    def before_test(self, runner: Runner) -> None:
        self._before_scoring(runner, runner.cfg.test_evaluator)

    def _before_scoring(self, runner: Runner, evaluator: Any) -> None:
        if not any(metric.get('format_only') for metric in sections(evaluator)):
            attach_thresholds(runner.model, None)
            runner.logger.info(
                'final_score_thr is off in this run, as mAP needs all detections. To save or draw '
                "only those that pass it, set the evaluator's format_only and outfile_prefix."
            )


def build_runner(cfg: Config, output_check: Hook, *, fine_tuning: bool = False) -> Runner:
    """The config's Runner. Only in fine-tuning may its checkpoint lack some of the weights."""
    setup_cache_size_limit_of_dynamo()
    use_safe_loaders()
    start_ranks(cfg)
    runner = RUNNERS.build(cfg) if 'runner_type' in cfg else Runner.from_cfg(cfg)
    runner.register_hook(CheckpointFitHook(fine_tuning))
    runner.register_hook(LabelCheckHook())
    runner.register_hook(output_check)
    if any(part.get('final_score_thr') is not None for part in sections(cfg)):
        runner.register_hook(AllDetectionsHook())
    check_annotations(runner)
    move_step_after_tta(runner.model)
    if needs_our_code(cfg.model.get('tta_cfg') if isinstance(cfg.model, dict) else None):
        accelerate(runner.model)  # `accelerated` covers only the detector inside
    fault = mmcv_fault(get_device())
    if fault:
        homes = {stock_class(part).__module__ for part in runner.model.modules()}
        if any(home.startswith('mmcv.ops') for home in homes):
            raise BuildError(fault)
        runner.logger.warning(f'Any stock NMS or focal loss in this model will fail. {fault}')
    return runner
