"""mmcv's deformable attention, through our op."""

from collections.abc import Callable
from typing import Any

import torch
from mmcv.ops import MultiScaleDeformableAttention
from mmengine.utils import deprecated_api_warning
from torch import Tensor

from ...layers.tensors import autocast_type, weight_of
from ...ops import deformable_attention
from ..stage import is_recorded
from ..swap import mixin
from .settings import MMDetMixin


@mixin('mmdet.attention')
class AttentionMixin(MMDetMixin):
    replaces, stage, method = MultiScaleDeformableAttention, 'attention', 'forward'

    def stage_settings(self: Any, cfg: None) -> bool:
        return True  # the op has none

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Autocast would round the offsets, which the guard beneath this mixin prevents.
        if suits_our_op(self) and not (torch.is_grad_enabled() or is_recorded()):
            if self.settings_or_warning(None):
                return attend(self, *args, **kwargs)
        return super().forward(*args, **kwargs)  # type: ignore[misc]


def suits_our_op(module: Any) -> bool:
    weight = weight_of(module)
    is_fp32 = weight is not None and weight.is_cpu and weight.dtype == torch.float32
    return is_fp32 and autocast_type(torch.device('cpu')) is None


@deprecated_api_warning({'residual': 'identity'}, 'MultiScaleDeformableAttention')
def attend(
    module: Any,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    identity: Tensor | None = None,
    query_pos: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    reference_points: Any = None,
    spatial_shapes: Any = None,
    level_start_index: Any = None,
    *,
    run: Callable[..., Tensor] = lambda function, *tokens: function(*tokens),
    **_: Any,
) -> Tensor:
    """Computes the module's `forward`. `run` may call a function on bands of the tokens."""

    def turned(x: Any) -> Any:
        return x if x is None or module.batch_first else x.transpose(0, 1)

    def project(x: Tensor, padding: Tensor | None) -> Tensor:
        y = module.value_proj(x)
        return y if padding is None else y.masked_fill(padding[..., None], 0)

    def sample(x: Tensor, position: Tensor | None, references: Tensor, shortcut: Tensor) -> Tensor:
        x = x if position is None else x + position
        offsets = module.sampling_offsets(x).unflatten(2, (*points, 2))
        logits = module.attention_weights(x).unflatten(2, points)
        references = references.expand(*x.shape[:2], module.num_levels, -1)
        sums = deformable_attention(values, spatial_shapes, offsets, logits, references)
        return turned(module.dropout(turned(module.output_proj(sums)))) + shortcut

    points = module.num_heads, module.num_levels, module.num_points
    values = run(project, turned(query if value is None else value), key_padding_mask)
    values = values.unflatten(2, (module.num_heads, -1))
    identity = query if identity is None else identity
    query_pos = None if query_pos is None else query_pos.expand_as(query)
    return turned(run(sample, turned(query), turned(query_pos), reference_points, turned(identity)))
