"""Finds what a config asks of this package, takes it out, and writes the lines that put it in."""

import copy
from collections.abc import Mapping
from typing import Any

from mmengine import Config
from torch import nn

from mmdet_asap.engine.configs import sections
from mmdet_asap.engine.models import HOOK_KEYS, asap_hooks, hooks_of
from mmdet_asap.hosts.mmdet.extra_options import drop_extra_options, needs_our_code
from mmdet_asap.hosts.mmdet.rpn import greedy_config, needs_our_stage
from mmdet_asap.hosts.mmdet.two_scale import TwoScaleMixin
from mmdet_asap.hosts.swap import class_without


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


def accelerated_type(model: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that make a config's model an accelerated one. None, if it is."""
    if kind_of(model, key := type_key(model)) == 'accelerated':
        return {}
    return {key: 'mmdet_asap.accelerated', 'base_type': model[key]}


def config_lines(cfg: Config, options: dict[str, Any], **sections: Any) -> str:
    """Python that accelerates the config's model with these options of `accelerated`.

    Without `sections`, which are merged into the model's, it may also end the config's own file.
    """
    model, keys = cfg.model, accelerated_type(cfg.model)
    # None needs saying only where it undoes the config's own value.
    keys.update({k: v for k, v in options.items() if v is not None or model.get(k) is not None})
    lines = []
    for name in HOOK_KEYS:  # A hook acts after the model is built, so it would win.
        hooks = copy.deepcopy(cfg.get(name))
        stale = [(h, k) for h in asap_hooks(hooks) for k in options if h.get(k) is not None]
        for hook, option in stale:
            hook[option] = None
        if stale:
            lines.append(f'{name} = {source(hooks)}')
    # A second `model = dict(...)` in one file would drop the first.
    earlier = [] if sections else ["locals().get('model', {})"]
    arguments = [*earlier, *(f'{k}={source(v)}' for k, v in {**keys, **sections}.items())]
    return '\n'.join([*lines, f'model = dict({", ".join(arguments)})'])


def source(value: Any) -> str:
    """A config's value as Python."""
    if isinstance(value, dict):
        if all(str(key).isidentifier() for key in value):
            return f'dict({", ".join(f"{k}={source(v)}" for k, v in value.items())})'
        return f'{{{", ".join(f"{k!r}: {source(v)}" for k, v in value.items())}}}'
    if isinstance(value, list):
        return f'[{", ".join(map(source, value))}]'
    if callable(value):  # A registry finds a class by its import path.
        return repr(f'{value.__module__}.{value.__name__}')
    return repr(value)
