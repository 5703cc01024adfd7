"""Contextual rescoring: a small network reads an image's final detections and rescores them."""

from typing import Any

import mmdet_asap
from mmdet_asap.rescoring.contextual import ContextualRescorer
from mmdet_asap.rescoring.pairwise import PairwiseRescorer

__all__ = ['ContextualRescorer', 'PairwiseRescorer', 'attach_rescorer', 'attach_thresholds']


def __getattr__(name: str) -> Any:
    """Imports the `attach_` functions on first use, as their module imports this package."""
    if name not in __all__:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    return getattr(mmdet_asap, name)
