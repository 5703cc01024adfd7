"""Builds mmengine's Runner, with checks that make a run fail at its start or not at all."""

from typing import Any

from mmdet.registry import RUNNERS
from mmdet.utils import setup_cache_size_limit_of_dynamo
from mmengine import Config
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmdet_asap.engine.annotations import AnnotationCheckHook
from mmdet_asap.engine.checkpoints import fit_weights, use_safe_loaders
from mmdet_asap.engine.distributed import start_ranks
from mmdet_asap.errors import BuildError, InputError
from mmdet_asap.stack.devices import mmcv_fault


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
            if 'message_hub' not in checkpoint:
                raise InputError(
                    f'Checkpoint {name} has no training state to resume. '
                    'Start from its weights with --cfg-options load_from=PATH.'
                )
            # Resuming would run this text as Python, only to read MMDetection 2's gpu_ids.
            checkpoint['meta'].pop('config', None)


def build_runner(cfg: Config, *, fine_tuning: bool = False) -> Runner:
    """The config's Runner. Only in fine-tuning may its checkpoint lack some of the weights."""
    setup_cache_size_limit_of_dynamo()
    use_safe_loaders()
    start_ranks(cfg)
    runner = RUNNERS.build(cfg) if 'runner_type' in cfg else Runner.from_cfg(cfg)
    runner.register_hook(CheckpointFitHook(fine_tuning))
    runner.register_hook(AnnotationCheckHook())
    fault = mmcv_fault(get_device())
    if fault:
        if any(type(part).__module__.startswith('mmcv.ops') for part in runner.model.modules()):
            raise BuildError(fault)
        runner.logger.warning(f'Any stock NMS or focal loss in this model will fail. {fault}')
    return runner
