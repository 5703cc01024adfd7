"""Multi-scale deformable attention, as in Deformable DETR."""

from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .arguments import as_tensor
from .runtime.dispatch import declare


def deformable_attention(
    value: Any, shapes: Any, locations: Any, weights: Any, references: Any = None
) -> Tensor:
    """Returns each query's weighted sum of bilinear samples, (B, Q, heads * channels).

    It takes the arguments of mmcv's `multi_scale_deformable_attn_pytorch`. Coordinates and sums are
    in fp32, and the result has the type of `value`. It gives no gradient.

    Args:
        value: (B, cells, heads, channels), with the levels' cells end to end.
        shapes: (L, 2), each level's height and width.
        locations: (B, Q, heads, L, points, 2) x and y, from 0 to 1 across a level. A point that is
            outside the map or not finite adds nothing.
        weights: (B, Q, heads, L, points).
        references: (B, Q, L, 2) points, or (B, Q, L, 4) centres and sides. With them, it takes the
            layers' outputs as they are: `locations` are the offsets that mmcv's module would scale
            and add, and `weights` are logits, for a softmax over each head's points.
    """
    given = dict(value=value, locations=locations, weights=weights)
    given.update({} if references is None else dict(references=references))
    tensors = {name: as_tensor(name, own) for name, own in given.items()}
    if torch.is_grad_enabled() and any(own.requires_grad for own in tensors.values()):
        raise InputError("deformable_attention gives no gradient: to train, call mmcv's function.")
    value = tensors['value']
    shapes = torch.as_tensor(shapes, device=value.device)
    result = _attend(shapes=shapes, **{'references': None, **tensors})
    return result.to(value.dtype) if value.is_floating_point() else result


def _fake(value: Tensor, shapes: Tensor, locations: Tensor, **_: Any) -> Tensor:
    shape = *locations.shape[:2], value.shape[2] * value.shape[3]
    return value.new_empty(shape, dtype=torch.float32)


_attend = declare('deformable_attention', _fake)
