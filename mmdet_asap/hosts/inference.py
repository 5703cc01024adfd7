"""What the adapters of Detectron2 and torchvision share.

Both keep their settings on their modules, and both train with their own code.
"""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..ops.arguments import check_fraction
from ..ops.runtime import build
from ..stages import ASAPNMS, ProposalNMS, can_pool
from .mixin import StageMixin, check_stock_methods
from .swap import stock_class, swap

Line = tuple[str, bool]  # for the log, and whether it warns
_THRESHOLDS = 'score_thresh', 'nms_thresh'


class InferenceMixin(StageMixin):
    stage: ClassVar[str]  # for the log
    method: ClassVar[str] = 'forward'  # the one that it replaces
    training: bool

    def inference_settings(self, sources: Iterable[Tensor] = ()) -> Any:
        """None if the stock code must run. The stage would cut off any gradient to `sources`."""
        if self.training:
            return None
        if torch.is_grad_enabled() and any(source.requires_grad for source in sources):
            self.fall_back(None, InputError('Gradients are on: predict under torch.no_grad().'))
            return None
        return self.settings_or_warning(None)

    def fall_back(self: Any, cfg: Any, error: InputError) -> None:
        """Stock's code cannot stand in where a threshold is a list."""
        settings = (pair for module in self.modules() for pair in vars(module).items())
        if any(
            key.endswith(_THRESHOLDS) and isinstance(own, list | tuple) for key, own in settings
        ):
            raise error
        super().fall_back(cfg, error)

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


def proposal_method(rpn: Any) -> ProposalNMS:
    """A stock RPN has no gamma."""
    threshold = check_fraction('nms_thresh', rpn.nms_thresh)
    return ASAPNMS(threshold, getattr(rpn, 'asap_gamma', 0))


def replace_parts(
    parts: Iterable[tuple[str, nn.Module, type[InferenceMixin] | None]], gamma: float | None
) -> Iterator[Line]:
    """Gives each module, at its path, its mixin if it can take it. None stands for no mixin."""
    found, has_gamma = list(parts), False
    for path, module, mixin in found:
        kind = stock_class(module).__name__
        name = f'{path} ({kind})' if path else kind
        if mixin is None:
            yield f'left {name}: it decodes boxes its own way', True
            continue
        try:
            check_stock_methods(module, mixin.replaces, (mixin.method, *mixin.bypasses))
            mixin.stage_settings(module, None)
        except InputError as error:
            yield f'left the {mixin.stage} of {name}: {error.cause}', True
            continue
        build.load()  # a failure should come now, and not at the first image
        swap(module, mixin)
        yield f'accelerated the {mixin.stage} of {name}', False
        if gamma is not None and isinstance(module, ProposalsMixin):
            module.asap_gamma, has_gamma = gamma, True
            yield f'{name} uses ASAP-NMS with gamma={gamma} at test time', False
    if found and gamma is not None and not has_gamma:
        yield f'gamma={gamma} has no effect: no RPN head here can use ASAP-NMS', True


def joined(path: str, name: str) -> str:
    return f'{path}.{name}' if path else name
