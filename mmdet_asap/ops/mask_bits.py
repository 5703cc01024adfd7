"""Masks with a bit for each cell, on which matrix NMS counts overlaps. For `stages.solo`."""

from typing import Any

import torch
from torch import Tensor

from .runtime.dispatch import declare


def pack_masks(maps: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """Finds the cells of (N, cells) maps that exceed a threshold.

    Returns them as the bits of (N, words) int64, then their number and their sum, each (N,) fp32.
    """
    return _pack_masks(maps=maps, threshold=threshold)


def mask_overlaps(bits: Tensor, labels: Tensor) -> Tensor:
    """(N, N) fp32: how many cells mask i shares with a later mask j of its label, or else 0."""
    return _mask_overlaps(bits=bits, labels=labels)


def _fake_bits(maps: Tensor, **_: Any) -> tuple[Tensor, ...]:
    count, cells = maps.shape
    bits = maps.new_empty((count, (cells + 63) // 64), dtype=torch.int64)
    return bits, *(maps.new_empty(count, dtype=torch.float32) for _ in range(2))


def _fake_overlaps(bits: Tensor, **_: Any) -> Tensor:
    return bits.new_empty((bits.shape[0],) * 2, dtype=torch.float32)


_pack_masks = declare('pack_masks', _fake_bits)
_mask_overlaps = declare('mask_overlaps', _fake_overlaps)
