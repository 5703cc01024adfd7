"""MMDetection as a host. `table.py` lists its heads, and `layers.py` its layers."""

from collections.abc import Iterator

from torch import nn

from ..table import Part
from .final_scores import final_scores, final_scores_parts
from .layers import network_parts
from .rpn import set_gamma
from .table import stage_parts

__all__ = ['final_scores', 'final_scores_parts', 'parts', 'set_gamma']


def parts(model: nn.Module, network: str | None) -> Iterator[Part]:
    yield from stage_parts(model)
    yield from final_scores_parts(model)
    yield from network_parts(model, network)
