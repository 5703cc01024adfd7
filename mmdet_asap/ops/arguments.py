"""Turns what users pass into what the compiled ops take, or names the argument that is wrong.

The usual types return at the first test, as a small op takes only microseconds.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError

MAX_CANDIDATES = 2**31 - 1  # core/problems.h's kMaxCandidates


def as_number(name: str, value: Any) -> float:
    """Converts a Python or numpy number, or a tensor of one element, to a float."""
    if type(value) is float:
        return value
    if not isinstance(value, str | bytes):
        try:  # torch 2.10 cannot compile contextlib.suppress
            return float(value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            pass
    raise InputError(f'{name} is {_shown(value)}: set it to one number.')


def as_whole(name: str, value: Any) -> int:
    if type(value) is int and -(2**63) <= value < 2**63:
        return value
    number = as_number(name, value)
    if not (number.is_integer() and abs(number) < 2**63):
        raise InputError(f'{name} is {_shown(value)}: set it to a whole number.')
    return int(number)


def as_limit(name: str, value: Any) -> int:
    """Converts a limit to an int. None, and a count that no input reaches, become -1."""
    if type(value) is int and -1 <= value <= MAX_CANDIDATES:
        return value
    if value is None or abs(as_number(name, value)) > MAX_CANDIDATES:
        return -1
    return as_whole(name, value)


def as_numbers(name: str, values: Any, count: int) -> tuple[float, ...]:
    if not hasattr(values, '__len__') or getattr(values, 'ndim', 1) == 0 or len(values) != count:
        raise InputError(f'{name} is {_shown(values)}: pass {count} numbers.')
    return tuple([x if type(x) is float else as_number(name, x) for x in values])


def check_threshold(name: str, value: Any) -> float:
    number = as_number(name, value)
    if number != number:
        raise InputError(f'{name} is NaN: set it to a number.')
    return number


def check_fraction(name: str, value: Any) -> float:
    if type(value) is float and 0 <= value <= 1:
        return value
    if isinstance(value, bool | str | None) or not 0 <= (number := as_number(name, value)) <= 1:
        raise InputError(f'{name} is {_shown(value)}: set it to a number between 0 and 1.')
    return number


def check_positive(name: str, value: Any) -> float:
    if isinstance(value, bool | str | None) or not (number := as_number(name, value)) > 0:
        raise InputError(f'{name} is {_shown(value)}: set it to a number above 0.')
    return number


def check_size(name: str, candidates: int) -> None:
    if candidates > MAX_CANDIDATES:
        raise InputError(
            f'{name} has {candidates} candidates, past the limit of {MAX_CANDIDATES}: split it.'
        )


def as_tensor(name: str, value: Any, like: Tensor | None = None, width: int = 1) -> Tensor:
    """Converts a numpy array or a list to a tensor on the device of `like`.

    `width` is how many numbers make one candidate, such as 4 for a box.
    """
    if isinstance(value, Tensor):
        return value
    import numpy as np  # torch does not require it, so tensors must do without

    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in 'biuf' or not array.ndim:
        raise InputError(f'{name} is {_shown(value)}: pass a tensor or an array of numbers.')
    check_size(name, array.size // width)
    if array.shape == (0,) and width > 1:  # an empty list has no columns
        array = array.reshape(0, width)
    # The copy also takes care of negative strides, byte order and read-only arrays.
    tensor = torch.from_numpy(array.astype(np.float32 if array.dtype.kind == 'f' else np.int64))
    return tensor if like is None else to_device(tensor, like)


def to_device(tensor: Tensor, like: Tensor) -> Tensor:
    """Moves a tensor to the device of `like`. A plain copy to a GPU would wait for its queue."""
    if tensor.device == like.device:
        return tensor
    return tensor.to(like.device, non_blocking=like.is_cuda)


def one_per_box(name: str, value: Any, boxes: Tensor) -> Tensor:
    """Converts (N,) or (N, 1) values to an (N,) tensor. The binding refuses other shapes."""
    tensor = as_tensor(name, value, boxes)
    return tensor[:, 0] if tensor.shape[1:] == (1,) else tensor


def as_levels(name: str, maps: Any, noun: str = 'maps') -> Sequence[Tensor]:
    """Converts maps to a list with a tensor for each level. A bare map is one level."""
    if not isinstance(maps, (list, tuple)):
        return [as_tensor(name, maps)]
    if not maps:
        raise InputError(f'Got no {noun} in {name}: pass one for each level.')
    for level in maps:
        if not isinstance(level, Tensor):
            return [as_tensor(name, level) for level in maps]
    return maps


def _shown(value: Any) -> str:
    shape = getattr(value, 'shape', ())
    if math.prod(shape) != 1:
        return f'of shape {list(shape)}'
    text = ' '.join(repr(value).split())
    return text if len(text) <= 60 else f'{text[:57]}...'
