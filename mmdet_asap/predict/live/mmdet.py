"""A detector of MMDetection as a back end, and building one from a config."""

import copy
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import Compose, LoadAnnotations, LoadImageFromFile
from mmdet.registry import MODELS, TRANSFORMS
from mmdet.structures.bbox import get_box_tensor
from mmengine import Config, DefaultScope
from mmengine.registry import init_default_scope

from ...acceleration import accelerate
from ...engine.checkpoints import choose_checkpoint, load_weights
from ...engine.config_errors import config_errors
from ...engine.configs import load_config, sections
from ...engine.models import build_model, class_names, hooks_of, mend_ssd
from ...errors import BuildError, InputError
from ...files import StrPath
from ...hosts.mmdet.final_scores import ScoredMixin
from ...hosts.swap import stock_class
from ...models.registered import accelerated
from ...stack.packages import mmcv_fault
from .base import LiveModel, Prediction, check_device, names_or_numbers

# By a base class's name, since older releases of MMDetection lack some of them.
_REFUSED = {
    'BaseMOTModel': 'is a tracker',
    'GLIP': 'needs a text prompt',
    'GroundingDINO': 'needs a text prompt',
    'FastRCNN': 'needs proposals from a file',
    'TwoStagePanopticSegmentor': 'gives a panoptic map, and no detections',
    'BaseTTAModel': 'needs several views of a picture',
}


class Model(LiveModel):
    def prepare(self) -> None:
        _refuse(stock_class(self.model))
        if not hasattr(self.model, 'cfg'):
            raise InputError(
                'This model has no config, which says how to resize a picture. Build it with '
                'init_detector, or set model.cfg.'
            )
        with DefaultScope.overwrite_default_scope(_scope_of(self.model.cfg)):
            self.loader, self.pipeline = _pipeline(self.model.cfg)
        mend_ssd(self.model)

    def own_classes(self) -> list[str]:
        names = _names(self.model, {'meta': getattr(self.model, 'dataset_meta', None)})
        return names_or_numbers(names, ScoredMixin.classes_of(self.model).labels)

    def predict(self, picture: np.ndarray) -> Prediction:
        size = picture.shape[:2]
        # A copy, since a user's transform may write into it.
        pixels = picture.copy()
        if self.loader.color_type.startswith('grayscale'):
            pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)
        if self.loader.to_float32:
            pixels = pixels.astype(np.float32)
        data = dict(img=pixels, img_id=0, img_path=None, img_shape=size, ori_shape=size)
        packed: Any = self.pipeline(data)
        (sample,) = self.source.test_step({key: [value] for key, value in packed.items()})
        found = sample.get('pred_instances')
        if found is None or (boxes := get_box_tensor(found.bboxes)).shape[-1] != 4:
            raise InputError(
                f'{stock_class(self.model).__name__} predicts no upright boxes here. For a '
                'panoptic model, set model.test_cfg.instance_on=True.'
            )
        return boxes, found.scores, found.labels, found.get('masks')


def load_model(
    config: Config | StrPath, checkpoint: StrPath | None, device: Any, network: str | None
) -> Any:
    """Builds a config's model, accelerated and with its weights."""
    cfg = config if isinstance(config, Config) else load_config(str(config), splits=())
    init_default_scope(_scope_of(cfg))
    device = check_device('cpu' if device is None else device)
    if device.type == 'cuda' and (fault := mmcv_fault('cuda')):
        raise BuildError(fault)
    with config_errors(cfg):
        kinds = list(_model_types(cfg))
        for kind in kinds:
            _refuse(kind)
        _pipeline(cfg)
        weights = choose_checkpoint(cfg, str(checkpoint or ''))
        model = build_model(cfg, device)
    model.cfg = cfg
    model.dataset_meta = {'classes': _names(model, load_weights(model, weights))}
    if network or not (accelerated in kinds or hooks_of(cfg)):
        accelerate(model, network=network)
    return model


def _scope_of(cfg: Config) -> str:
    return cfg.get('default_scope') or 'mmdet'


def _registered(registry: Any, kind: Any) -> Any:
    return registry.get(kind) if isinstance(kind, str) else kind


def _model_types(cfg: Config) -> Iterator[Any]:
    for key in ('type', 'base_type', 'detector_type'):
        yield _registered(MODELS, cfg.model.get(key))


def _refuse(kind: Any) -> None:
    for base in getattr(kind, '__mro__', ()):
        if base.__name__ in _REFUSED:
            raise InputError(
                f'{kind.__name__} {_REFUSED[base.__name__]}, so Detector does not take it. Call '
                'mmdet_asap.accelerate on it, and run it as MMDetection does.'
            )


def _names(model: Any, checkpoint: dict[str, Any]) -> tuple[str, ...]:
    return class_names(model.cfg, checkpoint, ScoredMixin.classes_of(model).labels)


def _pipeline(cfg: Config) -> tuple[Any, Compose]:
    """The test pipeline's step that reads a picture, and its later steps that need no labels."""
    datasets = [part for part in sections(cfg.get('test_dataloader')) if part.get('pipeline')]
    if not datasets:
        raise InputError('The config has no test pipeline, which says how to resize. Add one.')
    loader, *steps = (
        TRANSFORMS.build(copy.deepcopy(step))
        for step in datasets[0]['pipeline']
        if LoadAnnotations not in getattr(_registered(TRANSFORMS, step['type']), '__mro__', ())
    )
    if not isinstance(loader, LoadImageFromFile) or loader.color_type == 'unchanged':
        raise InputError(
            f'The test pipeline starts with {loader!r}, and Detector gives it 8-bit colour or grey '
            'pictures. If those suit the model, start it with a plain LoadImageFromFile.'
        )
    return loader, Compose(steps)
