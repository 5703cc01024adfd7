"""What Detectron2 and torchvision have in common, as hosts.

Both keep their settings on their modules, train with their own code, and have a `backbone` that
includes the neck.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..errors import InputError, Unsupported
from ..layers.tensors import weight_of
from ..ops.arguments import as_limit, as_numbers, as_whole, check_fraction, check_positive
from ..ops.by_class import read_threshold
from ..stages import (
    ASAPNMS,
    DeltaCoder,
    Level,
    NMSConfig,
    ProposalNMS,
    anchor_level,
    can_pool,
    read_rule,
)
from .layers import PackedLayers, RawOutputs, detector_call, layer_parts, runs_library_code
from .stage import StageMixin, cached
from .swap import stock_class
from .table import Part, without_row

_THRESHOLDS = 'score_thresh', 'nms_thresh'


class InferenceMixin(StageMixin):
    training: bool

    def inference_settings(self, sources: Iterable[Tensor] = ()) -> Any:
        """Returns None if the stock code must run, or `sources` need a gradient."""
        if self.training:
            return None
        if torch.is_grad_enabled() and any(source.requires_grad for source in sources):
            self.fall_back(None, Unsupported('Gradients are on: predict under torch.no_grad().'))
            return None
        return self.settings_or_warning(None)

    def needs_ours(self: Any, cfg: None) -> bool:
        settings = (pair for module in self.modules() for pair in vars(module).items())
        return any(
            key.endswith(_THRESHOLDS) and isinstance(own, list | tuple) for key, own in settings
        )

    def __prepare_scriptable__(self) -> None:
        raise InputError(
            'An accelerated model cannot be scripted: script the stock one, which has the same '
            'weights.'
        )


class ProposalsMixin(InferenceMixin):
    stage = 'proposals'
    asap_gamma = 0.0  # which is exact greedy NMS


class PoolingMixin(InferenceMixin):
    stage = 'RoI pooling'

    def pooling_settings(self, maps: list[Tensor]) -> Any:
        with torch.no_grad():  # gradients get a warning, and other devices their own fast op
            suits = bool(maps) and can_pool(maps)
        return self.inference_settings(maps) if suits else None


def set_gamma(model: nn.Module, gamma: float) -> list[str]:
    heads = {path: m for path, m in model.named_modules() if isinstance(m, ProposalsMixin)}
    for head in heads.values():
        head.asap_gamma = gamma
    return list(heads)


class PackedDetector:
    """The mixin of a detector with packed parts."""

    _heads: ClassVar[str]  # a pattern for the paths of its heads that have layers
    _packages: ClassVar[tuple[str, ...]]  # whose modules take channels-last maps

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        with detector_call(self.training, partial(raw_outputs, self)):
            return super().forward(*args, **kwargs)  # type: ignore[misc]


def network_parts(
    model: nn.Module,
    detectors: tuple[type, ...],
    mixins: tuple[type[PackedDetector], type[PackedLayers]],
    network: str | None,
) -> Iterator[Part]:
    for path, module in model.named_modules():
        if isinstance(module, detectors):
            yield from layer_parts(path, _with_layers(module, mixins[0]._heads), mixins[1], network)
            yield without_row(module, mixins[0], is_for_network=True)


def takes_precision(heads: str, in_fp32: re.Pattern, path: str, module: nn.Module) -> bool | None:
    """Gives the precision to a backbone, and to a head that is packed whole but for `in_fp32`."""
    if in_fp32.fullmatch(path):
        return False
    return True if path.partition('.')[0] == 'backbone' or re.fullmatch(heads, path) else None


def _with_layers(module: Any, heads: str, path: str = '') -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if re.fullmatch(f'backbone|{heads}', path + name) and not isinstance(child, nn.ModuleList):
            yield path + name, child
        else:
            yield from _with_layers(child, heads, f'{path}{name}.')


def raw_outputs(detector: Any) -> RawOutputs:
    """Returns all parts, if only the host's own code reads their maps.

    None gives bf16: each host's own RoI pooling would round the boxes to that type too.
    """
    weight, readers = weight_of(detector), [detector]
    for reader in readers:
        is_known = runs_library_code(reader, 'forward')
        if not isinstance(reader, PackedLayers):
            readers += reader.children()
            is_known &= stock_class(reader).__module__.startswith(
                ('torch.nn.', *detector._packages)
            )
        # On a device, their pooling would make the pyramid contiguous again at each stage.
        if (
            not is_known
            or weight is None
            or (isinstance(reader, PoolingMixin) and not weight.is_cpu)
        ):
            return {}
    return {part: 'fp32' for _, part in _with_layers(detector, detector._heads)}


def proposal_method(rpn: Any) -> ProposalNMS:
    """Returns the NMS method of an RPN. A stock one has no gamma."""
    threshold = check_fraction('nms_thresh', rpn.nms_thresh)
    return ASAPNMS(threshold, getattr(rpn, 'asap_gamma', 0))


def delta_coder(weights: Any, clamp: float, clip: bool = True) -> DeltaCoder:
    """Deltas are divided by `weights`. `clamp` bounds a box's growth, but not its shrinking."""
    stds = [1 / check_positive('weights', weight) for weight in as_numbers('weights', weights, 4)]
    return DeltaCoder(stds=tuple(stds), clip=clip, log_ratio_range=(-math.inf, clamp))


def greedy(name: str, iou_threshold: Any) -> NMSConfig:
    return read_rule(dict(iou_threshold=read_threshold(name, iou_threshold, check_fraction)))


def count(name: str, value: Any) -> int | None:
    """Reads how many of the best boxes to keep. None is all."""
    limit = as_limit(name, value)
    if limit < 0 and value is not None and value < 0:
        raise InputError(f'{name} is {as_whole(name, value)}: set it to 0 or more.')
    return None if limit < 0 else limit


def grid_levels(
    generator: Any,
    templates: Sequence[Tensor],
    strides: Sequence[Any],
    offset: float = 0,
    method: ProposalNMS | None = None,
) -> tuple[Level, ...]:
    """Returns each level of an anchor generator."""
    if len(templates) != len(strides):
        raise InputError(
            f'Got anchors for {len(templates)} levels, and {len(strides)} maps: match the anchor '
            'generator to the backbone.'
        )
    corners = [_values(generator, level) for level in templates]

    def make() -> tuple[Level, ...]:
        tensors = (torch.tensor(own, dtype=torch.float32, device='cpu') for own in corners)
        pairs = zip(tensors, strides, strict=True)
        return tuple(anchor_level(own, stride, offset, method) for own, stride in pairs)

    return cached(generator, (corners, list(strides), offset, method and vars(method)), make)


def _values(owner: Any, tensor: Tensor) -> list[Any]:
    """Reading a device's tensor waits for the device, so that is done once for each version."""
    if tensor.is_cpu:
        return tensor.tolist()
    version = None if tensor.is_inference() else tensor._version
    return cached(owner, (id(tensor), version), lambda: (tensor, tensor.tolist()))[1]


def finest_scale(size: float, level: int, finest_level: int) -> float:
    """Converts the FPN paper's rule, by which an RoI of this `size` takes this `level`."""
    return check_positive('the canonical size', size) * 2.0 ** (finest_level - level)


def numbered_rois(boxes: Sequence[Tensor]) -> Tensor:
    """Returns (R, 5) rows of image index and corners, from each image's corners."""
    pad = torch.nn.functional.pad
    return torch.cat([pad(own.detach().float(), (1, 0), value=i) for i, own in enumerate(boxes)])
