"""Takes a head's best candidates only, and more of them if NMS turns out to need more."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops import Selection, select
from ..ops.by_class import as_column
from .results import Kept

# Going deeper costs another pass over the maps, so the first try is generous.
_FIRST_DEPTH, _DEPTH_PER_KEPT, _GROWTH = 1000, 10, 8


class Candidates(NamedTuple):
    """One image's candidates, level after level, and best first on each."""

    scores: Tensor  # (N,)
    indices: Tensor  # (N,) as `select` numbers them
    counts: list[int]  # on each level


@functools.lru_cache(maxsize=64)
def logit_threshold(score_thr: float, device: torch.device) -> float:
    """The largest fp32 logit whose sigmoid, as this device rounds it, is not above `score_thr`."""
    if score_thr < 0:
        return -math.inf
    low, high = -200.0, 200.0
    while True:
        # Enough copies for torch's vector code, which is what a whole map goes through.
        logits = torch.full((64,), (low + high) / 2, dtype=torch.float32, device=device)
        middle = logits[0].item()
        if middle in (low, high):
            return low if high < 200 else math.inf
        low, high = (low, middle) if logits.sigmoid()[0] > score_thr else (middle, high)


def search_best_first(
    maps: Sequence[Tensor],
    decode_and_nms: Callable[[int, Candidates], Kept],
    *,
    threshold: float,
    most: int | None,
    limit: int,
    are_logits: bool = False,
) -> list[Kept]:
    """Runs `decode_and_nms(image, candidates)` on each level's `most` best above `threshold`.

    It tries a few candidates first, and more only if needed. `decode_and_nms` may only lower
    scores, and returns its best `limit` results in order. Once these all outscore the candidates
    left out, no such candidate could have changed them.

    Args:
        maps: for each level, (B, channels, H, W) scores, or logits for a sigmoid.
        most: None for all.
        limit: 0 or less for none.
    """
    if are_logits:
        threshold = logit_threshold(threshold, maps[0].device)
    deepest = math.inf if most is None else most
    first_depth = int(min(max(_FIRST_DEPTH, _DEPTH_PER_KEPT * limit), deepest))
    first = select(maps, max(first_depth, 1), threshold)
    results = []
    for image, counts in enumerate(first.counts.tolist()):
        depth, counts = first_depth, counts if first_depth else [0] * len(maps)
        candidates = unpadded(first, image, counts, are_logits)
        result = decode_and_nms(image, candidates)
        while depth < deepest and not _is_settled(result, candidates, depth, limit):
            depth = int(min(depth * _GROWTH, deepest))
            more = select([level[image : image + 1] for level in maps], depth, threshold)
            candidates = unpadded(more, 0, more.counts[0].tolist(), are_logits)
            result = decode_and_nms(image, candidates)
        results.append(result)
    return results


def above_their_class(maps: Tensor, thresholds: tuple[float, ...], are_logits: bool) -> Tensor:
    """(B, A * C, H, W) maps with NaN, which is no candidate, up to each class's threshold."""
    floors = as_column(thresholds * (maps.shape[1] // len(thresholds)), maps)[:, None, None]
    scores = maps.float().sigmoid() if are_logits else maps.float()
    return torch.where(scores > floors, maps, torch.nan)


def best_of_each_class(maps: Sequence[Tensor], classes: int, most: int) -> list[Tensor]:
    """The maps with NaN, which is no candidate, for all but each class's `most` best."""
    levels = [level.permute(0, 2, 3, 1).flatten(1).unflatten(1, (-1, classes)) for level in maps]
    rows = torch.cat(levels, 1).transpose(1, 2)  # (B, C, priors)
    flat, priors = rows.flatten(0, 1), rows.shape[2]
    best = select([flat[:, None, None]], most).indices[:, 0]
    # The padding's -1 lands on the spare column.
    chosen = flat.new_zeros(len(flat), priors + 1, dtype=torch.bool)
    chosen.scatter_(1, best % (priors + 1), True)
    masked = torch.where(chosen[:, :-1].view_as(rows), rows, torch.nan)
    return list(masked[:, :, None].split([level.shape[1] for level in levels], dim=3))


def unpadded(
    selection: Selection, image: int, counts: list[int], are_logits: bool = False
) -> Candidates:
    values, indices = (
        torch.cat([padded[image, level, :count] for level, count in enumerate(counts)])
        for padded in selection[:2]
    )
    return Candidates(values.sigmoid_() if are_logits else values, indices, counts)


def _is_settled(result: Kept, candidates: Candidates, depth: int, limit: int) -> bool:
    counts = candidates.counts
    cuts = [sum(counts[: level + 1]) - 1 for level, count in enumerate(counts) if count == depth]
    if not cuts:
        return True
    return 0 < limit == len(result.scores) and bool(
        result.scores[-1] > candidates.scores[cuts].max()
    )
