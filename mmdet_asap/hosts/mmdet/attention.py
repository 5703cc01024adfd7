"""mmcv's deformable attention, with our op inside its own `forward`."""

import inspect
from typing import Any

import torch
from mmcv.ops import MultiScaleDeformableAttention
from mmengine.utils import deprecated_api_warning

from ...layers.tensors import autocast_type, weight_of
from ...ops import deformable_attention
from ..stage import is_recorded
from ..swap import mixin
from .own_code import with_globals
from .settings import MMDetMixin

_forward = deprecated_api_warning({'residual': 'identity'}, 'MultiScaleDeformableAttention')(
    with_globals(
        inspect.unwrap(MultiScaleDeformableAttention.forward),
        multi_scale_deformable_attn_pytorch=deformable_attention,
    )
)


@mixin('mmdet.attention')
class AttentionMixin(MMDetMixin):
    replaces, stage, method = MultiScaleDeformableAttention, 'attention', 'forward'

    def stage_settings(self: Any, cfg: None) -> bool:
        return True  # the op has none

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        weight = weight_of(self)
        # Autocast would round the coordinates, which the guard beneath this mixin prevents.
        if weight is not None and weight.is_cpu and weight.dtype == torch.float32:
            stock = torch.is_grad_enabled() or is_recorded() or autocast_type(weight.device)
            if not stock and self.settings_or_warning(None):
                return _forward(self, *args, **kwargs)
        return super().forward(*args, **kwargs)  # type: ignore[misc]
