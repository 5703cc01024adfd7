"""Reads a config's test pipeline into a resize rule, or refuses it by name."""

from dataclasses import replace
from typing import Any

import numpy as np
from mmcv.transforms import LoadImageFromFile
from mmdet.datasets import transforms
from mmdet.registry import TRANSFORMS
from mmengine import Config

from ..engine.configs import sections
from ..errors import InputError
from .resizing import Pair, ResizeRule

_LEAVE_THE_PICTURE = transforms.LoadAnnotations, transforms.PackDetInputs
_SHAPES = (100, 100), (100, 333), (333, 100)


def resize_rule(cfg: Config, multiple: int, size: Pair | None) -> ResizeRule:
    """`multiple` is the model's own padding, and `size` replaces the pipeline's sizes."""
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
    first, *others = {rule.sizes(*shape)[-1] for shape in _SHAPES}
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
    multiple = int(np.lcm(rule.multiple, rule.pad_multiple))
    if any(side % multiple for side in size):
        raise InputError(f'--size is {size[0]} {size[1]}. Give multiples of {multiple}.')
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
