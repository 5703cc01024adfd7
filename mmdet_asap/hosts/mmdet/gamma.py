"""The one place that turns a built model's test-time proposals to ASAP-NMS."""

import copy
from typing import Any

from mmengine import Config, ConfigDict
from torch import nn

from .heads import settings_of
from .methods import greedy_config
from .rpn import RPNMixin


def set_gamma(model: nn.Module, gamma: float) -> list[str]:
    """Returns the paths of the heads that it changed."""
    paths = []
    for path, head in model.named_modules():
        if isinstance(head, RPNMixin) and head.test_cfg is not None:
            old = head.test_cfg
            new = _edited(old, nms=asap_config(old['nms'], gamma))
            settings_of(head, new)
            _replace_config(model, old, new)
            paths.append(path)
    return paths


def asap_config(nms_cfg: Any, gamma: float) -> ConfigDict:
    """ASAP-NMS in place of `nms_cfg`, at the same IoU threshold."""
    placement = {key: nms_cfg[key] for key in ('strided_above',) if key in nms_cfg}
    return ConfigDict(greedy_config(nms_cfg), type='ASAPNMS', gamma=gamma, **placement)


def _replace_config(model: nn.Module, old: Any, new: Any) -> None:
    """Other models built from the same Config share these dicts, so none is changed in place."""
    for module in model.modules():
        cfg = getattr(module, 'test_cfg', None)
        if cfg is old:
            module.test_cfg = new
        elif isinstance(cfg, dict | Config) and cfg.get('rpn') is old:
            module.test_cfg = _edited(cfg, rpn=new)


def _edited(cfg: Any, **changes: Any) -> Any:
    edited = copy.copy(cfg)
    for key, value in changes.items():
        edited[key] = value
    return edited
