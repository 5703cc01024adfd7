"""`network=` in MMDetection's transformers: fused forms of attention, FFNs and Swin's blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmcv import cnn
from mmcv.cnn.bricks import DropPath
from mmcv.cnn.bricks.transformer import FFN, MultiheadAttention
from mmdet.models.backbones.swin import ShiftWindowMSA, SwinBlock, WindowMSA
from mmdet.models.layers import DetrTransformerEncoderLayer
from torch import Tensor, nn

from ...layers.blocks import has_stock_module
from ...layers.packing import Fuser, Packer, runs_as
from ...layers.tokens import attention, band_size, empty_tokens, in_bands
from .attention import AttentionMixin, attend, suits_our_op

Forward = Callable[..., Any] | None

# In eval mode, these treat each token on its own.
_TOKEN_WISE = (
    *(nn.Linear, cnn.Linear, nn.LayerNorm, nn.ReLU, nn.GELU, nn.SiLU),
    *(nn.Identity, nn.Dropout, cnn.bricks.Dropout, DropPath, nn.Sequential, FFN),
)


def _is_plain(twin: Any) -> bool:
    """Tells whether no code of a user's sees how the twin's layers are called, and none drops."""
    return not has_stock_module(twin) and not any(layer.training for layer in twin.modules())


def _are_token_wise(*twins: Any) -> bool:
    return all(map(_is_plain, twins)) and all(
        any(runs_as(type(layer), kind) for kind in _TOKEN_WISE)
        and len(getattr(layer, 'normalized_shape', [0])) == 1
        for twin in twins
        for layer in twin.modules()
    )


def _ffn(ffn: Any, packer: Packer) -> Forward:
    whole = ffn.forward

    def forward(x: Tensor, identity: Tensor | None = None, **deprecated: Any) -> Tensor:
        return whole(x, identity, **deprecated) if deprecated else in_bands(whole, x, identity)

    return forward if _are_token_wise(ffn) else None


def _encoder_layer(layer: Any, packer: Packer) -> Forward:
    first, ffn, second = layer.norms[0], layer.ffn, layer.norms[1]

    def forward(query: Tensor, query_pos: Tensor, key_padding_mask: Any, **options: Any) -> Tensor:
        options.update(query_pos=query_pos, key_pos=query_pos, key_padding_mask=key_padding_mask)
        attended = layer.self_attn(query=query, key=query, value=query, **options)
        return in_bands(lambda x: second(ffn(first(x))), attended)

    return forward if _are_token_wise(first, ffn, second) else None


def _deformable(module: Any, packer: Packer) -> Forward:
    is_ours = _is_plain(module) and suits_our_op(module)
    return partial(attend, module, run=in_bands) if is_ours else None


class _Attention:
    """Stands for torch's module inside mmcv's, which gives (N, B, C) and reads the result alone."""

    def __init__(self, forward: Callable[..., Tensor]) -> None:
        self.forward = forward

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, key_padding_mask: Any
    ) -> tuple[Tensor]:
        tokens = (x.transpose(0, 1) for x in (query, key, value))
        return (self.forward(*tokens, mask=attn_mask, padding=key_padding_mask).transpose(0, 1),)


def _multihead(module: Any, packer: Packer) -> Forward:
    if not has_stock_module(module.attn) and (forward := attention(module.attn, packer)):
        vars(module)['attn'] = _Attention(forward)  # mmcv's own `forward` stays
    return None


def _swin_block(block: Any, packer: Packer) -> Forward:
    """Takes a band of windows through the whole block, where stock copies the map seven times."""
    if packer.device.type != 'cpu' or not _is_plain(block):
        return None
    shifted: Any = block.attn
    core: Any = getattr(shifted, 'w_msa', None)
    if (type(shifted), type(core)) != (ShiftWindowMSA, WindowMSA):
        return None
    skipped = core.attn_drop, core.proj_drop, shifted.drop
    if not _are_token_wise(block.norm1, block.norm2, block.ffn, core.qkv, core.proj, *skipped):
        return None
    side, heads = shifted.window_size, core.num_heads

    def band(x: Tensor, slots: Tensor, count: int, mask: Tensor) -> Tensor:
        """Takes the real tokens of `count` windows, and their places among the padding."""
        normed = block.norm1(x)
        windows = normed.new_zeros(count * side**2, x.shape[1]).index_copy_(0, slots, normed)
        qkv = core.qkv(windows).view(count, side**2, 3, heads, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(
            qkv[0], qkv[1], qkv[2], mask.to(qkv), scale=core.scale
        )
        x = x + core.proj(mixed.transpose(1, 2).reshape(len(windows), -1).index_select(0, slots))
        return block.ffn(block.norm2(x), identity=x)

    def forward(x: Tensor, hw_shape: tuple[int, int]) -> Tensor:
        assert x.shape[1] == hw_shape[0] * hw_shape[1]  # as in stock
        bias = core.relative_position_bias_table[core.relative_position_index]
        bias, result = bias.permute(2, 0, 1).contiguous()[None], None
        count = max(band_size(x.shape[2]) // side**2, 1)
        for cells, regions in _windows(*hw_shape, side, shifted.shift_size, count):
            slots = (cells >= 0).flatten().nonzero()[:, 0]
            rows, mask = cells.flatten()[slots], bias
            if regions.any():
                mask = bias - 100.0 * (regions[:, None, :, None] != regions[:, None, None])
            for picture in range(len(x)):
                y = band(x[picture].index_select(0, rows), slots, len(cells), mask)
                result = empty_tokens(x.shape, y) if result is None else result
                result[picture].index_copy_(0, rows, y)
        return x if result is None else result

    return forward


def _windows(height: int, width: int, side: int, shift: int, count: int) -> Any:
    """Yields `count` windows at a time: each token's cell, or -1 for padding, and its region.

    The shift wraps around the map. Tokens of different regions are no neighbours on it.
    """

    def axis(size: int) -> Tensor:
        padded = size + -size % side
        return ((torch.arange(padded, device='cpu') + shift) % padded).view(-1, side)

    rows, columns = axis(height)[:, None, :, None], axis(width)[None, :, None, :]
    cells = torch.where((rows < height) & (columns < width), rows * width + columns, -1)
    regions = (2 * (rows < shift) + (columns < shift)).view(-1, side**2)
    order = regions.any(1).argsort(stable=True)  # so that most bands need no mask
    cells, regions = cells.view(-1, side**2)[order], regions[order]
    return zip(cells.split(count), regions.split(count), strict=True)


FUSERS: dict[type, Fuser] = {
    FFN: _ffn,
    MultiheadAttention: _multihead,
    AttentionMixin: _deformable,
    DetrTransformerEncoderLayer: _encoder_layer,
    SwinBlock: _swin_block,
}
