"""Detects in a large picture by overlapping tiles, and merges what they find.

A view is a tile, or the whole picture made small. Its window is the part of the picture that it
shows, as (x1, y1, x2, y2). A box is cut where it touches its window's edge within the picture.

Two views can only agree on what both show. So boxes are compared after clipping them to the shared
part of their windows, where a piece of an object looks like the whole. NMS cannot do that, and
would also thin out boxes of one view, which the model has already chosen.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from .found import Backend, Found, PictureError
from .masks import Size, decode, place

# docs/results.md has the mosaics on which these were chosen.
_SAME_IOU = 0.6  # of two clipped boxes that show one object
_EDGE = 0.02  # of a tile's side: a box this near its edge is cut
_CUT_ODDS = 0.3  # factor on the odds of a cut box, or of one from the whole picture
_JOINED_ODDS = 0.5  # the same for pieces that are joined to a whole
_LARGE = 0.5  # of a tile's side: the whole picture's smaller boxes are left to the tiles

_WHOLE_SIDE = 2048  # the most that the whole picture's view has
_MOST_TILES = 20_000
_OUTWARDS = np.array([-1, -1, 1, 1], np.float32)


def tile_windows(size: Size, tile: int, overlap: float) -> np.ndarray:
    """The fewest evenly spread tiles that cover a picture, and share `overlap` of their side."""

    def spans(side: int) -> list[tuple[int, int]]:
        steps = math.ceil(max(side - tile, 0) / (tile - int(tile * overlap)))
        starts = ((side - tile) * step // max(steps, 1) for step in range(steps + 1))
        return [(start, min(start + tile, side)) for start in starts]

    rows, columns = map(spans, size)
    if len(rows) * len(columns) > _MOST_TILES:
        raise PictureError(
            f'{size[1]} x {size[0]} pixels make more than {_MOST_TILES:,} tiles of {tile}. Give a '
            'larger tile.'
        )
    return np.array([(x1, y1, x2, y2) for (y1, y2), (x1, x2) in product(rows, columns)])


def detect_in_tiles(
    backend: Backend, picture: np.ndarray, tile: int, overlap: float, rle: bool
) -> Found:
    """Returns the merged detections, best first."""
    size = height, width = picture.shape[0], picture.shape[1]
    tiles = tile_windows(size, tile, overlap)
    if len(tiles) == 1:
        return backend([picture], rle)[0]
    step = math.ceil(max(size) / _WHOLE_SIDE)
    windows = np.array([*tiles, (0, 0, width, height)])
    # One at a time, since a batch takes more memory and on a CPU no less time.
    founds = [_detect(backend, picture[w[1] : w[3], w[0] : w[2]], w) for w in tiles]
    try:
        founds.append(_detect(backend, picture[::step, ::step], windows[-1]))
    except PictureError:  # A long strip is left to its tiles.
        founds.append(founds[0].above(math.inf))
    # A lowered score may now miss the model's threshold.
    found = merge(founds, windows, tile).above(backend.final_score_thr)
    return found if rle or found.masks is None else found._replace(masks=decode(found.masks, size))


def _detect(backend: Backend, view: np.ndarray, window: np.ndarray) -> Found:
    """A view's detections, with boxes in the whole picture and masks as RLEs of the view."""
    found = backend([view], True)[0].with_mask_boxes()
    scale = (window[2:] - window[:2]) / view.shape[1::-1]
    return found._replace(boxes=found.boxes * np.tile(scale, 2) + np.tile(window[:2], 2))


def merge(founds: Sequence[Found], windows: np.ndarray, tile: int) -> Found:
    """Merges the results of `_detect`. The last view is the whole picture's."""
    *founds, whole = founds
    founds.append(whole.rows((whole.boxes[:, 2:] - whole.boxes[:, :2]).max(1) >= _LARGE * tile))
    boxes, scores, labels = (np.concatenate([found[i] for found in founds]) for i in range(3))
    views = np.repeat(np.arange(len(founds)), [len(found.scores) for found in founds])
    reaches, edge = boxes * _OUTWARDS, _EDGE * tile  # A greater reach is further out, on any side.
    cuts = (windows[views] * _OUTWARDS - reaches < edge) & (windows[views] != windows[-1])
    is_piece = cuts.any(1)
    lowered = np.where(is_piece | (views == len(founds) - 1), _lower(scores, _CUT_ODDS), scores)
    matches = _matches(founds, windows, scores)

    # The best box takes the one that matches it from each other view. If it is cut, it joins the
    # other pieces, which take their own matches in turn, so an object may span many tiles.
    pieces, taken = {}, np.zeros(len(boxes), bool)
    for best in np.argsort(-lowered, kind='stable'):
        if taken[best]:
            continue
        taken[best], pieces[best], seen = True, [best], {views[best]}
        reach, cut = reaches[best], cuts[best]
        for piece in pieces[best]:
            for _, other in sorted(matches[piece]):
                if taken[other] or views[other] in seen:
                    continue
                taken[other] = True
                seen.add(views[other])
                goes_on = (cut & (reaches[other] > reach + edge)).any()
                if goes_on:
                    further = reaches[other] > reach
                    reach[further], cut[further] = reaches[other, further], cuts[other, further]
                if goes_on or (is_piece[best] and is_piece[other]):
                    pieces[best].append(other)
        if len(pieces[best]) > 1 and not cut.any():
            lowered[best] = _lower(scores[best], _JOINED_ODDS)

    kept = np.array(sorted(pieces, key=lambda best: -lowered[best]), np.intp)
    masks = None
    if whole.masks is not None:
        parts = [mask for found in founds for mask in found.masks]
        size = int(windows[-1, 3]), int(windows[-1, 2])
        masks = [place([(parts[i], windows[views[i]]) for i in pieces[k]], size) for k in kept]
    return Found((reaches[kept] * _OUTWARDS).astype(np.float32), lowered[kept], labels[kept], masks)


def _lower(scores: np.ndarray, factor: float) -> np.ndarray:
    """Scales the odds and not the score, which suits models that are sure of much, as DETR is."""
    return scores * factor / (1 - (1 - factor) * np.minimum(scores, 1))


def _matches(
    founds: Sequence[Found], windows: np.ndarray, scores: np.ndarray
) -> dict[int, list[tuple[float, int]]]:
    """For each box of all views, a (rank, box) for those of other views that show its object."""
    firsts = np.cumsum([0, *(len(found.scores) for found in founds)])
    matches = defaultdict(list)
    for one, other, shared in _overlapping(windows):
        rows, columns = np.nonzero(founds[one].labels[:, None] == founds[other].labels)
        low, high = np.tile(shared[:2], 2), np.tile(shared[2:], 2)
        a, b = founds[one].boxes.clip(low, high)[rows], founds[other].boxes.clip(low, high)[columns]
        common = _area(np.maximum(a[:, :2], b[:, :2]), np.minimum(a[:, 2:], b[:, 2:]))
        union = _area(a[:, :2], a[:, 2:]) + _area(b[:, :2], b[:, 2:]) - common
        for pair in np.flatnonzero(common > _SAME_IOU * union):
            first, second = firsts[one] + rows[pair], firsts[other] + columns[pair]
            iou = common[pair] / union[pair]
            matches[first].append((-iou * scores[second], second))
            matches[second].append((-iou * scores[first], first))
    return matches


def _overlapping(windows: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """Each pair of views that share a part of the picture, and that part."""
    for one, window in enumerate(windows):
        low, high = (
            np.maximum(windows[:one, :2], window[:2]),
            np.minimum(windows[:one, 2:], window[2:]),
        )
        for other in np.flatnonzero((high > low).all(1)):
            yield one, int(other), np.concatenate([low[other], high[other]])


def _area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (high - low).clip(min=0).prod(1)
