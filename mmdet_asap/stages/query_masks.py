"""The instances and the panoptic map of a head with one mask for each query, as MaskFormer has.

Its logits are (R, C + 1) for R queries. Things come first, then stuff, and last the background.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..ops.detections import Detections
from ..ops.masks import Resizing
from .results import rows_of, without_spare_rows
from .whole_masks import WholeMaskSettings, pixel_owners


@dataclass(frozen=True)
class QueryMaskSettings:
    """The settings of `query_instances` and `panoptic_map`.

    Attributes:
        things: how many classes have instances.
        limit: the best pairs of query and class, of which the things become instances.
        score_threshold: what a query's best score must exceed, to compete for pixels.
        min_share: the pixels that it must win, as a share of those of its own mask.
        only_own_pixels: it gets no pixel outside that mask.
        instance_offset: a thing's pixels get its class, plus this times its number from 1.
    """

    things: int
    limit: int = 100
    score_threshold: float = 0.8
    min_share: float = 0.8
    only_own_pixels: bool = False
    instance_offset: int = 1000
    masks: WholeMaskSettings = WholeMaskSettings(0, None, scored=True)


def query_instances(
    logits: Tensor, maps: Tensor, settings: QueryMaskSettings
) -> tuple[Detections, Tensor]:
    """Returns a batch's instances in no order, and their (B, K, h, w) maps, from (B, R, h, w) ones.

    Their boxes are zeros and their scores those of the class, until `whole_masks` adds to both.
    """
    scores = logits.detach().float().softmax(2)[:, :, :-1]
    _, queries, classes = scores.shape
    limit = min(settings.limit, queries * classes)
    scores, pairs = scores.flatten(1).topk(limit, sorted=False)
    is_thing = pairs % classes < settings.things
    places = torch.arange(limit, device=scores.device)
    order = (is_thing.float() * limit - places).topk(limit).indices  # things first, as they came
    pairs, counts = pairs.gather(1, order), is_thing.sum(1)
    is_thing = places < counts[:, None]
    scores = torch.where(is_thing, scores.gather(1, order), 0.0)
    labels = torch.where(is_thing, pairs % classes, -1)
    found = without_spare_rows(
        Detections(scores.new_zeros(*scores.shape, 4), scores, labels, counts)
    )
    return found, rows_of(maps.detach(), pairs[:, : found.scores.shape[1]] // classes).float()


@torch.no_grad()
def panoptic_map(
    logits: Tensor, maps: Tensor, resizing: Resizing, settings: QueryMaskSettings
) -> Tensor:
    """One image's (height, width) int32 segments. Other pixels get the background's class."""
    scores, labels = logits.float().softmax(1).max(1)
    void = logits.shape[1] - 1
    queries = ((labels != void) & (scores > settings.score_threshold)).nonzero()[:, 0]
    if not len(queries):
        return labels.new_full(tuple(resizing.size), void, dtype=torch.int32)
    owners, areas = pixel_owners(maps[queries], scores[queries], resizing)
    segments, instances = [], 0
    for label, (won, own) in zip(labels[queries].tolist(), areas.tolist(), strict=True):
        if not (won and own) or won / own < settings.min_share:
            label = void
        elif label < settings.things:
            instances += 1
            label += instances * settings.instance_offset
        segments += [void if settings.only_own_pixels else label, label]
    return owners.new_tensor(segments).index_select(0, owners.flatten()).view_as(owners)
