"""Loads the detectors to measure, each with its weights and its test images."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import DATASETS, MODELS
from mmengine import Config
from mmengine.dataset import BaseDataset, pseudo_collate
from mmengine.registry import init_default_scope

from mmdet_asap.engine.checkpoints import choose_checkpoint, load_weights, read_checkpoint
from mmdet_asap.engine.configs import load_config, sections
from mmdet_asap.engine.data_errors import data_errors
from mmdet_asap.errors import BuildError, InputError
from mmdet_asap.shipped import config
from mmdet_asap.stack.devices import mmcv_fault

_PICTURES = {'.jpg', '.jpeg', '.png', '.bmp', '.tif', '.tiff', '.webp'}


@dataclass(frozen=True)
class Inputs:
    """What the command line says about the models and the data."""

    configs: Sequence[str] = ()
    checkpoints: Sequence[str] = ()
    data_root: str | None = None
    image_folder: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    device: torch.device = torch.device('cpu')
    max_images: int = 100


@dataclass
class Detector:
    name: str
    cfg: Config
    checkpoint: str
    model: Any
    dataset: Any
    images: int

    def batch(self, index: int) -> dict[str, Any]:
        """One image, as `test_step` takes it."""
        with data_errors():
            try:
                return pseudo_collate([self.dataset[index]])
            except AssertionError as error:
                if 'failed to load image' not in str(error):
                    raise
                raise InputError(f'{error}. Replace or remove that file.') from error


def choose(inputs: Inputs, defaults: Sequence[str]) -> list[tuple[str, Config, str]]:
    """The name, config and checkpoint of each detector. `defaults` serve if no config is given."""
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
    init_default_scope('mmdet')
    sources: list[tuple[Config, str | None]]
    if paths:
        sources = [(cfg, given[i % len(given)] if given else None) for i, cfg in enumerate(cfgs)]
    elif given:
        sources = list(_match(cfgs, given))
    else:
        sources = [(cfg, None) for cfg in cfgs if cfg.get('test_checkpoint')]
    stems = [Path(cfg.filename).stem for cfg, _ in sources]
    names = [f'{s} ({i + 1})' if stems.count(s) > 1 else s for i, s in enumerate(stems)]
    return [
        (name, cfg, choose_checkpoint(cfg, source))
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


def load(name: str, cfg: Config, checkpoint: str, inputs: Inputs) -> Detector:
    fault = mmcv_fault(str(inputs.device))
    if fault:
        raise BuildError(fault)
    if not cfg.get('test_dataloader'):
        raise InputError(f'{cfg.filename} has no test_dataloader. Add one, to measure on.')
    init_default_scope(cfg.get('default_scope', 'mmdet'))
    model = MODELS.build(cfg.model)
    load_weights(model, checkpoint)
    if inputs.image_folder:
        dataset = _folder_dataset(Path(inputs.image_folder).expanduser(), cfg)
    else:
        with data_errors(), contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints.
            dataset = DATASETS.build(cfg.test_dataloader.dataset)
    images = min(len(dataset), inputs.max_images)
    if not images:
        raise InputError(f'The test set of {cfg.filename} has no images. Check --data-root.')
    return Detector(name, cfg, checkpoint, model.to(inputs.device).eval(), dataset, images)


class _Pictures(BaseDataset):
    def __init__(self, files: Sequence[Path], pipeline: Sequence[Any]) -> None:
        self.files = files
        super().__init__(pipeline=list(pipeline), test_mode=True)

    def load_data_list(self) -> list[dict[str, Any]]:
        return [dict(img_id=i, img_path=str(f), instances=[]) for i, f in enumerate(self.files)]


def _folder_dataset(folder: Path, cfg: Config) -> BaseDataset:
    files = sorted(
        file
        for file in folder.rglob('*')
        if file.suffix.lower() in _PICTURES and not file.name.startswith('.') and file.is_file()
    )
    if not files:
        raise InputError(f'--images {folder} holds no pictures. Give a folder of JPEGs or PNGs.')
    steps = next(part['pipeline'] for part in sections(cfg.test_dataloader) if 'pipeline' in part)
    return _Pictures(files, [step for step in steps if 'Annotations' not in str(step['type'])])


def make_stock(cfg: Config) -> None:
    """Takes this package out of a config's model, which leaves the baseline to compare with."""
    model = cfg.model
    if kind_of(model) == 'two_scale':
        raise InputError(
            f'{cfg.filename} tests at two scales, which only `benchmark fps` measures. '
            'Give the config that it inherits.'
        )
    if kind_of(model) == 'accelerated':
        model.type = model.pop('base_type')
        for key in ('gamma', 'rescorer'):
            model.pop(key, None)
    for part in sections(model):
        if kind_of(part) == 'ASAPRPNHead':
            part['type'] = 'RPNHead'
        elif kind_of(part) in ('ASAPNMS', 'MaxPoolNMS'):
            threshold = part.get('iou_threshold') or 0.7
            part.clear()
            part.update(type='nms', iou_threshold=threshold)


def kind_of(section: Mapping[str, Any]) -> str:
    kind = section.get('type', '')
    return str(getattr(kind, '__name__', kind)).rpartition('.')[2]
