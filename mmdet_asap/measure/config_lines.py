"""Writes the lines that give a user's config the settings that a benchmark measured."""

import copy
from typing import Any

from mmengine import Config

from mmdet_asap.measure import configs


def config_lines(cfg: Config, options: dict[str, Any], **sections: Any) -> str:
    """Python that accelerates the config's model with these options of `accelerated`.

    Without `sections`, which are merged into the model's, it may also end the config's own file.
    """
    model, key = cfg.model, configs.type_key(cfg.model)
    keys: dict[str, Any] = {}
    if configs.kind_of(model, key) != 'accelerated':
        keys = {key: 'mmdet_asap.accelerated', 'base_type': model[key]}
    # None needs saying only where it undoes the config's own value.
    keys.update({k: v for k, v in options.items() if v is not None or model.get(k) is not None})
    lines = []
    for name in configs.HOOK_KEYS:  # A hook acts after the model is built, so it would win.
        hooks = copy.deepcopy(cfg.get(name))
        stale = [(h, k) for h in configs.asap_hooks(hooks) for k in options if h.get(k) is not None]
        for hook, option in stale:
            hook[option] = None
        if stale:
            lines.append(f'{name} = {_source(hooks)}')
    # A second `model = dict(...)` in one file would drop the first.
    earlier = [] if sections else ["locals().get('model', {})"]
    arguments = [*earlier, *(f'{k}={_source(v)}' for k, v in {**keys, **sections}.items())]
    return '\n'.join([*lines, f'model = dict({", ".join(arguments)})'])


def _source(value: Any) -> str:
    if isinstance(value, dict):
        if all(str(key).isidentifier() for key in value):
            return f'dict({", ".join(f"{k}={_source(v)}" for k, v in value.items())})'
        return f'{{{", ".join(f"{k!r}: {_source(v)}" for k, v in value.items())}}}'
    if isinstance(value, list):
        return f'[{", ".join(map(_source, value))}]'
    if callable(value):  # A registry finds a class by its import path.
        return repr(f'{value.__module__}.{value.__name__}')
    return repr(value)
