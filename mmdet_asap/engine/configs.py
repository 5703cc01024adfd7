"""Finds and loads a config, applies the command line's changes to it, and checks its data."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from mmdet_asap.errors import ASAPError, InputError

if TYPE_CHECKING:  # `config` must import without torch, which mmengine brings in.
    from mmengine import Config

_COCO = 'http://images.cocodataset.org'
_INPUT_KEYS = (
    'ann_file proposal_file label_file meta_file hierarchy_file image_level_ann_file '
    'load_from test_checkpoint checkpoint pretrained rescorer'
).split()


def config(name: str) -> str:
    """The path of a shipped config, such as 'asap_faster_rcnn.py' or 'demo/retinanet.py'.

    A user's config inherits it with ``_base_ = __import__('mmdet_asap').config(name)``.
    """
    package = Path(__file__).resolve().parents[1]
    # A wheel has the configs inside the package; a checkout has them beside it.
    folder = package / 'configs' if (package / 'configs').is_dir() else package.parent / 'configs'
    if not (folder / name).is_file():
        names = sorted(path.name for path in folder.glob('*.py'))
        raise InputError(f'There is no shipped config {name!r}. Choose from: {", ".join(names)}.')
    return str(folder / name)


def load_config(
    path: str | Path,
    *,
    options: Mapping[str, Any] | None = None,
    data_root: str | Path | None = None,
    splits: Sequence[str] = ('test',),
) -> Config:
    """Loads a config, by its path or by the name of a shipped one.

    `options` are those of --cfg-options. They win over `data_root`. The data of `splits` (of
    'train', 'val' and 'test') must exist, unless the config turns that split off.
    """
    from mmengine.config import config as loader

    # mmengine stops at the byte order mark that Windows editors write. It has no setting for the
    # encoding and opens each _base_ itself, and a cleaned copy would lose its relative paths.
    vars(loader)['open'] = _open_config
    path = _locate(str(path))
    if path.endswith(('.pth', '.pt', '.ckpt')):
        raise InputError(f'{path} is a checkpoint. Give the config first, and then the checkpoint.')
    try:
        cfg = loader.Config.fromfile(path)
    except ASAPError:
        raise
    except Exception as error:  # A config is a program, and can raise anything.
        if isinstance(error, ImportError) and error.__cause__:
            cause = error.__cause__.__context__ or error.__cause__  # mmengine wraps it twice.
            hint = f'{cause}. Install it, or add its folder to PYTHONPATH'
        elif isinstance(error, ImportError):
            hint = f'{error}. Install it, or run `mmdet-asap setup`'
        elif isinstance(error, UnicodeDecodeError):
            hint = 'it, or a _base_ of it, is not UTF-8 text. Save it as UTF-8'
        else:
            hint = f'{type(error).__name__}: {error}. Correct the file'
        raise InputError(f'Config {path} does not load: {hint}.') from error
    if data_root is not None:
        _move_data(cfg, os.path.abspath(os.path.expanduser(data_root)), splits)
    for key, value in (options or {}).items():
        try:
            cfg.merge_from_dict({key: value})
        except (KeyError, TypeError) as error:
            raise InputError(f'--cfg-options {key} does not fit the config: {error}') from error
    if 'model' not in cfg:
        raise InputError(f"Config {path} has no model. Give a detector's config.")
    for split in splits:
        check_data(cfg, split)
    return cfg


def _open_config(file: str, mode: str = 'r', **options: Any) -> IO[Any]:
    return open(file, mode, **({**options, 'encoding': 'utf-8-sig'} if mode == 'r' else options))


def _locate(path: str) -> str:
    if os.path.isfile(os.path.expanduser(path)):
        return os.path.expanduser(path)
    try:
        return config(path.removeprefix('configs/'))
    except InputError:
        raise InputError(
            f'Config {path} is not a file. Give a path, or the name of a shipped config '
            'such as asap_faster_rcnn.py.'
        ) from None


def sections(node: Any) -> Iterator[dict[str, Any]]:
    """Yields every dict under `node`: data sets and metrics nest in wrappers and lists."""
    node = getattr(node, '_cfg_dict', node)  # A Config is no dict.
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from sections(child)


def input_files(cfg: Config) -> list[str]:
    """The config's own files, and the annotations and weights that it names."""
    # The text has the path of each inherited file on a line before its content.
    files = [cfg.filename, *(line for line in cfg.text.splitlines() if os.path.isabs(line))]
    for section in sections(cfg):
        for key in _INPUT_KEYS:
            names = section.get(key)
            for name in names if isinstance(names, list | tuple) else [names]:
                if isinstance(name, str | Path):
                    root = section.get('data_root') if key.endswith('_file') else None
                    files += [name, os.path.join(root or '', name)]
    return [str(file) for file in dict.fromkeys(files) if file]


def _move_data(cfg: Config, root: str, needed: Sequence[str]) -> None:
    for split in ('train', 'val', 'test'):
        loader = cfg.get(f'{split}_dataloader')
        roots = [os.path.abspath(s['data_root']) for s in sections(loader) if s.get('data_root')]
        if roots:
            for key in {f'{split}_dataloader', f'{split}_evaluator'} & set(cfg):
                cfg[key] = _moved(cfg[key], os.path.commonpath(roots), root)
        elif loader and split in needed:
            raise InputError(
                f'--data-root has nothing to replace: {split}_dataloader.dataset has no '
                'data_root. Set one in the config.'
            )
    if 'data_root' in cfg:
        cfg.data_root = os.path.join(root, '')


def _moved(node: Any, old: str, new: str) -> Any:
    """A copy of `node` whose paths under `old` are under `new`."""
    if isinstance(node, list | tuple):
        return type(node)(_moved(child, old, new) for child in node)
    if not isinstance(node, dict):
        return node
    moved = {key: _moved(value, old, new) for key, value in node.items()}
    # A data set's other paths are relative to its root. A metric has no root.
    for key in ['data_root'] if node.get('data_root') else ['ann_file', 'seg_prefix']:
        if isinstance(node.get(key), str):
            path = Path(os.path.abspath(node[key]))
            if path.is_relative_to(old):
                moved[key] = str(Path(new, path.relative_to(old)))
    return moved


def check_data(cfg: Config, split: str) -> None:
    for section in sections([cfg.get(f'{split}_dataloader'), cfg.get(f'{split}_evaluator')]):
        if section.get('backend_args'):
            continue
        root = section.get('data_root') or ''
        prefixes = section.get('data_prefix') or {}
        for name in (section.get('ann_file'), prefixes.get('img'), prefixes.get('sub_data_root')):
            if name and isinstance(name, str):
                path = os.path.join(root, name)
                if '://' not in path and not os.path.exists(path):
                    raise InputError(_missing_data(path, root))


def _missing_data(path: str, root: str) -> str:
    """The error for a missing file, with the commands that fetch it if it is COCO's."""
    message = f'{path} does not exist. Point --data-root at your data'
    name = Path(path).name
    for part in ('val2017', 'train2017'):
        if root and name in (part, f'instances_{part}.json'):
            urls = [f'{_COCO}/zips/{part}.zip', f'{_COCO}/annotations/annotations_trainval2017.zip']
            folder = shlex.quote(root)
            steps = [f'mkdir -p {folder}']
            for url in urls:
                steps += [f'curl -fLO {url}', f'unzip -qn {url.rpartition("/")[2]} -d {folder}']
            message += f', or fetch COCO {part} with `{" && ".join(steps)}`'
    return f'{message}. `mmdet-asap demo` needs no data.'
