"""Our NMS and top-k inside MMDetection's own methods, for heads that decode their own way.

Each method is copied with other globals, so its module and the stock class stay as they are.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import mmcv.ops
import mmdet.models.layers
import mmdet.models.utils
from torch import Tensor
from torch.jit import is_tracing

from ... import ops
from ...errors import InputError, Unsupported
from ...layers.code import read_code
from ...ops.by_class import as_column, check_count, least_and_each, only_above, read_threshold
from ...stages.levels import divide
from ..stage import warn_of_stock
from ..swap import mixin
from .extra_options import is_our_nms, refuse_merge
from .settings import HOST, in_legacy_export

POST_PROCESSING = (
    'predict_by_feat',
    '_predict_by_feat_single',
    '_bbox_post_process',
    '_bbox_mask_post_process',
    '_bboxes_nms',
    'merge_trident_bboxes',
    '_merge_single_sample',
)


@mixin('mmdet.own_code')
class OwnCodeMixin:
    """Making a class with this raises Unsupported if its methods call nothing that we have."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        methods = {name: getattr(cls, name) for name in POST_PROCESSING if hasattr(cls, name)}
        copies = {name: copy for name, method in methods.items() if (copy := _with_ours(method))}
        if not copies:
            raise Unsupported('its post-processing calls no NMS or top-k that we have.')
        for name, copy in copies.items():
            setattr(cls, name, _unless_patched(cls, name, copy))


def _unless_patched(kind: Any, name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    stock, names = kind._made_from[0], frozenset([name])

    @functools.wraps(ours)
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        # The copy would miss a later patch, such as mmdeploy's.
        if in_legacy_export() or read_code(stock, names).foreign:
            return getattr(super(kind, self), name)(*arguments, **options)
        return ours(self, *arguments, **options)

    return method


def _filter_scores_and_topk(
    scores: Tensor, score_thr: Any, topk: int, results: Any = None
) -> tuple[Tensor, Tensor, Tensor, dict[str, Any] | None]:
    if is_tracing() or not isinstance(results, dict | None):
        raise InputError('Only the stock top-k can be traced, or filter other results than a dict.')
    least, each = least_and_each(read_threshold('score_thr', score_thr))
    check_count('score_thr', each, scores.shape[1])
    passing = only_above(scores, as_column(each, scores)) if each else scores
    _, indices, counts = ops.select([passing.T[None, :, None]], 1 if topk == 0 else topk, least)
    rows, labels = divide(indices[0, 0, : 0 if topk == 0 else int(counts)], scores.shape[1])
    filtered = None if results is None else {key: value[rows] for key, value in results.items()}
    return scores[rows, labels], labels, rows, filtered


def _or_stock(ours: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        given = *arguments, *options.values()
        for value in given:
            refuse_merge(value)
        try:
            return ours(*arguments, **options)
        except InputError as error:
            if any(isinstance(value, list | tuple) or is_our_nms(value) for value in given):
                raise
            warn_of_stock(error, HOST)
            return stock(*arguments, **options)

    return call


_OURS: dict[str, tuple[Any, Any]] = {
    'nms': (ops.nms, mmcv.ops.nms),
    'batched_nms': (ops.batched_nms, mmcv.ops.batched_nms),
    'multiclass_nms': (ops.multiclass_nms, mmdet.models.layers.multiclass_nms),
    'filter_scores_and_topk': (_filter_scores_and_topk, mmdet.models.utils.filter_scores_and_topk),
}


def _with_ours(method: Any) -> Callable[..., Any] | None:
    """Returns a copy of `method` that finds our functions under the stock names, or None."""
    names: dict[str, Any] = method.__globals__
    swaps = {
        name: _or_stock(ours, names[name])
        for name, (ours, stock) in _OURS.items()
        if name in method.__code__.co_names and names.get(name) is stock
    }
    return with_globals(method, **swaps) if swaps else None


def with_globals(function: Any, **swaps: Any) -> Callable[..., Any]:
    """Returns a copy of `function` that finds other objects under these global names."""
    names = {**function.__globals__, **swaps}
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)
