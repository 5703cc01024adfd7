"""One of torchvision's detectors, by its name, as the benchmark's subject."""

import argparse
import inspect
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import nn
from torchvision import models
from torchvision.models import detection
from torchvision.models.detection.ssd import SSD
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign
from torchvision.transforms.functional import to_tensor

from mmdet_asap.coco.entries import Id
from mmdet_asap.engine.weights import copy_weights, load_file
from mmdet_asap.errors import InputError
from mmdet_asap.hosts.conventions import InferenceMixin
from mmdet_asap.hosts.torchvision.final_scores import ScoredMixin
from mmdet_asap.measure.hosts.base import HostSubject, local_file
from mmdet_asap.measure.pictures import in_order
from mmdet_asap.measure.scoring import Detections
from mmdet_asap.measure.subjects import Method, detections
from mmdet_asap.measure.timing import Call

_HINT = 'Name the model that it was trained with, and give --cfg-options num_classes=N.'


class Subject(HostSubject):
    def __init__(
        self, name: str, checkpoint: str | None, options: Mapping[str, Any], device: torch.device
    ) -> None:
        if name not in (names := models.list_models(detection)):
            raise InputError(f'torchvision has no detector {name}. Give one of {", ".join(names)}.')
        if not checkpoint:
            url = models.get_model_weights(name).DEFAULT.url
            raise InputError(f"Give {name}'s weights with --checkpoint. torchvision's are at {url}")
        self.sources = [path := local_file(checkpoint)]
        state = _read_weights(path)
        super().__init__(name, _build(name, options), device)
        if not isinstance(self.model, SSD):
            _freeze_norms(self.model, state)
        copy_weights(self.model, state, path, _HINT)

    def load_file(self, picture: Path) -> Call:
        with Image.open(picture) as image:
            return partial(
                self.model,
                [to_tensor(ImageOps.exif_transpose(image).convert('RGB')).to(self.device)],
            )

    def read(self, output: Any) -> Detections:
        return detections(*map(output[0].get, ('boxes', 'scores', 'labels', 'masks')))

    def labels(self, categories: Collection[Id]) -> dict[Id, int] | None:
        classes = ScoredMixin.classes_of(self.model)
        count, has_background = classes.labels or 0, classes.has_background
        ids = [key for key in categories if isinstance(key, int) and key >= 0]
        if ids and len(ids) == len(categories) and max(ids) + 1 == count:
            return {key: key for key in ids}  # as in torchvision's COCO weights, which have gaps
        spare = count - len(categories)
        return in_order(categories, spare) if has_background <= spare <= 1 else None

    def methods(self) -> Iterator[Method]:
        model = self.model
        yield model.backbone, 'forward', 'backbone_ms'
        if not hasattr(model, 'roi_heads'):
            yield model.head, 'forward', 'convolutions_ms'
            if isinstance(model, InferenceMixin):
                yield from ((model, name, 'final_nms_ms') for name in ('levels', 'detect'))
            else:
                yield model.anchor_generator, 'forward', 'final_nms_ms'
                yield model, 'postprocess_detections', 'final_nms_ms'
            return
        yield model.rpn, 'forward', 'proposals_ms'
        yield model.rpn.head, 'forward', 'convolutions_ms'
        yield model.roi_heads, 'forward', 'roi_head_ms'
        yield model.roi_heads, 'postprocess_detections', 'final_nms_ms'
        for part in model.roi_heads.children():
            pools = isinstance(part, MultiScaleRoIAlign)
            yield part, 'forward', 'pooling_ms' if pools else 'roi_layers_ms'
        if model.roi_heads.has_mask():
            yield model.transform, 'postprocess', 'masks_ms'


def _build(name: str, options: Mapping[str, Any]) -> nn.Module:
    builder = models.get_model_builder(name)
    kind = inspect.signature(builder).return_annotation
    # The classes take any keyword, and ignore those that they do not know.
    known = {*inspect.signature(builder).parameters, *inspect.signature(kind).parameters}
    if unknown := sorted(options.keys() - (known - {'weights', 'weights_backbone', 'kwargs'})):
        raise InputError(f'{name} takes no {unknown[0]}. Give arguments of {kind.__name__}.')
    try:
        return builder(weights=None, weights_backbone=None, **options)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f'Cannot build {name} ({error}). Check --cfg-options.') from error


def _freeze_norms(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Most builders freeze batch norm when they load weights, and it then takes another time.

    A checkpoint of such a model counts no batches.
    """
    if any(str(key).endswith('num_batches_tracked') for key in state):
        return
    for parent in list(model.modules()):
        for name, norm in parent.named_children():
            if isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, FrozenBatchNorm2d(norm.num_features, norm.eps))


def _read_weights(path: str) -> Mapping[str, Any]:
    if hasattr(torch.serialization, 'add_safe_globals'):  # torchvision's train.py saves its flags
        torch.serialization.add_safe_globals([argparse.Namespace])
    content = load_file(path)
    nested = (content.get(key) for key in ('model', 'state_dict', 'model_state_dict'))
    return next((state for state in nested if isinstance(state, Mapping)), content)
