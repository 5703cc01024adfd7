"""Lets a test run pass masks from the model to its metrics as RLE, where nothing needs pixels."""

import contextlib
from typing import Any

from mmdet import evaluation
from mmdet.engine import DetVisualizationHook
from mmengine.hooks import NaiveVisualizationHook
from mmengine.runner import Runner, TestLoop

from mmdet_asap.hosts.rle import rle_masks
from mmdet_asap.hosts.swap import stock_class, swap

# The `process` of the first take RLE or ignore instances. The others' would encode it again.
_TAKE_RLE = evaluation.CocoMetric.process, evaluation.CocoPanopticMetric.process
_ENCODE = evaluation.LVISMetric.process, evaluation.DumpDetResults.process


class _SkipsEncoding:
    """The mixin of a metric that encodes masks, for those that come as RLE."""

    def process(self: Any, data_batch: Any, data_samples: Any) -> None:
        process = super().process  # type: ignore[misc]
        for sample in data_samples:
            found = dict(sample.get('pred_instances', {}))
            if not isinstance(found.get('masks'), list):
                process(data_batch, [sample])
                continue
            masks = [dict(mask) for mask in found.pop('masks')]  # CocoMetric changes its own
            process(data_batch, [{**sample, 'pred_instances': found}])
            is_dump = isinstance(self, evaluation.DumpDetResults)
            self.results[-1]['pred_instances' if is_dump else 1]['masks'] = masks


def rle_if_possible(runner: Runner) -> contextlib.AbstractContextManager:
    """Returns the context for `runner.test()`."""
    metrics = runner.test_evaluator.metrics
    if (
        type(runner.test_loop) is not TestLoop
        or any(_process_of(metric) not in (*_TAKE_RLE, *_ENCODE) for metric in metrics)
        or any(map(_may_read_pixels, runner.hooks))
    ):
        return contextlib.nullcontext()
    for metric in metrics:
        if _process_of(metric) in _ENCODE:
            swap(metric, _SkipsEncoding)
    return rle_masks(runner.model)


def _process_of(metric: Any) -> Any:
    return getattr(stock_class(metric), 'process', None)


def _may_read_pixels(hook: Any) -> bool:
    if type(hook) is DetVisualizationHook:
        return hook.draw
    if isinstance(hook, NaiveVisualizationHook):
        return True
    methods = (getattr(type(hook), name) for name in ('after_test_iter', '_after_iter'))
    return any(not method.__module__.startswith('mmengine.') for method in methods)
