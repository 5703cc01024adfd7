"""Pairs the command line's configs with its checkpoints."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmdet.registry import MODELS
from mmengine import Config
from mmengine.registry import init_default_scope

from mmdet_asap.engine.checkpoints import choose_checkpoint, read_checkpoint
from mmdet_asap.engine.configs import config, load_config
from mmdet_asap.errors import InputError
from mmdet_asap.measure.report import printable
from mmdet_asap.measure.subjects import Inputs


class Choice(NamedTuple):
    """A detector to measure, not yet built."""

    name: str
    cfg: Config
    checkpoint: str


def choose(inputs: Inputs, defaults: Sequence[str]) -> list[Choice]:
    """The detectors to measure. `defaults` serve if no config is given."""
    paths, given = list(inputs.configs), list(inputs.checkpoints)
    if paths and len(given) not in (0, 1, len(paths)):
        raise InputError(
            f'Got {len(given)} checkpoints for {len(paths)} configs. Give one each, or one for all.'
        )
    if not paths and not (given or inputs.data_root or inputs.image_folder):
        demo = Path(config('demo/retinanet.py')).parent
        paths = [str(demo / name) for name in defaults if (demo / name).exists()]
    splits = () if inputs.image_folder else ('test',)
    cfgs = [
        load_config(path, options=inputs.options, data_root=inputs.data_root, splits=splits)
        for path in paths or map(config, defaults)
    ]
    inputs.loaded.extend(cfgs)
    init_default_scope('mmdet')
    sources: list[tuple[Config, str | None]]
    if paths:
        sources = [(cfg, given[i % len(given)] if given else None) for i, cfg in enumerate(cfgs)]
    elif given:
        sources = list(_match(cfgs, given))
    else:
        sources = [(cfg, None) for cfg in cfgs if cfg.get('test_checkpoint')]
    stems = [printable(Path(cfg.filename).stem) for cfg, _ in sources]
    names = [f'{s} ({i + 1})' if stems.count(s) > 1 else s for i, s in enumerate(stems)]
    return [
        Choice(name, cfg, choose_checkpoint(cfg, source))
        for name, (cfg, source) in zip(names, sources, strict=True)
    ]


def _match(cfgs: Sequence[Config], checkpoints: Sequence[str]) -> list[tuple[Config, str]]:
    """Gives each config the checkpoint that has its weights, and drops the configs with none."""
    needs = [_shapes(MODELS.build(cfg.model).state_dict()) for cfg in cfgs]
    found: dict[int, str] = {}
    for source in checkpoints:
        checkpoint = read_checkpoint(source)
        has = _shapes(checkpoint.get('state_dict', checkpoint))
        fits = [index for index, need in enumerate(needs) if need <= has]
        if not fits:
            names = ', '.join(Path(cfg.filename).name for cfg in cfgs)
            raise InputError(f'Checkpoint {source} fits none of {names}. Give its config too.')
        if fits[0] in found:
            raise InputError(
                f'Checkpoints {found[fits[0]]} and {source} fit the same config. '
                'Give a config for each.'
            )
        found.update(dict.fromkeys(fits, source))
    return [(cfgs[index], found[index]) for index in sorted(found)]


def _shapes(state: Mapping[str, Any]) -> set[tuple[str, tuple[int, ...]]]:
    return {
        (str(key).removeprefix('module.'), tuple(value.shape))
        for key, value in state.items()
        if isinstance(value, torch.Tensor) and value.ndim
    }
