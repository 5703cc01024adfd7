"""Swin's padding, merging and windows, in forms that can be traced for any size and batch."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.backbones.swin import ShiftWindowMSA
from mmdet.models.layers import AdaptivePadding, PatchMerging
from torch import Tensor


def _adaptive_padding(self: Any, x: Tensor) -> Tensor:
    below, right = (
        torch.sym_max(((side - 1) // step) * step + (kernel - 1) * gap + 1 - side, 0)
        if (kernel - 1) * gap + 1 < step
        else ((side - 1) // step) * step + (kernel - 1) * gap + 1 - side
        for side, kernel, step, gap in zip(
            x.shape[2:], self.kernel_size, self.stride, self.dilation, strict=True
        )
    )
    top, left = (below // 2, right // 2) if self.padding == 'same' else (0, 0)
    return F.pad(x, [left, right - left, top, below - top])


def _patch_merging(self: Any, x: Tensor, size: tuple[int, int]) -> tuple[Tensor, tuple[int, int]]:
    unfold = self.sampler
    x = x.unflatten(1, size).permute(0, 3, 1, 2)
    x = self.adap_padding(x) if self.adap_padding else x
    x = F.pad(x, [unfold.padding[1]] * 2 + [unfold.padding[0]] * 2) if any(unfold.padding) else x
    rows, columns = (  # (patches, kernel) each
        torch.arange((side - (kernel - 1) * gap - 1) // step + 1)[:, None] * step
        + torch.arange(kernel) * gap
        for side, kernel, step, gap in zip(
            x.shape[2:], unfold.kernel_size, unfold.stride, unfold.dilation, strict=True
        )
    )
    places = _in_windows((rows, columns), x.shape[3])
    patches = x.flatten(2).transpose(1, 2).index_select(1, places.flatten())
    x = patches.unflatten(1, places.shape).transpose(2, 3).flatten(2)
    return self.reduction(self.norm(x) if self.norm else x), (rows.shape[0], columns.shape[0])


def _shifted_windows(self: Any, query: Tensor, size: tuple[int, int]) -> Tensor:
    """Pads, shifts and cuts the map into windows by one gather, and undoes that by another."""
    side, shift, width = self.window_size, self.shift_size, size[1]
    sources, targets, regions = [], [], []
    for length in size:
        count = (length + side - 1) // side
        places = torch.arange(count * side).view(count, side)  # in the shifted map
        is_wrapped = places >= count * side - shift
        sources.append(torch.where(is_wrapped, places - count * side, places) + shift)
        regions.append(is_wrapped.long())
        own = torch.arange(length) - shift
        targets.append(torch.where(own < 0, own + count * side, own))
    outside = _in_windows(((own >= n).long() for own, n in zip(sources, size, strict=True)), 1)
    places = torch.where(outside > 0, size[0] * width, _in_windows(sources, width))
    windows = F.pad(query, (0, 0, 0, 1)).index_select(1, places.flatten())  # padding is the last
    windows = windows.unflatten(1, places.shape)

    attention, cells = self.w_msa, side * side
    bias = attention.relative_position_bias_table[attention.relative_position_index.view(-1)]
    bias = bias.view(cells, cells, -1).permute(2, 0, 1)
    if shift:
        region = _in_windows(regions, 2)
        bias = bias + (region[:, None, :, None] != region[:, None, None]).float() * -100
    q, k, v = (
        attention.qkv(windows).unflatten(3, (3, attention.num_heads, -1)).movedim(2, 4).unbind(2)
    )
    weights = ((q * attention.scale) @ k.transpose(3, 4) + bias).softmax(4)
    windows = attention.proj((weights @ v).transpose(2, 3).flatten(3))

    rows, columns = targets
    window = rows[:, None] // side * sources[1].shape[0] + columns // side
    places = window * cells + rows[:, None] % side * side + columns % side
    return windows.flatten(1, 2).index_select(1, places.flatten())


def _in_windows(sides: Iterable[Tensor], width: int) -> Tensor:
    """(windows, cells) of `row * width + column`, from each side's (windows, cells)."""
    rows, columns = sides
    return (rows[:, None, :, None] * width + columns[:, None]).flatten(2).flatten(0, 1)


FORMS: list[tuple[type, str, Callable[..., Any]]] = [
    (AdaptivePadding, 'forward', _adaptive_padding),
    (PatchMerging, 'forward', _patch_merging),
    (ShiftWindowMSA, 'forward', _shifted_windows),
]
