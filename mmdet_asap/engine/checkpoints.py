"""Opens checkpoints without running code from them, and checks that they fit the model."""

import hashlib
import re
import shutil
import sys
import zipfile
from collections import OrderedDict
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
from mmdet_asap.errors import InputError
from mmdet_asap.files import make_folder, replacing, verify_checksums

_URLS = ('http://', 'https://')
_ALIASES = ('torchvision://', 'open-mmlab://', 'openmmlab://', 'mmcls://')
_COPY = 'Copy or download the .pth file again.'
# The ways in which torch's restricted loader names what it refuses.
_REFUSED = re.compile(r"GLOBAL (\S+)|Unsupported global: (.+)|but got <class '(.+?)'>")


class DamagedCheckpointError(InputError):
    """The file is cut or garbled, as opposed to whole but refused."""


def choose_checkpoint(cfg: mmengine.Config, given: str | None = None) -> str:
    """The local file to test: `given`, or else the config's `test_checkpoint`."""
    source = given or cfg.get('test_checkpoint')
    if not source:
        raise InputError(
            f'{Path(cfg.filename).name} names no test_checkpoint. '
            'Give a checkpoint after the config, or train one with `mmdet-asap train`.'
        )
    return fetch_checkpoint(source)


def fetch_checkpoint(source: str | Path) -> str:
    """A local file for a path, a URL or a zoo alias. A URL is downloaded once."""
    source = str(source)
    if source.startswith(_ALIASES):
        source = _resolve_alias(source)
    if source.startswith(_URLS):
        return _download(source)
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f'Checkpoint {source} is not a file. Give the path or URL of a .pth file.')
    return str(path)


def read_checkpoint(source: str | Path, map_location: Any = 'cpu') -> dict[str, Any]:
    """What a checkpoint holds. On torch 2.6 and later, only tensors and plain data are read."""
    path = fetch_checkpoint(source)
    _check_sums(path)
    return _load(path, map_location=map_location)


def peek_checkpoint(path: Path) -> dict[str, Any]:
    """As `read_checkpoint`, but a tensor's bytes are neither checked nor read until it is used."""
    return _load(str(path), map_location='cpu', mmap=zipfile.is_zipfile(path))


def _load(path: str, **options: Any) -> dict[str, Any]:
    allow_list.register()  # OneDL's mmengine takes some entries off the list whenever it loads.
    try:
        # Spelt out: an environment variable can turn the default off.
        checkpoint = torch.load(path, weights_only=allow_list.SUPPORTED, **options)
    except PermissionError as error:
        raise InputError(f'Cannot read {path}: {error.strerror}. Check its owner.') from error
    except Exception as error:  # A damaged pickle can raise anything.
        _check_sums(path)
        raise _refusal(path, error) from error
    if not isinstance(checkpoint, dict) or not isinstance(
        checkpoint.get('state_dict', {}), Mapping
    ):
        raise InputError(f"{path} holds no state_dict. Give a checkpoint of a detector's weights.")
    return checkpoint


def _check_sums(path: str) -> None:
    try:
        verify_checksums(path)
    except Exception as error:
        raise DamagedCheckpointError(f'Checkpoint {path} is damaged ({error}). {_COPY}') from error


def _refusal(path: str, error: Exception) -> InputError:
    cure = "Where it was trained, save its 'state_dict' alone, and use that file."
    if held := _REFUSED.search(str(error)):
        name = held[held.lastindex or 0]
        return InputError(f'Checkpoint {path} holds {name}, which could run code. {cure}')
    if zipfile.is_zipfile(path) and 'Unsupported operand' in str(error):
        return InputError(
            f"Checkpoint {path} was saved with a pickle_protocol that torch's safe loader cannot "
            f'read. {cure}'
        )
    return DamagedCheckpointError(
        f'{path} is not a torch checkpoint, or is damaged ({type(error).__name__}). {_COPY}'
    )


def load_weights(model: torch.nn.Module, source: str | Path) -> dict[str, Any]:
    """Loads a checkpoint that has every weight of `model`, and returns the checkpoint."""
    checkpoint = read_checkpoint(source)
    fit_weights(model, checkpoint, str(source))
    return checkpoint


def fit_weights(model: torch.nn.Module, checkpoint: Mapping[str, Any], name: str) -> None:
    """Copies the weights into `model`, and refuses to leave any of its own in place.

    Spare weights are fine: a Mask R-CNN's checkpoint serves its RPN.
    """
    model = unwrapped(model)
    stored = checkpoint.get('state_dict', checkpoint)
    state = OrderedDict((str(key).removeprefix('module.'), value) for key, value in stored.items())
    # Modules rename the keys of their old versions by this.
    vars(state)['_metadata'] = getattr(stored, '_metadata', None)
    try:
        missing = model.load_state_dict(state, strict=False).missing_keys
        faults = [f'{key} is missing' for key in missing if 'num_batches_tracked' not in key]
    except RuntimeError as error:
        faults = [line.strip().rstrip('.') for line in str(error).splitlines()[1:]] or [str(error)]
    if faults:
        more = f' (and {len(faults) - 1} more)' if len(faults) > 1 else ''
        raise InputError(
            f'Checkpoint {name} does not fit the model: {faults[0]}{more}. '
            'Use the config that it was trained with.'
        )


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
    """mmengine logs what follows 'load_from_' in a loader's name."""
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
    """Another tool may have cached a cut file, or a proxy's error page."""
    with suppress(DamagedCheckpointError):
        return path.is_file() and read_checkpoint(path) is not None
    return False


def _save(url: str, path: Path) -> None:
    """torch's downloader would keep a file whose connection broke, and would wait for ever."""
    with (
        urlopen(url, timeout=60) as response,
        replacing(path) as scratch,
        scratch.open('wb') as file,
    ):
        with tqdm.wrapattr(file, 'write', total=response.length, disable=None) as counted:
            shutil.copyfileobj(response, counted)
        if response.length:
            raise HTTPException(f'the connection closed with {response.length} bytes to go')
