"""Chooses the fastest setting within a budget of accuracy, and says why."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mmdet_asap.measure.report import Row
from mmdet_asap.measure.scoring import METRICS, Loss
from mmdet_asap.measure.timing import Key, speed_up

_LEAST_NOISE = 0.01  # Two runs of one model differ by this share, however many images they have.


class Budget(NamedTuple):
    max_ap_loss: float
    min_agreement: float  # in percent, which takes its place without labels

    def bound(self, loss: Loss) -> float:
        has_labels = loss.metric not in ('matched', 'agreement')
        return self.max_ap_loss if has_labels else 100 - self.min_agreement


class Option(NamedTuple):
    name: str
    times: Sequence[float]  # the whole model's, on the same images as the other options'
    loss: Loss


def loss_between(row: Row, reference: Row, without_labels: str) -> Loss:
    """The larger loss of box and mask AP. Else that of AR, or else of the named agreement."""
    for keys in ('ap', 'mask_ap'), ('ar',):
        losses = [
            Loss(k, reference[k] - (row.get(k) or 0)) for k in keys if reference.get(k) is not None
        ]
        if losses:
            return max(losses, key=lambda loss: loss.value)
    return Loss(without_labels, reference.get(without_labels, 100) - row.get(without_labels, 100))


def is_faster(times: Sequence[float], than: Sequence[float]) -> bool:
    """Whether the lead is beyond the noise."""
    ratio, noise = speed_up(than, times)
    return ratio - 1 > max(noise, _LEAST_NOISE)


def quickest(times: Mapping[Key, Sequence[float]]) -> Key:
    """The first option that the fastest does not lead beyond the noise. List safer ones first."""
    best = min(times.values(), key=sum)
    return next(key for key, own in times.items() if not is_faster(best, own))


def choose(options: Mapping[Key, Option], budget: Budget) -> tuple[Key, list[str]]:
    """The quickest option within the budget, and sentences on faster ones. The first is allowed."""
    first = next(iter(options))
    allowed = {
        k: o for k, o in options.items() if k == first or o.loss.value <= budget.bound(o.loss)
    }
    best = options[key := quickest({key: option.times for key, option in allowed.items()})]
    sentences = []
    if refused := [
        o for k, o in options.items() if k not in allowed and is_faster(o.times, best.times)
    ]:
        name, _, loss = min(refused, key=lambda option: option.loss.value)
        sentences.append(
            f'{name} is faster, but loses {loss.value:.2f} points of {METRICS[loss.metric]} on '
            f'these images, more than {budget.bound(loss):g}.'
        )
    if (fastest := min(allowed.values(), key=lambda option: sum(option.times))) is not best:
        ratio = sum(best.times) / sum(fastest.times)
        sentences.append(
            f'{fastest.name} is {ratio:.2f} times as fast as the choice, which is within the noise.'
        )
    return key, sentences
