"""Opens checkpoints without running code from them, and checks that they fit the model."""

import hashlib
import re
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPException
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import urlopen

import mmengine
import torch
from filelock import FileLock
from mmengine.model import BaseTTAModel, is_model_wrapper
from mmengine.runner import checkpoint as stock
from tqdm import tqdm

from mmdet_asap.engine import allow_list
from mmdet_asap.engine.weights import DamagedCheckpointError, copy_weights, load_file
from mmdet_asap.errors import InputError
from mmdet_asap.files import make_folder, replacing

_URLS = ('http://', 'https://')
_ALIASES = ('torchvision://', 'open-mmlab://', 'openmmlab://', 'mmcls://')


def choose_checkpoint(cfg: mmengine.Config, given: str | None = None) -> str:
    """The local file to test: `given`, or else the config's `test_checkpoint`."""
    source = given or cfg.get('test_checkpoint')
    if not source:
        raise InputError(
            f'{Path(cfg.filename or "The config").name} names no test_checkpoint. '
            'Give a checkpoint after the config, or train one with `mmdet-asap train`.'
        )
    return fetch_checkpoint(source)


def fetch_checkpoint(source: str | Path) -> str:
    """Returns a local file for a path, a URL or a zoo alias. A URL is downloaded once."""
    source = str(source)
    if source.startswith(_ALIASES):
        source = _resolve_alias(source)
    if source.startswith(_URLS):
        return _download(source)
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f'Checkpoint {source} is not a file. Give the path or URL of a .pth file.')
    return str(path)


def read_checkpoint(
    source: str | Path, map_location: Any = 'cpu', lazy: bool = False
) -> dict[str, Any]:
    """`load_file` for a path or URL. From torch 2.6, only tensors and plain data are read."""
    allow_list.register()  # OneDL's mmengine takes some entries off the list whenever it loads.
    return load_file(fetch_checkpoint(source), map_location, allow_list.SUPPORTED, lazy)


def load_weights(model: torch.nn.Module, source: str | Path) -> dict[str, Any]:
    """Loads a checkpoint that has every weight of `model`, and returns the checkpoint."""
    checkpoint = read_checkpoint(source)
    fit_weights(model, checkpoint, str(source))
    return checkpoint


def fit_weights(model: torch.nn.Module, checkpoint: Mapping[str, Any], name: str) -> None:
    """Copies in every weight of `model`. More are fine: a Mask R-CNN's file serves its RPN."""
    copy_weights(unwrapped(model), checkpoint.get('state_dict', checkpoint), name)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The detector inside distributed and TTA wrappers."""
    while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
        model = model.get_submodule('module')
    return model


def use_safe_loaders() -> None:
    """Makes mmengine open files and URLs through `read_checkpoint`, in this process.

    Its own URL loader turns `weights_only` off, and needs torchvision for ImageNet backbones.
    """
    stock.CheckpointLoader.register_scheme(['', *_URLS, *_ALIASES], load_from_safe, force=True)


def load_from_safe(filename: str, map_location: Any = None) -> dict[str, Any]:
    """`read_checkpoint` for mmengine, which logs what follows 'load_from_' in this name."""
    checkpoint = read_checkpoint(filename, map_location)
    if str(filename).startswith('mmcls://'):
        return stock._process_mmcls_checkpoint(checkpoint)
    return checkpoint


def _resolve_alias(alias: str) -> str:
    scheme, _, name = alias.partition('://')
    if scheme == 'mmcls':
        urls = stock.get_mmcls_models()
    elif scheme != 'torchvision':
        urls = stock.get_external_models()
        name = stock.get_deprecated_model_names().get(name, name)
    else:
        urls = mmengine.load(Path(mmengine.__file__).parent / 'hub' / 'torchvision_0.12.json')
        if name not in urls and find_spec('torchvision'):
            urls = stock.get_torchvision_models()
    if name not in urls:
        raise InputError(f'{alias} is not a known checkpoint. Give its URL or path instead.')
    url = urls[name]
    return url if url.startswith(_URLS) else str(Path(stock._get_mmengine_home(), url))


def _download(url: str) -> str:
    name = Path(urlparse(url).path).name
    # Zoo names end in their hash, so torch's own copy serves. Another 'latest.pth' could be any.
    if not re.search(r'-[0-9a-f]{8,}\.', name):
        name = f'{hashlib.sha256(url.encode()).hexdigest()[:12]}_{name}'
    path = Path(torch.hub.get_dir(), 'checkpoints', name)
    if _is_whole(path):
        return str(path)
    make_folder(path.parent, 'TORCH_HOME')
    try:
        with FileLock(f'{path}.lock'):
            if not _is_whole(path):
                print(f'Downloading {url} to {path}', file=sys.stderr)
                _save(url, path)
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(
            f'Cannot download {url} ({error.__cause__ or error}). Fetch it some other way and '
            'give its path, or try `mmdet-asap demo`, which needs no download.'
        ) from error
    return str(path)


def _is_whole(path: Path) -> bool:
    """Whether a cached file opens. Another tool may have kept a cut one, or an error page."""
    with suppress(DamagedCheckpointError):
        return path.is_file() and read_checkpoint(path) is not None
    return False


def _save(url: str, path: Path) -> None:
    """Downloads a file. torch's downloader keeps one whose connection broke, and has no timeout."""
    with (
        urlopen(url, timeout=60) as response,
        replacing(path) as scratch,
        scratch.open('wb') as file,
    ):
        with tqdm.wrapattr(file, 'write', total=response.length, disable=None) as counted:
            shutil.copyfileobj(response, counted)
        if response.length:
            raise HTTPException(f'the connection closed with {response.length} bytes to go')
