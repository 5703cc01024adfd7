"""Thresholds that hold one value for each class, in the order of the labels."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .arguments import check_threshold, to_device

Threshold = float | tuple[float, ...]


def is_by_class(value: Any) -> bool:
    """Whether a threshold has a value for each class. An array of one element is a number."""
    return isinstance(value, list | tuple) or math.prod(getattr(value, 'shape', ())) != 1


def read_threshold(
    name: str, value: Any, check: Callable[[str, Any], float] = check_threshold
) -> Threshold:
    if type(value) is float or not is_by_class(value):
        return check(name, value)
    values = value.tolist() if hasattr(value, 'tolist') else value
    if not values:
        raise InputError(f'{name} has 0 values: give one for each class, or one for all.')
    return tuple([check(f'{name}[{label}]', own) for label, own in enumerate(values)])


def least_and_each(threshold: Threshold) -> tuple[float, tuple[float, ...]]:
    """The smallest value, and each class's own (empty if they share one), as the ops take them."""
    return (min(threshold), threshold) if isinstance(threshold, tuple) else (threshold, ())


def check_count(name: str, threshold: Threshold, classes: int) -> None:
    if isinstance(threshold, tuple) and len(threshold) not in (0, classes):
        raise InputError(
            f'{name} has {len(threshold)} values for {classes} classes: give one for each class, '
            'or one for all.'
        )


def check_labels(name: str, values: tuple[float, ...], labels: Tensor) -> None:
    """Raises InputError unless each label has a value. This waits for the device."""
    if labels.numel():
        low, high = torch.stack(labels.aminmax()).tolist()
        if low < 0 or high >= len(values):
            raise InputError(
                f'{name} has {len(values)} values, but the labels run from {low} to {high}: give '
                f'one for each label from 0 up, which is at least {high + 1}.'
            )


def as_column(values: tuple[float, ...], like: Tensor) -> Tensor:
    """The values as a (C,) tensor beside `like`, in fp32, in which the kernels compare."""
    return to_device(torch.tensor(values, dtype=torch.float32, device='cpu'), like)


def only_above(scores: Tensor, thresholds: Tensor) -> Tensor:
    """The scores in fp32, with NaN, which is no candidate, for those up to their threshold."""
    scores = scores.float()
    return torch.where(scores > thresholds, scores, torch.nan)
