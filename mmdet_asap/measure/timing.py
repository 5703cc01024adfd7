"""Times rivals in turns, so that a busy moment slows all of them alike."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

Call = Callable[[], Any]

_TURN = 0.03  # seconds that a turn lasts at least, far above the clock's grain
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


def time_call(call: Call, device: torch.device) -> tuple[Any, float]:
    """The call's result, and its milliseconds."""
    start = clock(device)
    return call(), 1000 * (clock(device) - start)


def race(
    rivals: Mapping[str, Sequence[Call]], rounds: int, device: torch.device
) -> dict[str, Timing]:
    """Each rival has a call for each input, and cycles over them, which keeps caches honest."""
    outputs, spent = {}, {}
    for name, calls in rivals.items():
        start = clock(device)
        outputs[name] = [call() for call in calls]
        spent[name] = clock(device) - start
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, calls in rivals.items():
            if spent[name] < _PATIENCE * (rounds + 1):
                seconds, count = _turn(calls, device)
                spent[name] += seconds
                samples[name].append(1000 * seconds / count)
    timings = {}
    for name, own in samples.items():
        # A rival too slow to repeat is timed by its first pass.
        own = own or [1000 * spent[name] / len(rivals[name])]
        spread = (max(own) - min(own)) / 2 if len(own) > 1 else None
        timings[name] = Timing(statistics.median(own), spread, outputs[name])
    return timings


def rounds_in(seconds: float) -> int:
    """How many rounds give a fast rival about that long."""
    return max(1, round(seconds / _TURN))


def _turn(calls: Sequence[Call], device: torch.device) -> tuple[float, int]:
    start, seconds, count = clock(device), 0.0, 0
    while seconds < _TURN:
        for call in calls:
            call()
        seconds, count = clock(device) - start, count + len(calls)
    return seconds, count


def margin(samples: Sequence[float]) -> float:
    """Half the 95% confidence interval of the samples' mean. One sample gives no bound."""
    from scipy.special import stdtrit

    count = len(samples)
    if count < 2:
        return math.inf
    return float(stdtrit(count - 1, 0.975)) * statistics.stdev(samples) / math.sqrt(count)


def within_noise(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether two rivals' times on the same inputs could have the same mean."""
    differences = [a - b for a, b in zip(first, second, strict=True)]
    return abs(statistics.fmean(differences)) <= margin(differences)


def speed_up(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """The ratio of two rivals' mean times on the same inputs, and its 95% margin."""
    ratio = sum(before) / sum(after)
    residuals = [a - ratio * b for a, b in zip(before, after, strict=True)]
    return ratio, margin(residuals) / statistics.fmean(after)


def finite(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    """Sets torch's number of threads. None leaves it."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
