"""MMDetection as a host: a file for each kind of head, and `heads.py`, which chooses among them."""

from collections.abc import Iterator

from torch import nn

from .gamma import set_gamma
from .heads import accelerate_heads, settings_of
from .network import prepare_network
from .roi_parts import accelerate_roi_parts

__all__ = ['accelerate', 'settings_of']

_VERBS = {
    'whole': 'accelerated',
    'nms': 'accelerated the NMS of',
    'layers': 'accelerated the RoIAlign layers of',
    'stock': 'left',
}


def accelerate(
    model: nn.Module, gamma: float | None, network: str | None
) -> Iterator[tuple[str, bool]]:
    """Changes the model as it is iterated. Yields lines for the log, and whether each warns."""
    outcomes = [*accelerate_heads(model), *accelerate_roi_parts(model)]
    for path, head, extent, reason in outcomes:
        name, because = f'{path} ({head})' if path else head, f': {reason}' if reason else ''
        yield f'{_VERBS[extent]} {name}{because}', extent == 'stock'
    if not outcomes:
        yield f'left {type(model).__name__}: it has no dense head and no RoI box head', True
    if gamma is not None:
        paths = set_gamma(model, gamma)
        for path in paths:
            yield f'{path or "the head"} uses ASAP-NMS with gamma={gamma} at test time', False
        if not paths:
            yield f'gamma={gamma} has no effect: no RPN head here can use ASAP-NMS', True
    if network is not None:
        yield from prepare_network(model, network)
