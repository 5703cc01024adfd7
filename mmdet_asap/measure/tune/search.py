"""Times candidates, and judges the fastest by its loss of accuracy.

A third of the pictures screen the candidates, and the others confirm the one that is picked.
Every loss is against the reference, which gives stock's detections faster than stock does.
"""

import math
import random
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count, cycle, islice
from typing import Any

import numpy as np

from mmdet_asap.errors import ASAPError, BuildError
from mmdet_asap.measure import timing
from mmdet_asap.measure.advice import Budget, is_faster, quickest
from mmdet_asap.measure.detectors import ConfigSubject, Served
from mmdet_asap.measure.heads import find_heads
from mmdet_asap.measure.images import ground_truth
from mmdet_asap.measure.report import progress
from mmdet_asap.measure.scoring import METRICS, Detections, Loss, shares
from mmdet_asap.measure.subjects import Times, intercept, take_turns
from mmdet_asap.measure.tune.settings import Setting
from mmdet_asap.predict.metadata import brief

LEAST_PICTURES = 30  # to confirm on. Resampling fewer gives no reliable margin.
_FIRST_LOOK = 16  # pictures, after which a loss is looked at each time that they double
_TURNS = 5, 100  # the least and the most pictures of a timing
_TIMING_SHARE = 0.01  # of the time budget, for each candidate
_SAME = 95  # percent of the detections. Rounding tips some ties.


class Candidate(Served):
    """A setting, in place or as a file on one runtime, and what is known of it."""

    def __init__(
        self, name: str, setting: Setting, config: ConfigSubject, source: Any, **options: Any
    ) -> None:
        super().__init__(name, config, source, **options)
        self.setting, self.runtime = setting, options.get('runtime')
        self.file = source if self.runtime else ''
        self.cost: list[float] = []  # each turn's time, as a share of stock's
        self.speed_margin = 0.0  # as a share of the speed-up
        self.loss: Loss | None = None
        self.pictures = 0  # that gave the loss
        self.holds: bool | None = None  # None until it is judged
        self.verdict = 'not tried'
        self.shared: dict[int, Any] | None = None  # with candidates that have the same layers

    @property
    def speed_up(self) -> float:
        return 1 / statistics.fmean(self.cost)

    def methods(self) -> tuple[()]:
        return ()

    def run(self, index: int) -> tuple[Times, Detections]:
        """The backbone and the RPN's layers run once for all sharers, and count for each."""
        if self.shared is None:
            return super().run(index)
        if index not in self.shared:
            self.shared.clear()
        outputs, calls, borrowed = self.shared.setdefault(index, {}), count(), []

        def once(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if (number := next(calls)) in outputs:
                borrowed.append(outputs[number][1])
            else:
                outputs[number] = timing.time_call(partial(method, *args, **kwargs), self.device)
            return outputs[number][0]

        self.open()
        with ExitStack() as stack:
            stack.enter_context(intercept(self.model, 'extract_feat', once))
            stack.enter_context(intercept(find_heads(self.model).rpn, 'forward', once))
            times, found = super().run(index)
        return dict(times, ms=times['ms'] + sum(borrowed)), found


class Search:
    reference: Candidate

    def __init__(self, config: ConfigSubject, budget: Budget, seconds: float) -> None:
        self.budget, self.seconds, self.device = budget, seconds, config.device
        self.start = self._logged = timing.clock(self.device)
        self.truth = ground_truth(config.cfg, config.dataset, config.images)
        self.truth.voc = None  # Losses follow COCO's rules, which also see boxes that move.
        self.candidates: list[Candidate] = []
        pictures = random.Random(0).sample(range(config.images), config.images)
        cut = math.ceil(len(pictures) / 3)
        self.screening, self.confirming = pictures[:cut], pictures[cut:]
        # Pictures of one size are timed, so that one run warms up for all.
        sizes = Counter(self.truth.objects[index].size for index in self.screening)
        self._timed = sorted(self.screening, key=lambda i: -sizes[self.truth.objects[i].size])
        self._turns = 0

    def spent(self) -> float:
        """The share of the time budget that is gone."""
        return (timing.clock(self.device) - self.start) / max(self.seconds, 1e-9)

    def log(self, text: str) -> None:
        self._logged = timing.clock(self.device)
        minutes, seconds = divmod(int(self._logged - self.start), 60)
        progress(f'[{minutes}:{seconds:02}] {text}')

    def begin(self, stock: Candidate, plain: Candidate, packed: Sequence[Candidate]) -> None:
        """Finds the reference: `plain`, which is `accelerate` alone, or its packed form in fp32."""
        stock.cost, stock.verdict = [1.0], 'the baseline'
        self.candidates.append(stock)
        packed = [own for own in self.time(stock, [plain, *packed]) if own is not plain]
        if not plain.cost:
            raise BuildError(f'The accelerated model {plain.verdict}. Try `mmdet-asap test` on it.')
        stock.close()
        plain.holds, plain.verdict = True, 'same detections'
        same = [own for own in packed if self.inherits(own)]
        self.reference = max([plain, *same], key=lambda own: own.speed_up)
        for own in {plain, *packed} - {self.reference}:
            own.close()

    def time(self, yardstick: Candidate, rivals: Sequence[Candidate]) -> list[Candidate]:
        """Times the rivals in turns with a candidate of known speed. Returns those that run."""
        self.log(f'Timing {"; ".join(own.name for own in rivals)}')
        self.candidates += rivals
        affordable = 1000 * _TIMING_SHARE * self.seconds / yardstick.run(self._timed[0])[0]['ms']
        self._turns = self._turns or int(min(max(affordable, _TURNS[0]), _TURNS[1]))
        group = [yardstick, *filter(self._warm_up, rivals)]
        times = []
        for index in islice(cycle(self._timed), 1, 1 + self._turns):
            take_turns(group, index)
            times.append([own.times[index]['ms'] for own in group])
        before, *others = zip(*times, strict=True)
        for own, after in zip(group[1:], others, strict=True):
            ratio, margin = timing.speed_up(before, after)
            # What slows both in a turn, such as a larger picture, is taken out.
            level = np.array(after) - (np.array(before) - np.mean(before)) / ratio
            own.cost = (level / np.mean(before) / yardstick.speed_up).tolist()
            own.speed_margin = math.hypot(margin / ratio, yardstick.speed_margin)
            own.verdict = 'no clear gain'
        return group[1:]

    def _warm_up(self, own: Candidate) -> bool:
        try:
            own.run(self._timed[0])
        except (ASAPError, RuntimeError) as error:  # as from a layer that needs the stock size
            own.verdict = f'fails ({brief(error)})'
            return False
        return True

    def pick(
        self, best: Candidate | None, rivals: Sequence[Candidate], until: float = 1
    ) -> Candidate | None:
        """The fastest of the timed rivals that beats `best` and keeps the budget, or else `best`.

        `until` is the share of the time budget at which scoring stops.
        """
        left = [own for own in rivals if best is None or _beats(own, best)]
        while left:
            own = quickest({own: own.cost for own in left})
            left.remove(own)
            if not self.inherits(own):
                self._judge(own, [other for other in left if other.shared is not None], until)
            self.log(f'{own.name}: {own.speed_up:.2f} times as fast as stock, {own.verdict}')
            if own.holds:
                return own
            own.close()
            for other in [other for other in left if other.setting.is_beyond(own.setting)]:
                left.remove(other)
                other.verdict = 'goes further than one that failed'
        return best

    def inherits(self, own: Candidate) -> bool:
        """Gives it the judgement of a candidate that has its arithmetic and its detections."""
        for twin in self.candidates:
            if twin.holds is not None and twin.setting.arithmetic == own.setting.arithmetic:
                both = {i: found for i, found in own.results.items() if i in twin.results}
                if min(shares(both, twin.results).values(), default=100) >= _SAME:
                    own.loss, own.pictures = twin.loss, twin.pictures
                    own.holds, own.verdict = twin.holds, twin.verdict
                    return True
        return False

    def _judge(self, own: Candidate, sharers: Sequence[Candidate], until: float) -> None:
        own.holds = False
        if len(self.confirming) < LEAST_PICTURES:
            own.verdict = 'too few pictures to tell'
            return
        third = (2 * self.spent() + until) / 3
        loss = self._score(own, sharers, self.screening, third)
        # Few pictures screen it, so a loss that may be chance goes on to the others.
        if loss and loss.value > max(bound := self.budget.bound(loss), loss.margin):
            own.verdict = 'loses too much'
            return
        loss = self._score(own, (), self.confirming, until)
        if loss is None:
            own.verdict = 'too little time to tell'
            return
        bound = self.budget.bound(loss)
        scored = [index for index in own.results if index in self.reference.results]
        if loss.value > bound:
            own.verdict = 'loses too much'
        elif (overall := self._loss(own, scored)).value > bound:
            own.loss, own.pictures, own.verdict = overall, len(scored), 'loses too much'
        elif own.pictures < LEAST_PICTURES or loss.margin > min(3 * bound, bound + 1):
            is_cut = own.pictures < len(self.confirming)
            own.verdict = f'too {"little time" if is_cut else "few pictures"} to tell'
        else:
            own.holds, own.verdict = True, 'keeps the budget'

    def _score(
        self, own: Candidate, sharers: Sequence[Candidate], pictures: Sequence[int], until: float
    ) -> Loss | None:
        """Runs it on the pictures until its loss is clearly inside or outside the budget."""
        done, look = 0, _FIRST_LOOK
        for index in pictures:
            group = dict.fromkeys([self.reference, own, *sharers])
            if index not in own.results or index not in self.reference.results:
                if self.spent() > until:
                    break
                take_turns([other for other in group if index not in other.results], index)
            done += 1
            if timing.clock(self.device) > self._logged + 15:
                self.log(f'Scoring {own.name}: picture {done} of at most {len(pictures)}')
            if done == look:
                loss, look = self._loss(own, pictures[:done]), 2 * look
                excess = loss.value - self.budget.bound(loss)
                if excess > loss.margin or (done > 2 * LEAST_PICTURES and -excess >= loss.margin):
                    break
        if done < min(_FIRST_LOOK, len(pictures)):
            return None
        own.loss, own.pictures = self._loss(own, pictures[:done]), done
        return own.loss

    def _loss(self, own: Candidate, pictures: Sequence[int]) -> Loss:
        return self.truth.loss({i: own.results[i] for i in pictures}, self.reference.results)


def _beats(own: Candidate, best: Candidate) -> bool:
    """A lead must be beyond the noise, unless it only trades one file for an equal .onnx."""
    if own.file.endswith('.onnx') and own.setting.arithmetic == best.setting.arithmetic:
        return own.speed_up > best.speed_up
    return is_faster(own.cost, [1 / best.speed_up] * len(own.cost))


def claim(own: Candidate) -> str:
    """What is promised of a candidate that holds."""
    speed = f"{own.speed_up:.2f} +/- {own.speed_up * own.speed_margin:.2f} times stock's speed"
    if not (own.loss and own.pictures):
        return f"{speed}, with stock's detections"
    metric, value, margin = own.loss
    what = (
        'percent of the confident detections'
        if metric == 'matched'
        else f'points of {METRICS[metric]}'
    )
    return (
        f'{speed}, and a loss of {value:.2f} +/- {margin:.2f} {what} on {own.pictures} pictures '
        'that did not choose it'
    )
