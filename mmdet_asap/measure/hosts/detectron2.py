"""A Detectron2 config, in YAML or lazy, as the benchmark's subject."""

import pickle
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2 import layers, model_zoo
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data import DatasetMapper
from detectron2.modeling import GeneralizedRCNN, build_model
from detectron2.modeling.meta_arch.dense_detector import DenseDetector
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads import cascade_rcnn

from mmdet_asap.coco.entries import Id
from mmdet_asap.engine.weights import UnsafeObjectError, copy_weights, load_error, load_file
from mmdet_asap.errors import InputError
from mmdet_asap.hosts.conventions import InferenceMixin
from mmdet_asap.hosts.detectron2 import masks
from mmdet_asap.measure.hosts.base import HostSubject, local_file
from mmdet_asap.measure.pictures import in_order
from mmdet_asap.measure.scoring import Detections
from mmdet_asap.measure.subjects import Method, detections, members
from mmdet_asap.measure.timing import Call


class Subject(HostSubject):
    def __init__(
        self, name: str, checkpoint: str | None, options: Mapping[str, Any], device: torch.device
    ) -> None:
        path = _find(name)
        try:
            build = _from_python if path.endswith('.py') else _from_yaml
            model, self._mapper, own = build(path, options)
        except Exception as error:  # A config is code, and Detectron2 checks it with asserts.
            raise InputError(
                f'Detectron2 cannot build {name} ({type(error).__name__}: {error}). '
                'Check the config and --cfg-options.'
            ) from error
        super().__init__(name, model, device)
        if not isinstance(self.model, GeneralizedRCNN | DenseDetector):
            raise InputError(
                f'{name} builds a {type(self.model).__name__}. Give an R-CNN or a dense detector.'
            )
        if isinstance(self.model, GeneralizedRCNN) and self.model.proposal_generator is None:
            raise InputError(f'{name} reads its proposals from a file. Give a config with an RPN.')
        if not (checkpoint or own):
            raise InputError(f'{name} names no weights. Give them with --checkpoint.')
        weights = local_file(checkpoint or own)
        copy_weights(self.model, _read_weights(weights), weights)
        self.sources = [path, weights]

    def load_file(self, picture: Path) -> Call:
        return partial(self.model, [self._mapper({'file_name': str(picture)})])

    def read(self, output: Any) -> Detections:
        found = output[0]['instances']
        return detections(
            found.pred_boxes.tensor,
            found.scores,
            found.pred_classes,
            found.get_fields().get('pred_masks'),
        )

    def labels(self, categories: Collection[Id]) -> dict[Id, int] | None:
        count = getattr(getattr(self.model, 'roi_heads', self.model), 'num_classes', None)
        return in_order(categories) if count == len(categories) else None

    def methods(self) -> Iterator[Method]:
        model = self.model
        yield model.backbone, 'forward', 'backbone_ms'
        if isinstance(model, DenseDetector):
            yield model.head, 'forward', 'convolutions_ms'
            yield model, 'forward_inference', 'final_nms_ms'
            return
        yield model.proposal_generator, 'forward', 'proposals_ms'
        yield getattr(model.proposal_generator, 'rpn_head', None), 'forward', 'convolutions_ms'
        yield model.roi_heads, 'forward', 'roi_head_ms'
        for child in model.roi_heads.children():
            stage = 'pooling_ms' if isinstance(child, ROIPooler) else 'roi_layers_ms'
            yield from ((part, 'forward', stage) for part in members(child))
        yield from ((*pair, 'final_nms_ms') for pair in _final_boxes(model.roi_heads))
        if not getattr(model.roi_heads, 'mask_on', False):
            return
        if model.device.type == 'cpu' and isinstance(model, masks.MasksMixin):
            yield masks, 'final_masks', 'masks_ms'
        else:
            yield layers, 'paste_masks_in_image', 'masks_ms'


def _final_boxes(heads: Any) -> Iterator[tuple[Any, str]]:
    predictors = members(heads.box_predictor) if hasattr(heads, 'box_predictor') else []
    yield from ((predictor, 'predict_probs') for predictor in predictors)
    if isinstance(heads, InferenceMixin):
        yield heads, 'final_instances'
    elif predictors:
        yield predictors[-1], 'inference'
        # A cascade takes the steps of `inference` by itself.
        yield predictors[-1], 'predict_boxes'
        yield cascade_rcnn, 'fast_rcnn_inference'


def _find(name: str) -> str:
    path = Path(name).expanduser()
    try:
        return str(path) if path.is_file() else model_zoo.get_config_file(name)
    except RuntimeError:
        raise InputError(
            f"{name} is not a file, nor a config of Detectron2's model zoo. Give one such as "
            'COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml.'
        ) from None


def _from_yaml(path: str, options: Mapping[str, Any]) -> tuple[Any, Any, str]:
    """The model, what prepares a picture for it, and the weights that the config names."""
    cfg = get_cfg()
    cfg.set_new_allowed(True)  # A dumped config may hold its project's keys.
    cfg.merge_from_file(path)
    cfg.merge_from_list([word for pair in options.items() for word in pair])
    cfg.MODEL.DEVICE = 'cpu'  # until the benchmark moves it
    return build_model(cfg), DatasetMapper(cfg, is_train=False), cfg.MODEL.WEIGHTS


def _from_python(path: str, options: Mapping[str, Any]) -> tuple[Any, Any, str]:
    overrides = [f'{key}={value!r}' for key, value in options.items()]
    cfg = LazyConfig.apply_overrides(LazyConfig.load(path), overrides)
    weights = cfg.get('train', {}).get('init_checkpoint', '')
    return instantiate(cfg.model), instantiate(cfg.dataloader.test.mapper), weights


class _ArrayUnpickler(pickle.Unpickler):
    """The model zoo's .pkl files hold numpy arrays. Detectron2's own loader would run any code."""

    _ALLOWED = {
        'collections.OrderedDict': OrderedDict,
        'numpy.ndarray': np.ndarray,
        'numpy.dtype': np.dtype,
        '_codecs.encode': str.encode,  # bytes, in pickle's older protocols
        **{
            f'numpy.{core}.{name}': builder
            for core in ('core', '_core')
            for name, builder in (
                ('multiarray._reconstruct', np.empty(0).__reduce__()[0]),
                ('numeric._frombuffer', np.empty(0).__reduce_ex__(5)[0]),
            )
        },
    }

    def find_class(self, module: str, name: str) -> Any:
        if f'{module}.{name}' not in self._ALLOWED:
            raise UnsafeObjectError(f'{module}.{name}')
        return self._ALLOWED[f'{module}.{name}']


def _read_weights(path: str) -> Mapping[str, Any]:
    if not path.endswith('.pkl'):
        return _model_of(load_file(path), path)
    with open(path, 'rb') as file:
        try:
            content = _ArrayUnpickler(file, encoding='latin1').load()
        except Exception as error:  # A damaged pickle can raise anything.
            raise load_error(path, error) from error
    arrays = _model_of(content, path).items()
    return {key: torch.tensor(value) for key, value in arrays if isinstance(value, np.ndarray)}


def _model_of(content: Any, path: str) -> Mapping[str, Any]:
    state = content.get('model', content) if isinstance(content, Mapping) else None
    if not isinstance(state, Mapping):
        raise InputError(f"{path} holds no state_dict. Give a checkpoint of a detector's weights.")
    return state
