"""Prepares the detectors of a host whose parts lie at known paths."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ..swap import stock_class, swap
from .fusion import folding_line, fuse_blocks
from .parts import InFp32, PartPlan, precision_lines, prepare_part


class Anatomy(NamedTuple):
    package: str  # whose own heads take channels-last maps, and may run in bf16
    detectors: tuple[type, ...]  # each has a `backbone`
    heads: str  # a pattern for their paths in a detector
    precise: str  # a pattern for the paths, in a head, of the layers that stay in fp32
    blocks: dict[type, type]


def prepare_detectors(
    model: nn.Module, precision: str, anatomy: Anatomy
) -> Iterator[tuple[str, bool]]:
    """Yields lines for the log, and whether each warns."""
    detectors = [module for module in model.modules() if isinstance(module, anatomy.detectors)]
    for detector in detectors:
        for path, part, plan in _parts(detector, precision, anatomy):
            # Their compiled code wants contiguous maps in the weights' type.
            if any('DeformConv' in type(layer).__name__ for layer in part.modules()):
                yield f'network: left {path}, which has deformable convolutions', True
                continue
            fuse_blocks(part, anatomy.blocks)
            for name, layer in part.named_modules():
                if path != 'backbone' and re.fullmatch(anatomy.precise, name):
                    swap(layer, InFp32)
            prepare_part(part, plan)
    if detectors:
        yield folding_line(model)
        yield from precision_lines(model, precision)


def _parts(
    detector: Any, precision: str, anatomy: Anatomy
) -> list[tuple[str, nn.Module, PartPlan]]:
    def is_stock(*modules: nn.Module) -> bool:
        homes = 'torch.nn.', 'torchvision.ops.', f'{anatomy.package}.'
        return all(stock_class(module).__module__.startswith(homes) for module in modules)

    # Never bf16 maps: each host's own RoI pooling would round the boxes to that type too.
    readers = set(detector.modules()) - set(detector.backbone.modules())
    plan = PartPlan(precision, 'float' if is_stock(*readers) else 'stock')
    parts = {'backbone': (detector.backbone, plan)}
    for path, head in detector.named_modules():
        is_inside = path.rpartition('.')[0] in parts
        if re.fullmatch(anatomy.heads, path) and not (is_inside or isinstance(head, nn.ModuleList)):
            parts[path] = head, plan._replace(autocast=is_stock(*head.modules()))
    return [(path, *rest) for path, rest in parts.items()]
