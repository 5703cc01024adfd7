"""What transformers need beside packed linear layers: attention, and work in bands of tokens."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .packing import Packer
from .tensors import large_map

_BAND = 1 << 18  # values for each thread. What a layer makes of them is reused while in the cache.
_LEAST_ROWS = 512  # that pay for reading a layer's weights


def as_tokens(maps: Tensor) -> Tensor:
    """Returns (B, C, H, W) maps as (B, H * W, C)."""
    return maps.flatten(2).transpose(1, 2)


def band_size(width: int) -> int:
    """Returns how many tokens of this width to take at a time."""
    return max(_BAND // max(width, 1), _LEAST_ROWS) * torch.get_num_threads()


def in_bands(function: Callable[..., Tensor], *tokens: Any) -> Tensor:
    """Returns `function(*tokens)`, for a function that treats each token on its own.

    Tokens are (B, N, ...), and any but the first may be None. On a CPU, no step of the function
    then makes a large tensor, whose fresh pages can cost more than the step.
    """
    first = tokens[0]
    if first.dim() != 3 or not first.is_cpu or not first.numel():
        return function(*tokens)
    (batch, count, width), result = first.shape, None
    bands = min(round(batch * count / band_size(width)), count)
    if bands <= 1 or any(own is not None and own.shape[:2] != (batch, count) for own in tokens):
        return function(*tokens)
    size = -(-count // bands)
    for start in range(0, count, size):
        band = function(*(own if own is None else own[:, start : start + size] for own in tokens))
        if result is None:
            result = empty_tokens((batch, count, band.shape[2]), band)
        result[:, start : start + size] = band
    assert result is not None
    return result


def empty_tokens(shape: tuple[int, ...], like: Tensor) -> Tensor:
    result = large_map(shape, like.dtype, channels_last=False)
    return like.new_empty(shape) if result is None else result


def attention(twin: Any, packer: Packer) -> Callable[..., Tensor] | None:
    """Returns torch's MultiheadAttention on (B, N, C) tokens, without its table of weights."""
    if type(twin) is not nn.MultiheadAttention or twin.in_proj_weight is None:
        return None
    if twin.bias_k is not None or twin.add_zero_attn or twin.batch_first or twin.training:
        return None
    heads = twin.num_heads

    def operands(third: int) -> tuple[Tensor, Tensor | None]:
        bias = twin.in_proj_bias
        return twin.in_proj_weight.chunk(3)[third], None if bias is None else bias.chunk(3)[third]

    # Queries and keys in int8 would move DETR's boxes more than all its other layers do.
    finer = packer.backend if packer.backend.autocast else packer.fp32
    packed = [own.linear(*operands(i)) for i, own in enumerate([finer, finer, packer.backend])]

    def project(third: int, x: Tensor) -> Tensor:
        y = layer(x) if (layer := packed[third]) else F.linear(x, *operands(third))
        return y.unflatten(2, (heads, -1)).transpose(1, 2)

    def forward(*tokens: Tensor, mask: Tensor | None, padding: Tensor | None) -> Tensor:
        query, key, value = (project(third, x) for third, x in enumerate(tokens))
        if mask is not None and mask.dim() == 3:  # one for each picture and head
            mask = mask[:1, None] if mask.stride(0) == 0 else mask.unflatten(0, (-1, heads))
        masks = [] if mask is None else [_additive(mask, query)]
        masks += [] if padding is None else [_additive(padding, query)[:, None, None]]
        joined = sum(masks[1:], masks[0]) if masks else None
        result = F.scaled_dot_product_attention(query, key, value, joined)
        return twin.out_proj(result.transpose(1, 2).flatten(2))

    return forward


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return like.new_zeros(mask.shape).masked_fill_(mask, -torch.inf)
