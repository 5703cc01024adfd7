"""What `tune` varies, the config that each setting gives, and the text of that config."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from mmengine import Config

from mmdet_asap.engine.configs import sections
from mmdet_asap.errors import InputError
from mmdet_asap.measure import configs

_SIZE_STEP = 32  # the coarsest stride of most backbones


class Setting(NamedTuple):
    """None is as in stock."""

    network: str | None = None
    proposals: int | None = None
    gamma: float | None = None
    scale: float | None = None  # of the test pipeline's sizes

    @property
    def name(self) -> str:
        own = (f'{key}={value!r}' for key, value in self._asdict().items() if value is not None)
        return ', '.join(own) or 'accelerated'

    @property
    def arithmetic(self) -> 'Setting':
        """Two settings give the same detections, but for rounding, if this is the same."""
        return self._replace(network=None) if self.network == 'fp32' else self

    def is_beyond(self, other: 'Setting') -> bool:
        """Whether it has fewer proposals, a higher gamma or a smaller input than `other`."""
        pairs = (
            (self.proposals, other.proposals),
            (other.gamma, self.gamma),
            (self.scale, other.scale),
        )
        return any(low and high and low < high for low, high in pairs)

    def apply(self, cfg: Config) -> Config:
        """A copy with this setting, and with none of the config's own approximations."""
        cfg = configs.with_exact_nms(configs.without(cfg, 'network'))
        cfg.model.update(
            configs.accelerated_type(cfg.model), network=self.network, gamma=self.gamma
        )
        if self.proposals:
            cfg.model.test_cfg.rpn.max_per_img = self.proposals
        if self.scale:
            _rescale(cfg, self.scale)
        return cfg


def _rescale(cfg: Config, scale: float) -> None:
    places = [
        (step, key)
        for step in sections(cfg.get('test_dataloader'))
        for kind, key in (('Resize', 'scale'), ('Pad', 'size'))
        if configs.kind_of(step).endswith(kind) and isinstance(step.get(key), list | tuple)
    ]
    if not places:
        raise InputError('The test pipeline has no Resize to a scale. Leave out --scales.')
    # A config may hold one step twice, so all are read before any is changed.
    for step, key, sides in [(step, key, step[key]) for step, key in places]:
        step[key] = tuple(_SIZE_STEP * max(round(s * scale / _SIZE_STEP), 1) for s in sides)


def config_text(parent: Config, cfg: Config) -> str:
    """The text of a config that equals `cfg`, and inherits `parent`'s file if mmengine can."""
    path = os.path.abspath(parent.filename)
    if Config._is_lazy_import(path):  # Only a module of its own package can inherit such a config.
        values = cfg.to_dict()
    else:
        values = {'_base_': path, **_changes(parent.to_dict(), cfg.to_dict())}
    return '\n'.join(f'{key} = {configs.source(value)}' for key, value in values.items())


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    changes = {}
    for key, value in new.items():
        before = old.get(key)
        if value == before:
            continue
        if not (isinstance(value, dict) and isinstance(before, dict)):
            changes[key] = value
        elif before.keys() - value.keys():
            changes[key] = dict(value, _delete_=True)
        elif own := _changes(before, value):
            changes[key] = own
    return changes
