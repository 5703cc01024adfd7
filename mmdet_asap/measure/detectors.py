"""Builds the detectors to measure, as `mmdet-asap test` would."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from mmcv.cnn import fuse_conv_bn
from mmdet.registry import HOOKS, MODELS
from mmengine import Config
from mmengine.registry import init_default_scope

import mmdet_asap
from mmdet_asap.engine.checkpoints import load_weights
from mmdet_asap.engine.configs import input_files
from mmdet_asap.errors import BuildError, InputError
from mmdet_asap.measure import configs
from mmdet_asap.measure.choices import Choice
from mmdet_asap.measure.heads import mend_ssd
from mmdet_asap.measure.images import build_dataset, read_batch
from mmdet_asap.measure.inputs import Inputs
from mmdet_asap.stack.packages import mmcv_fault


@dataclass
class Detector:
    name: str
    cfg: Config
    checkpoint: str
    model: Any
    dataset: Any
    images: int

    def batch(self, index: int) -> dict[str, Any]:
        """One image, as `test_step` takes it."""
        return read_batch(self.dataset, index)

    def copy(self, name: str) -> 'Detector':
        """The same detector, with a model of its own."""
        return replace(self, name=name, model=copy.deepcopy(self.model))


def load(choice: Choice, inputs: Inputs) -> Detector:
    """The detector as its config describes it."""
    fault = mmcv_fault(str(inputs.device))
    if fault:
        raise BuildError(fault)
    init_default_scope(choice.cfg.get('default_scope') or 'mmdet')
    dataset = build_dataset(choice.cfg, inputs.image_folder, inputs.max_images)
    scored = configs.without(choice.cfg, 'final_score_thr')  # mAP needs the weak detections too.
    model = build(scored, dataset.metainfo, inputs.device)
    load_weights(model, choice.checkpoint)
    return Detector(*choice, model, dataset, min(len(dataset), inputs.max_images))


def load_pair(choice: Choice, inputs: Inputs) -> tuple[Detector, Detector]:
    """The config's detector with nothing of ours, and accelerated.

    The second keeps the config's proposal NMS and rescorer, but not its `network` or
    `final_score_thr`.
    """
    init_default_scope(choice.cfg.get('default_scope') or 'mmdet')
    stock = load(choice._replace(cfg=configs.stock_config(choice.cfg)), inputs)
    for path, module in stock.model.named_modules():
        if configs.is_ours(module):
            raise InputError(
                f'{choice.name} has no stock form to compare with: {path or "the model"} is a '
                f'{type(module).__name__}, which is built on mmdet_asap. Give a config with the '
                'stock class, or time both with `benchmark fps`.'
            )
    cfg = configs.without(choice.cfg, 'network')
    scored = configs.without(cfg, 'final_score_thr')
    model = mmdet_asap.accelerate(build(scored, stock.dataset.metainfo, inputs.device))
    model.load_state_dict(stock.model.state_dict())
    return stock, replace(stock, cfg=cfg, model=model)


def files_read(choice: Choice, dataset: Any) -> Iterator[str]:
    """The paths that no output may take."""
    yield from (*input_files(choice.cfg), choice.checkpoint)
    yield from (dataset.get_data_info(index).get('img_path') for index in range(len(dataset)))


def refuse_two_scales(choice: Choice) -> None:
    if configs.kind_of(choice.cfg.model) == 'two_scale':
        raise InputError(
            f'{choice.cfg.filename} tests at two scales, which only `benchmark fps` measures. '
            'Give the config that it inherits.'
        )


def fold_batch_norm(detector: Detector) -> None:
    try:
        fuse_conv_bn(detector.model)
    except (RuntimeError, TypeError) as error:  # It pairs the layers by their order alone.
        raise InputError(
            f"mmcv's fuse_conv_bn fails on this model ({error}). Leave out --fuse-conv-bn."
        ) from error


def build(cfg: Config, metainfo: dict[str, Any], device: torch.device) -> Any:
    """What the Runner does with a config, up to loading the weights."""
    arguments = copy.deepcopy(cfg.model)  # Detectors write into their sections.
    if cfg.get('data_preprocessor'):
        arguments.setdefault('data_preprocessor', cfg.data_preprocessor)
    model = MODELS.build(arguments).to(device)
    mend_ssd(model)
    model.dataset_meta = metainfo  # A rescorer checks its classes against these.
    for part in configs.hooks_of(cfg):
        hook = HOOKS.build({key: value for key, value in part.items() if key != 'priority'})
        hook.before_run(SimpleNamespace(model=model))
    return model.eval()
