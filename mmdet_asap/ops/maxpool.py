"""MaxpoolNMS (Cai et al., CVPR 2019): the best anchor of each window survives. It uses no IoU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .arguments import check_positive, to_device
from .padding import floats
from .runtime.dispatch import declare
from .table import as_templates

_SAME_RATIO = 0.1  # in log aspect ratio; allows for templates rounded to whole pixels


def maxpool_windows(
    base_anchors: Tensor, stride: float | Sequence[float], alpha: float, multi_scale: bool
) -> Tensor:
    """One level's (A, 5) windows, as cpu/maxpool.cpp reads them.

    A template's window is alpha times its size. With `multi_scale`, it then shares that window
    with the next larger template of its ratio.
    """
    templates, strides = as_templates(base_anchors, stride)
    sizes = (templates[:, 2:] - templates[:, :2]).double()
    cells = check_positive('alpha', alpha) * sizes / sizes.new_tensor(strides)
    windows = (cells + 0.5).floor().clamp(1, 2**30).long()
    partners = windows.new_full((len(sizes), 1), -1)
    if multi_scale:
        areas, ratios = sizes.prod(1), (sizes[:, 0] / sizes[:, 1]).log()
        larger = ((ratios[:, None] - ratios).abs() < _SAME_RATIO) & (areas > areas[:, None])
        nearest = torch.where(larger, areas, torch.inf).argmin(1)
        partners = torch.where(larger.any(1), nearest, -1)[:, None]
    return torch.cat([windows, partners, windows], dim=1)


def maxpool(logits: Tensor, windows: Tensor) -> Tensor:
    """(B, A, H, W) logits with NaN, which is no candidate, for the anchors that lose."""
    return _maxpool(logits=logits, windows=to_device(windows, logits))


_maxpool = declare('maxpool', lambda logits, windows: floats(logits, *logits.shape))
