"""The calls that change or describe a built model, in any host."""

import io
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import nn

from .errors import InputError
from .files import StrPath
from .hosts import hosts_of, log, unwrapped
from .hosts.final_scores import is_scored, without_wrappers
from .hosts.swap import stock_class, swap
from .hosts.table import Part, Row, choose, replace
from .layers import check_network, why_not_precision
from .layers.tensors import weight_of
from .ops.arguments import check_fraction
from .rescoring.final_scores import FinalScores, Thresholds

Model = TypeVar('Model')


def accelerate(model: Model, gamma: float | None = None, network: str | None = None) -> Model:
    """Replaces the post-processing and RoI pooling that it knows, logs it, and returns `model`.

    Args:
        model: a detector, any module that holds detectors or heads, or Detectron2's
            DefaultPredictor.
        gamma: makes test-time proposals use ASAP-NMS. With None, results stay as they were.
        network: 'fp32' packs the layers for inference, with stock's results. 'bf16' and 'int8'
            also multiply in those types. None leaves the layers alone.
    """
    root = _root(model, 'accelerate')
    if gamma is not None:
        gamma = check_fraction('gamma', gamma)
    check_network(network)
    rows = replace(part for part in _parts(root, network) if network or not part.is_for_network)
    _log_rows(root, rows, network)
    if gamma is not None:
        paths = [path for host in hosts_of(root.modules()) for path in host.set_gamma(root, gamma)]
        for path in dict.fromkeys(paths):
            log(f'{path or "the head"} uses ASAP-NMS with gamma={gamma} at test time')
        if not paths:
            log(f'gamma={gamma} has no effect: no RPN head here can use ASAP-NMS', True)
    return model


class Explanation(list[Row]):
    """A row for each part of a model. `str` makes a table of them."""

    def __str__(self) -> str:
        from rich.console import Console
        from rich.table import Column, Table
        from rich.text import Text

        headers = 'Part', 'Class', 'Job', 'Ours', 'Why not more'
        table = Table(*(Column(header, overflow='fold') for header in headers), box=None)
        for row in self:
            ours = row.ours if row.is_applied else row.ours and f'{row.ours}, once accelerated'
            cells = row.path or '(the model)', row.kind, row.stage, ours or '-', row.reason
            table.add_row(*map(Text, cells))
        Console(file=(text := io.StringIO()), width=160, color_system=None).print(table)
        return '\n'.join(line.rstrip() for line in text.getvalue().splitlines())


def explain(model: Any) -> Explanation:
    """Tells what is ours in each part of a model, or would be once accelerated, and why not more.

    The model is not changed.
    """
    outcomes = choose(_parts(_root(model, 'explain'), None), verify=False)
    return Explanation(row for row, _ in outcomes if row.stage)


def attach_rescorer(detector: Model, path: StrPath, sort: bool = True) -> Model:
    """Makes `detector` predict the scores of the rescorer at `path`, in place of any earlier one.

    The best new scores come first. With `sort=False`, detections keep their old order. A TTA model
    rescores once, after its merge.
    """
    step = _attach(detector, 'the rescorer', lambda step: step.with_rescorer(path, bool(sort)))
    if step.rescores:
        order = 'are sorted by their new scores' if sort else 'keep their old order'
        log(f'rescoring with {path}: detections {order}')
    else:
        log(f'the rescorer {path} changes no score, as its validation showed no gain', True)
    return detector


def attach_thresholds(detector: Model, score_thr: Thresholds | None) -> Model:
    """Makes `detector` drop the detections whose final scores do not exceed `score_thr`.

    That is one value, the path of a thresholds.json, a dict by class, a list by label, or None to
    drop nothing again. It acts after any rescorer and any merge of views.
    """
    values = _attach(
        detector, 'thresholds', lambda step: step.with_thresholds(score_thr)
    ).thresholds
    if values is not None:
        which = "their class's threshold" if isinstance(values, tuple) else values
        log(f'keeping the detections whose final scores exceed {which}')
    return detector


def move_step_after_tta(model: nn.Module) -> None:
    """Makes each TTA model in `model` run its detector's final scores, after the merge."""
    for host in hosts_of(model.modules()):
        replace(host.final_scores_parts(model), builds=False)


def _attach(model: Any, what: str, change: Callable[[FinalScores], FinalScores]) -> FinalScores:
    """Changes the final scores' step. An error leaves the detector as it was."""
    root = without_wrappers(unwrapped(model))
    hosts = hosts_of(root.modules()) if isinstance(root, nn.Module) else []
    found = next(filter(None, (host.final_scores(root) for host in hosts)), None)
    if found is None:
        raise InputError(
            f'{stock_class(root).__name__} is no detector. Attach {what} to a detector.'
        )
    detector, mixin = found
    has_step = is_scored(detector)
    step = change(
        detector.asap_final_scores if has_step else FinalScores(mixin.classes_of(detector))
    )
    detector.asap_final_scores = step
    swap(detector, mixin)
    move_step_after_tta(root)
    return step


def _root(model: Any, call: str) -> nn.Module:
    root = unwrapped(model)
    if not isinstance(root, nn.Module):
        raise InputError(
            f'{call} takes a built model, not a {type(model).__name__}: in a config, use '
            "type='mmdet_asap.accelerated'."
        )
    return root


def _parts(model: nn.Module, network: str | None) -> Iterator[Part]:
    """A host yields nothing for a model that only borrows its layers, such as a backbone."""
    for host in hosts_of(model.modules()):
        yield from host.parts(model, network)


def _log_rows(model: nn.Module, rows: list[Row], network: str | None) -> None:
    for row in rows:
        if row.stage in ('final scores', 'two scales'):  # which make nothing faster
            continue
        what = row.ours or row.stage
        # In MMDetection a head has one stage, so its name says enough.
        is_head = what == row.stage != 'layers' and hasattr(
            model.get_submodule(row.path), 'init_cfg'
        )
        name = row.name if is_head else f'the {what} of {row.name}'
        because = row.reason and f': {row.reason}'
        log(f'{"accelerated" if row.ours else "left"} {name}{because}', warns=not row.ours)
    if all(row.stage == 'layers' for row in rows):
        log(f'left {stock_class(model).__name__}: it has no dense head and no RoI box head', True)
    if network is None:
        return
    weight = weight_of(model)
    if weight is None or not any(row.stage == 'layers' for row in rows):
        log(f'network={network!r} has no effect: this is no detector that mmdet_asap knows', True)
    elif shortfall := why_not_precision(network, weight.device, weight.dtype):
        log(f'network={network!r}: {shortfall}', True)
