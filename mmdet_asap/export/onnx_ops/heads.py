"""The ops from a head's raw outputs to its results. Each selects first, and decodes only that."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...ops import NeighborTable
from ...ops.detections import ACTIVATIONS
from ...ops.rule import Rule, hard_rule
from .boxes import Sites, decode, framed, from_deltas
from .nms import Candidates, padded, suppress, suppress_neighbours, usable
from .tensors import (
    Value,
    at_most,
    best,
    by_image,
    divide,
    floats,
    is_present,
    length,
    longs,
    only,
    op,
    part,
    rows,
)

_END = 1 << 62


class _Options(NamedTuple):
    """The last arguments of both ops for detections, but for the rule's."""

    listed_frames: Any
    frames: Value
    activation: int
    background_first: bool
    coder: Sequence[float]
    score_threshold: float
    min_size: float
    class_agnostic: bool
    class_floors: Sequence[float]  # each class's score threshold, if they differ

    def scores(self, values: Value) -> Value:
        """For values that `without_background` gave."""
        return op.Sigmoid(values) if ACTIVATIONS[self.activation] == 'sigmoid' else values

    def without_background(self, logits: Value) -> Value:
        """The classes are the third axis."""
        if ACTIVATIONS[self.activation] == 'softmax':
            logits = op.Softmax(logits, axis=2)
        return part(logits, *((1, _END) if self.background_first else (0, -1)), axis=2)

    def by_class(self, scores: Value, axes_after: int) -> Value:
        """The scores that exceed their own class's threshold."""
        floors = op.Reshape(floats(self.class_floors), [-1] + [1] * axes_after)
        return only(op.Greater(scores, floors), scores)

    def passing(self, scores: Value) -> Value:
        return only(op.Greater(scores, floats(self.score_threshold)), scores)


def _read_options(arguments: Sequence[Any]) -> tuple[_Options, Rule]:
    own, numbers = len(_Options._fields) - 1, len(Rule._fields) - 1
    # A graph leaves out the last arguments where they have their defaults.
    ious, floors = (*arguments[own + numbers :], (), ())[:2]
    options, rule = (*arguments[:own], floors), (*arguments[own : own + numbers], tuple(ious))
    return _Options._make(options), Rule._make(rule)


def rpn_proposals(
    logits: Sequence[Value], deltas: Sequence[Value], tables: Sequence[NeighborTable], *rest: Any
) -> tuple[Value, ...]:
    """The anchors' numbers are left out: a proposal's level takes that place."""
    _, coder, quota, most, threshold, min_size, frames = rest
    levels, anchors = [], []
    for number, (maps, codes, table) in enumerate(zip(logits, deltas, tables, strict=True)):
        scores, priors = best(only(op.Not(op.IsNaN(by_image(maps))), by_image(maps)), quota)
        sites = Sites(maps, priors)
        anchors.append(sites.priors(table.base_anchors.tolist(), table.stride))
        boxes = from_deltas(anchors[-1], sites.read(codes, 4), coder)
        levels.append(Candidates(boxes, scores, op.Expand(longs(number), op.Shape(priors))))
    found = usable(_joined(levels, frames), min_size, -float('inf'))
    limit = at_most(_total([at_most(length(by_image(maps), 1), quota) for maps in logits]), most)
    if any(gammas := [table.gamma for table in tables]):
        kept = suppress_neighbours(found, op.Concat(*anchors, axis=1), gammas, threshold, limit)
    else:
        kept = suppress(found, len(tables), hard_rule(threshold, 0, 0, -1), limit)
    boxes, scores, numbers, counts = padded(found._replace(scores=kept), limit)
    scores = op.Where(op.Less(numbers, longs(0)), scores, op.Sigmoid(scores))
    return boxes, scores, numbers, counts


def dense_detections(class_maps: Any, box_maps: Any, factor_maps: Any, *rest: Any) -> Any:
    per_cell, strides, templates, channels, coding, steps, per_prior, quota, _ = rest[:9]
    options, rule = _read_options(rest[9:])
    has_background = ACTIVATIONS[options.activation] == 'softmax'
    classes = channels - has_background
    levels, sizes = [], []
    for level, (maps, count) in enumerate(zip(class_maps, per_cell, strict=True)):
        values = op.Reshape(maps, [0, count, channels, -1])
        values = options.without_background(values) if has_background else values
        factors = factor_maps[level] if factor_maps else None
        select = _best_class_of_each_prior if per_prior else _best_of_level
        scores, sites, labels = select(maps, values, factors, classes, quota, options)
        first, stride = 4 * sum(per_cell[:level]), strides[2 * level : 2 * level + 2]
        priors = sites.priors(templates[first : first + 4 * count], stride)
        codes = sites.read(box_maps[level], box_maps[level].shape[1] // count)
        boxes = decode(coding, priors, codes, stride, steps, options.coder)
        levels.append(Candidates(boxes, scores, labels))
        each = longs([count * (1 if per_prior else classes)])
        sizes.append(at_most(op.Mul(length(values, 3), each), quota))
    return _detections(_joined(levels, options.frames), classes, _total(sizes), options, rule)


def _best_of_level(
    like: Value, values: Value, factors: Value, classes: int, quota: int, options: _Options
) -> tuple[Value, Sites, Value]:
    """The best scores belong to the priors whose best are best, and those are far fewer to rank."""
    if options.class_floors:
        values = options.by_class(options.scores(values), 1)
        options = options._replace(activation=ACTIVATIONS.index('none'))
    _, priors = best(options.passing(_peaks(values, options)), quota)
    own = options.scores(Sites(like, priors).read(values, classes))
    scores, places = best(options.passing(by_image(own)), quota)
    owners, labels = divide(places, longs(classes))
    sites = Sites(like, op.GatherElements(priors, owners, axis=1))
    if factors is not None:
        shares = op.Sigmoid(by_image(sites.read(factors, 1)))
        scores = only(is_present(scores), op.Mul(scores, shares))
    return scores, sites, labels


def _best_class_of_each_prior(
    like: Value, values: Value, factors: Value, classes: int, quota: int, options: _Options
) -> tuple[Value, Sites, Value]:
    scores = _peaks(values, options)
    if factors is not None:
        scores = op.Mul(scores, op.Sigmoid(by_image(factors)))
    passing = op.GreaterOrEqual(scores, floats(options.score_threshold))
    scores, priors = best(only(passing, scores), quota)
    sites = Sites(like, priors)
    labels = op.ArgMax(sites.read(values, classes), axis=2, keepdims=0)
    if options.class_floors:
        floors = op.Gather(floats(options.class_floors), labels)
        scores = only(op.GreaterOrEqual(scores, floors), scores)
    return scores, sites, labels


def _peaks(values: Value, options: _Options) -> Value:
    """(B, priors) best scores, from (B, A, C, cells)."""
    return options.scores(by_image(op.ReduceMax(values, [2], keepdims=0)))


def box_detections(rois: Any, logits: Any, deltas: Any, *rest: Any) -> Any:
    """For one padded tensor of each."""
    options, rule = _read_options(rest)
    classes = logits[0].shape[2] - 1
    by_roi = options.without_background(logits[0])
    all_scores = by_image(options.by_class(by_roi, 0) if options.class_floors else by_roi)
    scores, places = best(options.passing(all_scores), -1)
    owners, labels = divide(places, longs(classes))
    boxes = rows(rois[0], owners)
    if deltas:
        codes = op.Reshape(deltas[0], [0, -1, 4])
        boxes = from_deltas(
            boxes, rows(codes, owners if deltas[0].shape[2] == 4 else places), options.coder
        )
    found = Candidates(framed(boxes, options.frames), scores, labels)
    return _detections(found, classes, length(all_scores, 1), options, rule)


def _detections(found: Candidates, classes: int, most: Value, options: _Options, rule: Rule) -> Any:
    found = usable(found, options.min_size, rule.score_threshold)
    limit = at_most(most, rule.max_num)
    kept = suppress(found, 1 if options.class_agnostic else classes, rule, limit)
    return padded(found._replace(scores=kept), limit)


def _joined(levels: Sequence[Candidates], frames: Value) -> Candidates:
    boxes, scores, labels = (op.Concat(*parts, axis=1) for parts in zip(*levels, strict=True))
    return Candidates(framed(boxes, frames), scores, labels)


def _total(sizes: Sequence[Value]) -> Value:
    return functools.reduce(op.Add, sizes)
