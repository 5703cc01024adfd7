"""MMDetection's detectors as subjects, built as `mmdet-asap test` would build them."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from mmengine import Config
from mmengine.registry import init_default_scope
from mmengine.runner import autocast

import mmdet_asap
from mmdet_asap.engine.checkpoints import load_weights
from mmdet_asap.engine.configs import input_files
from mmdet_asap.engine.models import build_model
from mmdet_asap.errors import BuildError, InputError
from mmdet_asap.hosts.mmdet.rpn import build_method, needs_our_stage
from mmdet_asap.measure import configs, heads, images
from mmdet_asap.measure.choices import Choice
from mmdet_asap.measure.scoring import Detections
from mmdet_asap.measure.subjects import Inputs, Method, Subject, detections
from mmdet_asap.measure.timing import Call
from mmdet_asap.predict.detector import Detector
from mmdet_asap.predict.pictures import read_picture
from mmdet_asap.stack.packages import mmcv_fault
from mmdet_asap.stages import ASAPNMS

_TIMED_PARTS = {'data_preprocessor', 'backbone', 'neck', 'rpn_head', 'bbox_head', 'roi_head'}


class ConfigSubject(Subject):
    """A config's model, whose `test_step` is timed on the config's test set."""

    fp16 = False  # runs it under autocast, as the test loop's option does

    def __init__(self, choice: Choice, inputs: Inputs) -> None:
        if fault := mmcv_fault(str(inputs.device)):
            raise BuildError(fault)
        name, self.cfg, self.checkpoint = choice
        init_default_scope(self.cfg.get('default_scope') or 'mmdet')
        self.dataset = images.build_dataset(self.cfg, inputs.image_folder, inputs.max_images)
        self.images = min(len(self.dataset), inputs.max_images)
        scored = configs.without(self.cfg, 'final_score_thr')  # mAP needs the weak detections too.
        super().__init__(name, build(scored, self.dataset.metainfo, inputs.device), inputs.device)
        load_weights(self.model, self.checkpoint)
        own = heads.find_heads(self.model)
        if own.rpn is None or own.roi is not None:
            self.truth = images.ground_truth(self.cfg, self.dataset, self.images)
        parts = {name for name, part in self.model.named_children() if list(part.parameters())}
        self.has_untimed_layers = not parts <= _TIMED_PARTS

    def batch(self, index: int) -> dict[str, Any]:
        """One image, as `test_step` takes it."""
        return images.read_batch(self.dataset, index)

    def load(self, index: int) -> Call:
        return partial(
            self._under_autocast if self.fp16 else self.model.test_step, self.batch(index)
        )

    def read(self, output: Any) -> Detections:
        return heads.detections_of(output[0].get('pred_instances'))

    def methods(self) -> Iterable[Method]:
        return heads.stage_methods(self.model)

    @property
    def gamma(self) -> float | None:
        methods = map(build_method, filter(needs_our_stage, heads.proposal_nms(self.model)))
        return next((method.gamma for method in methods if type(method) is ASAPNMS), None)

    def files(self) -> Iterator[str]:
        """The paths that no output may take."""
        yield from (*input_files(self.cfg), self.checkpoint)
        yield from (self.dataset.get_data_info(i).get('img_path') for i in range(len(self.dataset)))

    def _under_autocast(self, batch: dict[str, Any]) -> Any:
        try:
            with autocast(self.device.type):
                return self.model.test_step(batch)
        except RuntimeError as error:
            raise InputError(
                f'{self.name} fails under its test_cfg.fp16 ({error}). '
                'Give --cfg-options test_cfg.fp16=False.'
            ) from error


class Served(Subject):
    """A `Detector`, on `config`'s pictures. It is opened for its first picture after a `close`."""

    def __init__(self, name: str, config: ConfigSubject, source: Any, **options: Any) -> None:
        super().__init__(name, None, config.device)
        self.images, self.truth, self._dataset = config.images, config.truth, config.dataset
        self._open = partial(Detector, source, threads=torch.get_num_threads(), **options)
        self._detector: Detector | None = None
        if isinstance(source, torch.nn.Module):
            source.cfg = config.cfg

    def open(self) -> Detector:
        self._detector = self._detector or self._open()
        self.model = getattr(self._detector.backend, 'model', None)
        return self._detector

    def close(self) -> None:
        self._detector = self.model = None

    def path(self, index: int) -> str:
        return self._dataset.get_data_info(index)['img_path']

    def load(self, index: int) -> Call:
        return partial(self.open(), read_picture(self.path(index)))

    def read(self, output: Any) -> Detections:
        masks = None if output.masks is None else torch.from_numpy(output.masks)
        return detections(output.boxes, output.scores, output.labels, masks)

    def methods(self) -> Iterable[Method]:
        return heads.stage_methods(self.model)


def load_pair(choice: Choice, inputs: Inputs) -> tuple[ConfigSubject, ConfigSubject]:
    """The config's detector with nothing of ours, and accelerated.

    The second keeps the config's proposal NMS and rescorer, but not its `network` or
    `final_score_thr`.
    """
    init_default_scope(choice.cfg.get('default_scope') or 'mmdet')
    stock = ConfigSubject(choice._replace(cfg=configs.stock_config(choice.cfg)), inputs)
    for path, module in stock.model.named_modules():
        if configs.is_ours(module):
            raise InputError(
                f'{choice.name} has no stock form to compare with: {path or "the model"} is a '
                f'{type(module).__name__}, which is built on mmdet_asap. Give a config with the '
                'stock class, or time both with `benchmark fps`.'
            )
    scored = configs.without(choice.cfg, 'network', 'final_score_thr')
    model = mmdet_asap.accelerate(build(scored, stock.dataset.metainfo, inputs.device))
    model.load_state_dict(stock.model.state_dict())
    ours = stock.copy(choice.name, model)
    ours.cfg = choice.cfg
    return stock, ours


def refuse_two_scales(choice: Choice) -> None:
    if configs.kind_of(choice.cfg.model) == 'two_scale':
        raise InputError(
            f'{choice.cfg.filename} tests at two scales, which only `benchmark fps` measures. '
            'Give the config that it inherits.'
        )


def build(cfg: Config, metainfo: dict[str, Any], device: torch.device) -> Any:
    """What the Runner does with a config, up to loading the weights."""
    model = build_model(cfg, device)
    model.dataset_meta = metainfo  # A rescorer checks its classes against these.
    return model
