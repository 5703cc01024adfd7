"""Finds what a config asks of this package, and takes it out."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from mmdet.registry import HOOKS
from mmengine import Config
from torch import nn

import mmdet_asap
from mmdet_asap.engine.configs import sections
from mmdet_asap.errors import InputError
from mmdet_asap.hosts.mmdet.extra_options import drop_extra_options, needs_our_code
from mmdet_asap.hosts.mmdet.rpn import greedy_config, needs_our_stage
from mmdet_asap.hosts.mmdet.two_scale import TwoScaleMixin
from mmdet_asap.hosts.swap import class_without

HOOK_KEYS = ('default_hooks', 'custom_hooks')


def kind_of(section: Mapping[str, Any], key: str = 'type') -> str:
    """A section's type, without its scope or module."""
    kind = section.get(key, '')
    return str(getattr(kind, '__name__', kind)).rpartition('.')[2]


def type_key(section: Mapping[str, Any]) -> str:
    """The key that names the detector: `two_scale` moves it."""
    return 'detector_type' if kind_of(section) == 'two_scale' else 'type'


def is_ours(module: nn.Module) -> bool:
    """Tells whether our code runs in the module. Two scales are the baseline's too."""
    bases = class_without(module, TwoScaleMixin).__mro__
    return any(kind.__module__.startswith('mmdet_asap.') for kind in bases)


def asap_hooks(node: Any) -> Iterator[dict[str, Any]]:
    """The sections under `node` that build an ASAPHook, or a subclass of it."""
    for part in sections(node):
        kind = part.get('type')
        found = HOOKS.get(kind) if isinstance(kind, str) else kind
        if isinstance(found, type) and issubclass(found, mmdet_asap.ASAPHook):
            yield part
        elif found is None and 'asap' in str(kind).lower():
            raise InputError(f"There is no hook {kind!r}. Write type='mmdet_asap.ASAPHook'.")


def hooks_of(cfg: Config) -> list[dict[str, Any]]:
    return list(asap_hooks([cfg.get(key) for key in HOOK_KEYS]))


def _options(cfg: Config) -> list[dict[str, Any]]:
    """The sections that take options such as `gamma`, in the order in which they act."""
    wrappers = [p for p in sections(cfg.model) if kind_of(p) in ('accelerated', 'two_scale')]
    return wrappers + hooks_of(cfg)


def option(cfg: Config, name: str) -> Any:
    """One of those options, wherever it is set."""
    return next((part[name] for part in _options(cfg)[::-1] if part.get(name)), None)


def without(cfg: Config, *names: str) -> Config:
    """A copy that sets none of these options of ours."""
    cfg = copy.deepcopy(cfg)
    for part in _options(cfg):
        for name in names:
            part.pop(name, None)
    return cfg


def stock_config(cfg: Config) -> Config:
    """A copy with MMDetection's own heads and NMS: the baseline to compare with."""
    cfg = without(with_exact_nms(cfg), 'network', 'rescorer', 'sort_rescored', 'final_score_thr')
    for key in HOOK_KEYS:
        cfg.pop(key, None)
    for part in list(sections(cfg.model)):
        if kind_of(part, type_key(part)) == 'accelerated' and 'base_type' in part:
            part[type_key(part)] = part.pop('base_type')
        elif needs_our_code(part):
            drop_extra_options(part)
        elif kind_of(part) == 'ASAPRPNHead':
            part['type'] = 'mmdet.RPNHead' if cfg.get('default_scope') is None else 'RPNHead'
    return cfg


def with_exact_nms(cfg: Config) -> Config:
    """A copy whose proposals go through greedy NMS, at the same threshold."""
    cfg = without(cfg, 'gamma')
    for part in list(sections(cfg.model)):
        nms = part.get('nms')
        if isinstance(nms, dict) and needs_our_stage(nms):
            part['nms'] = greedy_config(nms)
    return cfg


def unmeasured(cfg: Config, *keys: str) -> list[str]:
    """A note on the config's settings that a benchmark leaves out: `keys`, and three always."""
    found = {
        'batch_size': cfg.test_dataloader.get('batch_size', 1) != 1,
        'compile': cfg.get('compile'),
        'final_score_thr': option(cfg, 'final_score_thr'),
        **{key: uses_autocast(cfg) if key == 'fp16' else option(cfg, key) for key in keys},
    }
    names = ' and '.join(key for key, value in found.items() if value)
    notes = [f"These figures leave out the config's {names}."] if names else []
    if any(map(needs_our_code, sections(cfg.model))):
        notes.append("Stock's code runs with the loosest class's thresholds, and plain NMS.")
    return notes


def uses_autocast(cfg: Config) -> bool:
    return bool((cfg.get('test_cfg') or {}).get('fp16'))
