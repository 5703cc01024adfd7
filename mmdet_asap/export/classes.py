"""The names of an exported detector's classes."""

from collections.abc import Iterator, Mapping
from typing import Any

from mmdet.registry import DATASETS
from mmengine import Config

from ..engine.configs import sections


def class_names(cfg: Config, checkpoint: Mapping[str, Any], count: int) -> list[str]:
    """The first names that are as many as the classes, or else the labels' numbers."""
    fitting = (names for names in _candidates(cfg, checkpoint) if len(names or ()) == count)
    return [str(name) for name in next(fitting, range(count))]


def _candidates(cfg: Config, checkpoint: Mapping[str, Any]) -> Iterator[Any]:
    """A checkpoint knows what it was trained on, so it comes first, as in `init_detector`."""
    meta = checkpoint.get('meta') or {}
    for part in (meta.get('dataset_meta') or {}, meta):
        yield from (names for key, names in part.items() if key in ('classes', 'CLASSES'))
    for dataset in sections(cfg.get('test_dataloader')):
        if 'pipeline' in dataset:
            kind = dataset['type']
            kind = DATASETS.get(kind) if isinstance(kind, str) else kind
            if hasattr(kind, '_load_metainfo'):
                yield kind._load_metainfo(dataset.get('metainfo')).get('classes')
