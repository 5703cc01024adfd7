"""Makes a file's metadata: above all, a config's test pipeline as a resize rule."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
from mmcv.transforms import LoadImageFromFile
from mmdet.datasets import transforms
from mmdet.registry import TRANSFORMS
from mmengine import Config

from ..engine.configs import sections
from ..errors import InputError
from ..predict.metadata import Metadata, WholeMasks
from ..predict.resizing import Pair, ResizeRule
from .graph import Graph

_LEAVE_THE_PICTURE = transforms.LoadAnnotations, transforms.PackDetInputs
_EXTREME_SHAPES = (1, 1), (1, 10**6), (10**6, 1)


def describe(graph: Graph, rule: ResizeRule, classes: list[str]) -> Metadata:
    """The metadata of a file that will hold this graph."""
    masks = graph.heads.masks
    is_whole = hasattr(masks, 'stride')
    return Metadata(
        classes,
        rule,
        mask_threshold=masks and masks.threshold,
        whole_masks=WholeMasks(*(getattr(masks, own.name) for own in fields(WholeMasks)))
        if is_whole
        else None,
        final_score_thr=graph.final_scores.score_thr,
        takes_original_sizes=graph.final_scores.network is not None and rule.pad_value is not None,
    )


def resize_rule(cfg: Config, multiple: int, size: Pair | None) -> ResizeRule:
    """Converts the test pipeline to a `ResizeRule`. Raises InputError for any other transform.

    `multiple` is the model's `pad_size_divisor`, and `size` replaces the pipeline's sizes.
    """
    datasets = [part for part in sections(cfg.get('test_dataloader')) if 'pipeline' in part]
    if not datasets:
        raise InputError(f'{cfg.filename} has no test pipeline, which says how to resize. Add one.')
    rule, is_resized = ResizeRule(None, 'stretch', multiple=multiple), False
    for step in map(TRANSFORMS.build, datasets[0]['pipeline']):
        kind, is_padded = type(step), rule.pad_value is not None
        if kind is transforms.Resize and not (is_resized or is_padded):
            rule, is_resized = _with_resizing(rule, step), True
        elif kind is transforms.Pad and not is_padded:
            rule = _with_padding(rule, step)
        elif kind is LoadImageFromFile:
            if step.color_type != 'grayscale':
                _require(step, color_type='color')
            rule = replace(rule, grey=step.color_type == 'grayscale', floats=step.to_float32)
        elif kind not in _LEAVE_THE_PICTURE:
            raise _refusal(f'has {kind.__name__}')
    if size is not None:
        return _at_size(rule, size)
    first, *others = {rule.sizes(*shape)[-1] for shape in _EXTREME_SHAPES}
    return rule if others else replace(rule, size=first)


def _with_resizing(rule: ResizeRule, step: Any) -> ResizeRule:
    _require(step, backend='cv2', interpolation='bilinear')
    rule = replace(rule, fit='sides' if step.keep_ratio else 'stretch')
    if step.scale:
        return replace(rule, scale=(step.scale[1], step.scale[0]))
    return replace(rule, factor=(step.scale_factor[1], step.scale_factor[0]))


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
    keeps_shape = rule.fit != 'stretch' or (not rule.scale and rule.factor[0] == rule.factor[1])
    fit: Any = 'inside' if keeps_shape else 'stretch'
    return replace(rule, scale=size, fit=fit, pad_to=rule.pad_value and size, size=size)


def _require(step: Any, **options: Any) -> None:
    for name, value in options.items():
        if getattr(step, name) != value:
            raise _refusal(f'has {type(step).__name__} with {name}={getattr(step, name)!r}')


def _refusal(cause: str) -> InputError:
    return InputError(
        f'The test pipeline {cause}, and cannot be exported. It may load a colour or grey picture, '
        'Resize it once (bilinear), and then Pad it with a constant.'
    )
