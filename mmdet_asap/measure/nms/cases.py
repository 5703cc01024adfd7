"""A race of ops, whose outputs are checked against the first one's. Needs torch alone."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmdet_asap.measure.agreement import agreement
from mmdet_asap.measure.report import Row
from mmdet_asap.measure.timing import Call, race

FLOOR = 'floor'  # the rival that only reads the input, or zeroes the output


def indices(output: Any) -> Tensor:
    """Those of our and mmcv's (boxes, indices), or a peer's indices alone."""
    kept = output[-1] if isinstance(output, tuple) else output
    return kept if isinstance(kept, Tensor) else torch.tensor(kept.astype('int64'))


@dataclass
class Case:
    """Each rival has a call for each input. The first rival is the reference."""

    name: str
    rivals: dict[str, list[Call]]
    read: Callable[[Any], Tensor] = indices  # an output as `agreement` takes it
    facts: dict[str, Any] = field(default_factory=dict)  # for each of its rows

    def rows(self, rounds: int, device: torch.device) -> list[Row]:
        timings = race(self.rivals, rounds, device)
        reference, floor = next(iter(timings.values())), timings.get(FLOOR)
        expected = [self.read(output) for output in reference.outputs]
        rows = []
        for method, timing in timings.items():
            row = dict(case=self.name, **self.facts, method=method, ms=timing.ms)
            row['spread_ms'] = timing.spread
            if timing is not reference and timing is not floor:
                results = map(self.read, timing.outputs)
                row['speed_up'] = reference.ms / timing.ms
                row['agreement'] = statistics.fmean(map(agreement, results, expected))
            if floor and timing is not floor:
                row['over_floor'] = timing.ms / floor.ms
            rows.append(row)
        return rows


def calls(
    functions: Mapping[str, Callable[..., Any]],
    inputs: Sequence[Sequence[Any]],
    *settings: Any,
    **options: Any,
) -> dict[str, list[Call]]:
    """The rivals that call each of these functions on each input, with the same settings."""
    return {
        name: [partial(function, *own, *settings, **options) for own in inputs]
        for name, function in functions.items()
    }


def one_read(inputs: Sequence[Sequence[Tensor]]) -> dict[str, list[Call]]:
    """The floor: one pass over each input's logits."""
    return calls({FLOOR: lambda *logits: [maps.amax() for maps in logits]}, inputs)


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def untied_scores(count: int, seed: int) -> Tensor:
    """Random scores of which no two tie, as stock orders those its own way."""
    return (torch.randperm(count, generator=seeded(seed)) + 1) / count
