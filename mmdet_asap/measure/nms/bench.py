"""The table of the benchmark's parts, and what their cases are made from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from mmdet_asap.errors import InputError
from mmdet_asap.measure.nms.cases import Case
from mmdet_asap.measure.nms.recording import Recording
from mmdet_asap.measure.proposals import ProposalStage

NEEDS_RPN = 'a detector with an RPNHead'


@dataclass
class Bench:
    recordings: Sequence[Recording]
    peers: Sequence[str]
    gamma: float
    sizes: Sequence[int]
    class_counts: Sequence[int]
    device: torch.device
    notes: list[str] = field(default_factory=list)  # for the next table

    @cached_property
    def rpns(self) -> list[tuple[Recording, ProposalStage]]:
        found = []
        for recording in self.recordings:
            try:
                if recording.stock.rpn is not None:
                    found.append((recording, ProposalStage(recording.subject)))
            except InputError as error:
                self.notes.append(str(error))
        return found


Cases = Callable[[Bench], Iterator[Case]]


class Part(NamedTuple):
    cases: Cases
    title: str
    needs: str  # of the detectors; nothing if it uses none
    axis: tuple[str, str] | None  # the fact that its plot runs over, and its label


PARTS: dict[str, Part] = {}


def part(
    title: str, needs: str = '', axis: tuple[str, str] | None = None
) -> Callable[[Cases], Cases]:
    """Lists a function in PARTS, under its own name."""

    def register(cases: Cases) -> Cases:
        PARTS[cases.__name__] = Part(cases, title, needs, axis)
        return cases

    return register
