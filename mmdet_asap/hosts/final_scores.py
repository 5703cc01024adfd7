"""The mixins that run the final scores' step: the outermost model of a call runs it, once."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import nn

from ..errors import InputError
from ..rescoring.final_scores import Classes, FinalScores
from .table import Part, already_applied, swapping

# The detector whose step a caller further out will run.
_deferred: ContextVar[Any] = ContextVar('deferred', default=None)


class ScoredDetector:
    """The mixin of a detector with a rescorer or final thresholds. Each host has a subclass."""

    asap_final_scores: FinalScores

    @staticmethod
    def classes_of(detector: Any) -> Classes:
        raise NotImplementedError

    def final_step(self) -> FinalScores:
        return self.asap_final_scores

    def must_run_step(self: Any) -> bool:
        """Tells whether this call must run the step."""
        return _deferred.get() is not self and self.asap_final_scores.acts

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Makes the detector give its own scores."""
        token = _deferred.set(self)
        try:
            yield
        finally:
            _deferred.reset(token)

    def __prepare_scriptable__(self) -> None:
        self.refuse_export()

    def refuse_export(self) -> None:
        raise InputError(
            'A rescorer or final thresholds cannot be traced or scripted: export a model without '
            "them, or one of MMDetection's with `mmdet-asap export`."
        )

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return {**state, 'asap_final_scores': self.asap_final_scores.state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        step = FinalScores.from_state(state['asap_final_scores'])
        super().__setstate__({**state, 'asap_final_scores': step})  # type: ignore[misc]


def without_wrappers(model: Any) -> Any:
    """Returns the module inside any wrappers that compile it or run it in parallel."""
    is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    if 'mmengine' in sys.modules:  # which has more kinds
        is_parallel |= importlib.import_module('mmengine.model').is_model_wrapper(model)
    inner = getattr(model, '_modules', {}).get('module' if is_parallel else '_orig_mod')
    return model if inner is None else without_wrappers(inner)


def is_scored(detector: nn.Module) -> bool:
    # The hook of an older pickle learns of its detector only now.
    for hook in list(detector._forward_hooks.values()):
        getattr(hook, 'asap_migrate', id)(detector)
    return isinstance(detector, ScoredDetector)


def scored_parts(
    model: nn.Module, detector_of: Callable[[Any], Any] = lambda module: None, merging: Any = None
) -> Iterator[Part]:
    """Yields each detector that has the step, and each model that merges such a one's views.

    `detector_of` returns the detector of a merging model, which gets the mixin `merging`.
    """
    for path, module in model.named_modules():
        if isinstance(module, ScoredDetector) and module.asap_final_scores.acts:
            yield Part(path, module, 'final scores', [already_applied('final scores')])
        elif (detector := detector_of(module)) is not None and is_scored(detector):
            yield Part(path, module, 'final scores', [swapping([module], merging, 'final scores')])


def apply_step(
    step: FinalScores, fields: dict[str, Any], boxes: Any, labels: Any, size: Any
) -> None:
    """Runs the step on an image's dict of fields, which holds its 'scores'."""
    fields['scores'], rows = step(boxes, fields['scores'], labels, size)
    for key, values in fields.items():
        is_rle = isinstance(values, list)
        fields[key] = [values[row] for row in rows.tolist()] if is_rle else values[rows]
