"""Builds a config's model as the Runner would, and finds the names of its classes."""

import copy
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from mmdet.models.dense_heads import SSDHead
from mmdet.registry import DATASETS, HOOKS, MODELS
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from torch import nn

from ..errors import InputError
from ..models.registered import ASAPHook
from .configs import sections

HOOK_KEYS = ('default_hooks', 'custom_hooks')


def build_model(cfg: Config, device: Any = 'cpu') -> Any:
    """Returns the model in eval mode, without weights, once its `ASAPHook`s have acted on it."""
    arguments = copy.deepcopy(cfg.model)  # Detectors write into their sections.
    if cfg.get('data_preprocessor'):
        arguments.setdefault('data_preprocessor', cfg.data_preprocessor)
    model = revert_sync_batchnorm(MODELS.build(arguments))
    model.to(device)
    mend_ssd(model)
    for part in hooks_of(cfg):
        hook = HOOKS.build({key: value for key, value in part.items() if key != 'priority'})
        hook.before_run(SimpleNamespace(model=model))
    model.eval()  # which returns None in distillation models
    return model


def hooks_of(cfg: Config) -> list[dict[str, Any]]:
    return list(asap_hooks([cfg.get(key) for key in HOOK_KEYS]))


def asap_hooks(node: Any) -> Iterator[dict[str, Any]]:
    """The sections under `node` that build an ASAPHook, or a subclass of it."""
    for part in sections(node):
        kind = part.get('type')
        found = HOOKS.get(kind) if isinstance(kind, str) else kind
        if isinstance(found, type) and issubclass(found, ASAPHook):
            yield part
        elif found is None and 'asap' in str(kind).lower():
            raise InputError(f"There is no hook {kind!r}. Write type='mmdet_asap.ASAPHook'.")


def mend_ssd(model: nn.Module) -> None:
    """Lets a stock SSDHead predict. MMDetection 3.3 reads its `loss_cls`, and it has none."""
    for head in model.modules():
        if isinstance(head, SSDHead) and not hasattr(head, 'loss_cls'):
            head.loss_cls = None


def class_names(cfg: Config, checkpoint: Mapping[str, Any], count: int | None) -> tuple[str, ...]:
    """The checkpoint's or else the test set's class names, if they are `count`. None takes any."""
    known = filter(None, _known_names(cfg, checkpoint))
    return tuple(map(str, next((names for names in known if count in (None, len(names))), ())))


def _known_names(cfg: Config, checkpoint: Mapping[str, Any]) -> Iterator[Any]:
    """Lists of class names: the checkpoint's first, as in `init_detector`, then the test set's."""
    meta = checkpoint.get('meta') or {}
    for part in (meta.get('dataset_meta') or {}, meta):
        yield from (names for key, names in part.items() if key in ('classes', 'CLASSES'))
    for dataset in sections(cfg.get('test_dataloader')):
        if 'pipeline' in dataset:
            kind = dataset['type']
            kind = DATASETS.get(kind) if isinstance(kind, str) else kind
            if hasattr(kind, '_load_metainfo'):
                metainfo = kind._load_metainfo(dataset.get('metainfo'))
                yield from (metainfo.get(key) for key in ('classes', 'thing_classes'))
