"""Threshold and top-k on a dense head's maps, in one pass over them."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from .arguments import as_levels, as_limit, check_threshold
from .padding import floats, longs, padded_size
from .runtime.dispatch import can_read, declare, lacks_kernel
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
    if lacks_kernel('select', like):
        return _in_torch(maps, k, threshold)
    is_padded = k > 0 or threshold == -math.inf or not can_read(like)
    room = k if is_padded else _FIRST_ROOM
    while True:
        values, indices, counts = _select(maps=maps, k=room, threshold=threshold)
        if is_padded:
            return Selection(values, indices, counts)
        most = int(counts.max()) if counts.numel() else 0
        if most < room:
            return Selection(values[..., :most].clone(), indices[..., :most].clone(), counts)
        room *= _GROWTH


def _in_torch(maps: Sequence[Tensor], k: int, threshold: float) -> Selection:
    """`select` in torch on the maps' own device, which is faster than copying them to the CPU."""
    if any(level.ndim != 4 or level.shape[0] != maps[0].shape[0] for level in maps):
        shapes = [list(level.shape) for level in maps]
        raise InputError(f'Maps have shapes {shapes}: pass (images, channels, height, width).')
    found = []
    for image, level in itertools.product(range(maps[0].shape[0]), maps):
        scores = level[image].detach().permute(1, 2, 0).flatten().float()
        (places,) = torch.where(scores > threshold if threshold > -math.inf else scores == scores)
        best, order = scores[places].sort(descending=True, stable=True)
        found.append((best[:k], places[order[:k]]) if k > 0 else (best, places[order]))
    lengths = [len(best) for best, _ in found]
    bounded = k > 0 or threshold == -math.inf
    rows = padded_size(_largest(maps), k) if bounded else max(lengths, default=0)
    values = floats(maps[0], len(found), rows).zero_()
    indices = longs(maps[0], len(found), rows).fill_(-1)
    for row, (best, places) in enumerate(found):
        values[row, : len(best)], indices[row, : len(best)] = best, places
    parts = values, indices, indices.new_tensor(lengths)
    return Selection(*(part.unflatten(0, (maps[0].shape[0], len(maps))) for part in parts))


def _largest(maps: Sequence[Tensor]) -> Any:
    return functools.reduce(torch.sym_max, (math.prod(level.shape[1:]) for level in maps))


def _fake(maps: Sequence[Tensor], k: int, threshold: float) -> tuple[Tensor, ...]:
    shape = (maps[0].shape[0], len(maps), padded_size(_largest(maps), k))
    return floats(maps[0], *shape), longs(maps[0], *shape), longs(maps[0], *shape[:2])


def _check_cases() -> Iterator[dict[str, Any]]:
    scores = Samples().scores
    yield dict(maps=[scores(1, 5, 50, 60).bfloat16(), scores(1, 5, 2, 3)], k=9000, threshold=0.1)


_select = declare('select', _fake, _check_cases)
