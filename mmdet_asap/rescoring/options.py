"""The keys of a config that act on a detector's final scores."""

import os
from dataclasses import dataclass
from typing import Any

from mmdet_asap.errors import InputError
from mmdet_asap.log import log
from mmdet_asap.ops.by_class import read_threshold
from mmdet_asap.rescoring.detector import attach_rescorer, attach_thresholds


@dataclass(frozen=True)
class ScoreOptions:
    rescorer: str | os.PathLike[str] | None
    sort_rescored: bool
    final_score_thr: Any

    def __post_init__(self) -> None:
        if self.sort_rescored not in (False, True):
            raise InputError(f'sort_rescored is {self.sort_rescored!r}: set it to True or False.')
        if self.final_score_thr is not None:
            read_threshold('final_score_thr', self.final_score_thr)

    def apply(self, model: Any) -> None:
        if self.rescorer is not None:
            attach_rescorer(model, self.rescorer, self.sort_rescored)
        elif self.sort_rescored:
            log('sort_rescored has no effect: set it in the same dict as the rescorer', True)
        if self.final_score_thr is not None:
            attach_thresholds(model, self.final_score_thr)
