"""Threshold and top-k on a dense head's maps, in one pass over them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import as_levels, as_limit, check_threshold
from .padding import floats, longs, padded_size
from .runtime.dispatch import can_read, declare
from .runtime.self_check import Samples

# With no limit, results get this much room at first. More costs another pass over the maps.
_FIRST_ROOM, _GROWTH = 1 << 14, 8


class Selection(NamedTuple):
    """For B images and L levels, best first. Entries past a count are 0, with index -1."""

    values: Tensor  # (B, L, K)
    indices: Tensor  # (B, L, K)
    counts: Tensor  # (B, L)


def select(maps: Sequence[Tensor], k: int, threshold: float = -math.inf) -> Selection:
    """Finds the `k` largest values above `threshold`, for each image and level.

    Args:
        maps: for each level, (B, channels, H, W) logits or scores. NaN is never selected.
        k: 0 or less for no limit. With a threshold, K is then the largest count.
        threshold: in the maps' own unit, so for logits it is the logit of a score threshold.

    An index points into `maps[level][image].permute(1, 2, 0).flatten()`. With C classes, its
    prior is `index // C` and its label `index % C`.
    """
    maps, k = as_levels('maps', maps), as_limit('k', k)
    like, threshold = maps[0], check_threshold('threshold', threshold)
    if k > 0 or threshold == -math.inf or not can_read(like):
        return Selection(*_select(like, maps, k, threshold))
    room = _FIRST_ROOM
    while True:
        values, indices, counts = _select(like, maps, room, threshold)
        most = int(counts.max()) if counts.numel() else 0
        if most < room:
            return Selection(values[..., :most].clone(), indices[..., :most].clone(), counts)
        room *= _GROWTH


def _fake(maps: Sequence[Tensor], k: int, threshold: float) -> tuple[Tensor, ...]:
    largest = 0
    for level in maps:
        largest = torch.sym_max(largest, math.prod(level.shape[1:]))
    shape = (maps[0].shape[0], len(maps), padded_size(largest, k))
    return floats(maps[0], *shape), longs(maps[0], *shape), longs(maps[0], *shape[:2])


def _check_cases() -> Iterator[tuple[Any, ...]]:
    scores = Samples().scores
    yield [scores(1, 5, 50, 60).bfloat16(), scores(1, 5, 2, 3)], 9000, 0.1


_select = declare('select', _fake, _check_cases)
