"""Makes a file's metadata: a config's class names, and its test pipeline as a resize rule."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from mmcv.transforms import LoadImageFromFile
from mmdet.datasets import transforms
from mmdet.registry import DATASETS, TRANSFORMS
from mmengine import Config

from ..engine.configs import sections
from ..errors import InputError
from ..predict.metadata import Metadata
from ..predict.resizing import Pair, ResizeRule
from .graph import Graph

_LEAVE_THE_PICTURE = transforms.LoadAnnotations, transforms.PackDetInputs
_EXTREME_SHAPES = (1, 1), (1, 10**6), (10**6, 1)


def describe(graph: Graph, rule: ResizeRule, classes: list[str]) -> Metadata:
    """The metadata of a file that will hold this graph."""
    return Metadata(
        classes,
        rule,
        mask_threshold=graph.heads.masks and graph.heads.masks.threshold,
        final_score_thr=graph.final_scores.score_thr,
        takes_original_sizes=graph.final_scores.network is not None and rule.pad_value is not None,
    )


def class_names(cfg: Config, checkpoint: Mapping[str, Any], count: int) -> list[str]:
    """Returns the checkpoint's or the test set's `count` class names, or else their numbers."""
    fitting = (names for names in _known_names(cfg, checkpoint) if len(names or ()) == count)
    return [str(name) for name in next(fitting, range(count))]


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
                yield kind._load_metainfo(dataset.get('metainfo')).get('classes')


def resize_rule(cfg: Config, multiple: int, size: Pair | None) -> ResizeRule:
    """Converts the test pipeline to a `ResizeRule`. Raises InputError for any other transform.

    `multiple` is the model's `pad_size_divisor`, and `size` replaces the pipeline's sizes.
    """
    datasets = [part for part in sections(cfg.get('test_dataloader')) if 'pipeline' in part]
    if not datasets:
        raise InputError(f'{cfg.filename} has no test pipeline, which says how to resize. Add one.')
    rule = None
    for step in map(TRANSFORMS.build, datasets[0]['pipeline']):
        kind = type(step)
        if kind is transforms.Resize and rule is None:
            rule = _resizing(step, multiple)
        elif kind is transforms.Pad and rule is not None and rule.pad_value is None:
            rule = _with_padding(rule, step)
        elif kind is LoadImageFromFile:
            _require(step, to_float32=False, color_type='color')
        elif kind not in _LEAVE_THE_PICTURE:
            raise _refusal(f'has {kind.__name__}')
    if rule is None:
        raise _refusal('has no Resize')
    if size is not None:
        return _at_size(rule, size)
    first, *others = {rule.sizes(*shape)[-1] for shape in _EXTREME_SHAPES}
    return rule if others else replace(rule, size=first)


def _resizing(step: Any, multiple: int) -> ResizeRule:
    _require(step, scale_factor=None, backend='cv2', interpolation='bilinear')
    width, height = step.scale
    return ResizeRule((height, width), 'sides' if step.keep_ratio else 'stretch', multiple=multiple)


def _with_padding(rule: ResizeRule, step: Any) -> ResizeRule:
    _require(step, padding_mode='constant')
    value = step.pad_val.get('img', 0)
    # OpenCV reads a lone float as the first channel's.
    blue, green, red = np.rint([*np.ravel([value] * 3 if type(value) is int else value), 0, 0][:3])
    return replace(
        rule,
        pad_value=(int(blue), int(green), int(red)),
        pad_to='square' if step.pad_to_square else step.size and (step.size[1], step.size[0]),
        pad_multiple=step.size_divisor or 1,
    )


def _at_size(rule: ResizeRule, size: Pair) -> ResizeRule:
    if any(side % rule.size_step for side in size):
        raise InputError(f'--size is {size[0]} {size[1]}. Give multiples of {rule.size_step}.')
    fit: Any = 'stretch' if rule.fit == 'stretch' else 'inside'
    return replace(rule, scale=size, fit=fit, pad_to=rule.pad_value and size, size=size)


def _require(step: Any, **options: Any) -> None:
    for name, value in options.items():
        if getattr(step, name) != value:
            raise _refusal(f'has {type(step).__name__} with {name}={getattr(step, name)!r}')


def _refusal(cause: str) -> InputError:
    return InputError(
        f'The test pipeline {cause}, and cannot be exported. It may load a colour picture, Resize '
        'it once (bilinear, to a scale), and then Pad it with a constant.'
    )
