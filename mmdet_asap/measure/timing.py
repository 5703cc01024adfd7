"""Times rivals in turns, so that a busy moment slows all of them alike."""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch

Call = Callable[[], Any]
Key = TypeVar('Key')

TURN = 0.03  # seconds that a turn lasts at least, far above the clock's grain
_PATIENCE = 1.5  # seconds a round, on average, after which a slow rival drops out


class Timing(NamedTuple):
    """Milliseconds a call: the median of the rounds, and half their range."""

    ms: float
    spread: float | None
    outputs: list[Any]


def clock(device: torch.device) -> float:
    """Seconds, read after the device has finished its work."""
    if device.type != 'cpu':
        getattr(torch, device.type).synchronize(device)
    return time.perf_counter()


def time_call(call: Call, device: torch.device, least: float = 0) -> tuple[Any, float]:
    """The call's result, and its milliseconds. It is repeated until `least` seconds have passed."""
    start, count = clock(device), 0
    while True:
        result, seconds, count = call(), clock(device) - start, count + 1
        if seconds >= least:
            return result, 1000 * seconds / count


def race(
    rivals: Mapping[Key, Sequence[Call]], rounds: int, device: torch.device, brief: bool = False
) -> dict[Key, Timing]:
    """Times ops. Each rival has a call for each input, so that no input stays in the cache.

    A turn lasts `TURN` seconds or, if `brief`, one pass over the inputs.
    """
    outputs, first = {}, {}
    for name, calls in rivals.items():
        outputs[name], first[name] = time_call(lambda: [call() for call in calls], device)  # noqa: B023
    passes: dict[Key, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        # A slow rival leaves cold caches to the next, so that must not always be the same one.
        for name, calls in random.Random().sample(list(rivals.items()), len(rivals)):
            if first[name] + sum(passes[name]) < 1000 * _PATIENCE * (rounds + 1):
                _, ms = time_call(lambda: _run_each(calls), device, 0 if brief else TURN)  # noqa: B023
                passes[name].append(ms)
    timings = {}
    for name, own in passes.items():
        # A rival too slow to repeat is timed by its first pass.
        own = [ms / len(rivals[name]) for ms in own or [first[name]]]
        spread = (max(own) - min(own)) / 2 if len(own) > 1 else None
        timings[name] = Timing(statistics.median(own), spread, outputs[name])
    return timings


def _run_each(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def margin(samples: Sequence[float]) -> float:
    """Half the 95% confidence interval of the samples' mean. One sample gives no bound."""
    from scipy.special import stdtrit

    count = len(samples)
    if count < 2:
        return math.inf
    return float(stdtrit(count - 1, 0.975)) * statistics.stdev(samples) / math.sqrt(count)


def speed_up(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """The ratio of two rivals' mean times on the same inputs, and its 95% margin."""
    ratio = sum(before) / sum(after)
    residuals = [a - ratio * b for a, b in zip(before, after, strict=True)]
    return ratio, margin(residuals) / statistics.fmean(after)


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    """Sets torch's number of threads. None leaves it."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
