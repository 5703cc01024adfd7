"""The ops that turn a head's raw outputs into boxes. Each decodes only its best candidates."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...ops import NeighborTable
from ...ops.detections import ACTIVATIONS
from ...ops.nms_config import NMSConfig, hard_nms_config
from .boxes import Priors, clip_and_scale, decode, from_deltas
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
_DEFAULTS: Any = (), (), False  # of class_ious, class_score_thrs and indexed


class _Options(NamedTuple):
    """The arguments that `dense_detections` and `box_detections` share, less those of NMS."""

    listed_frames: Any
    frames: Value
    activation: int
    background_first: bool
    coder: Sequence[float]
    score_threshold: float
    min_size: float
    class_agnostic: bool
    class_floors: Sequence[float]  # each class's score threshold, if they differ
    indexed: bool

    def scores(self, values: Value) -> Value:
        """Applies a sigmoid, if that is the activation. `without_background` applies a softmax."""
        return op.Sigmoid(values) if ACTIVATIONS[self.activation] == 'sigmoid' else values

    def without_background(self, logits: Value) -> Value:
        """Drops the background class from the third axis, after a softmax if there is one."""
        if ACTIVATIONS[self.activation] == 'softmax':
            logits = op.Softmax(logits, axis=2)
        return part(logits, *((1, _END) if self.background_first else (0, -1)), axis=2)

    def by_class(self, scores: Value, axes_after: int) -> Value:
        """The scores that exceed their own class's threshold."""
        floors = op.Reshape(floats(self.class_floors), [-1] + [1] * axes_after)
        return only(op.Greater(scores, floors), scores)

    def passing(self, scores: Value) -> Value:
        return only(op.Greater(scores, floats(self.score_threshold)), scores)


def _read_options(arguments: Sequence[Any]) -> tuple[_Options, NMSConfig]:
    own, numbers = len(_Options._fields) - 2, len(NMSConfig._fields) - 1
    # A graph leaves out the last arguments where they have their defaults.
    given = arguments[own + numbers :]
    last = [*given, *_DEFAULTS[len(given) :]]
    options, nms = (*arguments[:own], *last[1:]), (*arguments[own : own + numbers], tuple(last[0]))
    return _Options._make(options), NMSConfig._make(nms)


def rpn_proposals(
    logits: Sequence[Value], deltas: Sequence[Value], tables: Sequence[NeighborTable], *rest: Any
) -> tuple[Value, ...]:
    """As the op, but its third result is each proposal's level, and not its anchor's number."""
    _, coder, quota, most, threshold, min_size, frames = rest
    levels, anchors = [], []
    for number, (maps, codes, table) in enumerate(zip(logits, deltas, tables, strict=True)):
        scores, numbers = best(by_image(maps), quota)
        priors = Priors(maps, numbers)
        anchors.append(priors.boxes(table.base_anchors.tolist(), table.stride))
        boxes = from_deltas(anchors[-1], priors.read(codes, 4), coder)
        levels.append(Candidates(boxes, scores, op.Expand(longs(number), op.Shape(numbers))))
    found = usable(_joined(levels, frames), min_size, -float('inf'))
    limit = at_most(_total([at_most(length(by_image(maps), 1), quota) for maps in logits]), most)
    if any(gammas := [table.gamma for table in tables]):
        kept = suppress_neighbours(found, op.Concat(*anchors, axis=1), gammas, threshold, limit)
    else:
        kept = suppress(found, len(tables), hard_nms_config(threshold, 0, 0, -1), limit)
    boxes, scores, numbers, counts = padded(found._replace(scores=kept), limit)
    scores = op.Where(op.Less(numbers, longs(0)), scores, op.Sigmoid(scores))
    return boxes, scores, numbers, counts


def dense_detections(class_maps: Any, box_maps: Any, factor_maps: Any, *rest: Any) -> Any:
    per_cell, strides, templates, channels, coding, steps, per_prior, quota, _ = rest[:9]
    options, nms = _read_options(rest[9:])
    has_background = ACTIVATIONS[options.activation] == 'softmax'
    classes = channels - has_background
    levels, sizes, first_prior = [], [], longs([0])
    for level, (maps, count) in enumerate(zip(class_maps, per_cell, strict=True)):
        values = op.Reshape(maps, [0, count, channels, -1])
        values = options.without_background(values) if has_background else values
        factors = factor_maps[level] if factor_maps else None
        select = _best_class_of_each_prior if per_prior else _best_of_level
        scores, priors, labels = select(maps, values, factors, classes, quota, options)
        first, stride = 4 * sum(per_cell[:level]), strides[2 * level : 2 * level + 2]
        anchors = priors.boxes(templates[first : first + 4 * count], stride)
        codes = priors.read(box_maps[level], box_maps[level].shape[1] // count)
        boxes = decode(coding, anchors, codes, stride, steps, options.coder)
        if options.indexed:
            numbers = op.Add(priors.by_cell(count), first_prior)
            labels = op.Add(op.Mul(numbers, longs(classes)), labels)
            first_prior = op.Add(first_prior, op.Mul(length(values, 3), longs([count])))
        levels.append(Candidates(boxes, scores, labels))
        each = longs([count * (1 if per_prior else classes)])
        sizes.append(at_most(op.Mul(length(values, 3), each), quota))
    return _detections(_joined(levels, options.frames), classes, _total(sizes), options, nms)


def _best_of_level(
    like: Value, values: Value, factors: Value, classes: int, quota: int, options: _Options
) -> tuple[Value, Priors, Value]:
    """A level's `quota` best scores, with their priors and labels.

    It first ranks the priors by their best class, which leaves far fewer scores to rank.
    """
    if options.class_floors:
        values = options.by_class(options.scores(values), 1)
        options = options._replace(activation=ACTIVATIONS.index('none'))
    _, numbers = best(options.passing(_best_scores(values, options)), quota)
    own = options.scores(Priors(like, numbers).read(values, classes))
    scores, places = best(options.passing(by_image(own)), quota)
    owners, labels = divide(places, longs(classes))
    priors = Priors(like, op.GatherElements(numbers, owners, axis=1))
    if factors is not None:
        shares = op.Sigmoid(by_image(priors.read(factors, 1)))
        scores = only(is_present(scores), op.Mul(scores, shares))
    return scores, priors, labels


def _best_class_of_each_prior(
    like: Value, values: Value, factors: Value, classes: int, quota: int, options: _Options
) -> tuple[Value, Priors, Value]:
    scores = _best_scores(values, options)
    if factors is not None:
        scores = op.Mul(scores, op.Sigmoid(by_image(factors)))
    passing = op.GreaterOrEqual(scores, floats(options.score_threshold))
    scores, numbers = best(only(passing, scores), quota)
    priors = Priors(like, numbers)
    labels = op.ArgMax(priors.read(values, classes), axis=2, keepdims=0)
    if options.class_floors:
        floors = op.Gather(floats(options.class_floors), labels)
        scores = only(op.GreaterOrEqual(scores, floors), scores)
    return scores, priors, labels


def _best_scores(values: Value, options: _Options) -> Value:
    """Each prior's best score, (B, priors), from (B, A, C, cells)."""
    return options.scores(by_image(op.ReduceMax(values, [2], keepdims=0)))


def box_detections(rois: Any, logits: Any, deltas: Any, *rest: Any) -> Any:
    """Each list holds one padded tensor. A padded RoI's logits are `ABSENT`."""
    options, nms = _read_options(rest)
    classes = logits[0].shape[2] - 1
    by_roi = only(is_present(part(logits[0], 0, 1)), options.without_background(logits[0]))
    all_scores = by_image(options.by_class(by_roi, 0) if options.class_floors else by_roi)
    scores, places = best(options.passing(all_scores), -1)
    owners, labels = divide(places, longs(classes))
    boxes = rows(rois[0], owners)
    if deltas:
        codes = op.Reshape(deltas[0], [0, -1, 4])
        boxes = from_deltas(
            boxes, rows(codes, owners if deltas[0].shape[2] == 4 else places), options.coder
        )
    found = Candidates(clip_and_scale(boxes, options.frames), scores, labels)
    return _detections(found, classes, length(all_scores, 1), options, nms)


def _detections(
    found: Candidates, classes: int, most: Value, options: _Options, nms: NMSConfig
) -> Any:
    found = usable(found, options.min_size, nms.score_threshold)
    limit = at_most(most, nms.max_num)
    by_class = found._replace(labels=divide(found.labels, longs(classes))[1])
    kept = suppress(
        by_class if options.indexed else found, 1 if options.class_agnostic else classes, nms, limit
    )
    return padded(found._replace(scores=kept), limit)


def _joined(levels: Sequence[Candidates], frames: Value) -> Candidates:
    boxes, scores, labels = (op.Concat(*parts, axis=1) for parts in zip(*levels, strict=True))
    return Candidates(clip_and_scale(boxes, frames), scores, labels)


def _total(sizes: Sequence[Value]) -> Value:
    return functools.reduce(op.Add, sizes)
