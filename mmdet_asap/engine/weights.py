"""Opens a checkpoint of any framework with torch's safe loader, and copies all its weights."""

import pickle
import textwrap
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from mmdet_asap.errors import InputError
from mmdet_asap.files import verify_checksums

_COPY = 'Copy or download the .pth file again.'


class UnsafeObjectError(Exception):
    """A pickle asks for something that could run code. The argument names it."""


class DamagedCheckpointError(InputError):
    """The file is cut or garbled, as opposed to whole but refused."""


def load_file(
    path: str, map_location: Any = 'cpu', weights_only: bool = True, lazy: bool = False
) -> dict[str, Any]:
    """torch.load, with the file's checksums verified, and one line for each way in which it fails.

    With `lazy`, a tensor's bytes are neither checked nor read until it is used.
    """
    if not lazy:
        _verify(path)
    mmap = lazy and zipfile.is_zipfile(path)
    try:
        # Spelt out: an environment variable can turn the default off.
        checkpoint = torch.load(path, map_location, weights_only=weights_only, mmap=mmap)
    except PermissionError as error:
        raise InputError(f'Cannot read {path}: {error.strerror}. Check its owner.') from error
    except Exception as error:  # A damaged pickle can raise anything.
        _verify(path)
        raise load_error(path, error) from error
    if not isinstance(checkpoint, dict) or not isinstance(
        checkpoint.get('state_dict', {}), Mapping
    ):
        raise InputError(f"{path} holds no state_dict. Give a checkpoint of a detector's weights.")
    return checkpoint


def _verify(path: str) -> None:
    try:
        verify_checksums(path)
    except Exception as error:
        raise DamagedCheckpointError(f'Checkpoint {path} is damaged ({error}). {_COPY}') from error


def load_error(path: str, error: Exception) -> InputError:
    """Returns the error to show when torch's safe loader fails on a file with good checksums."""
    hint = "Where it was trained, save its 'state_dict' alone, and use that file."
    unsafe: Any = error.args if isinstance(error, UnsafeObjectError) else ()
    if isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(path):
        try:
            unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        except (pickle.UnpicklingError, AttributeError):  # The function came with torch 2.6.
            return InputError(
                f"Checkpoint {path} has a pickle_protocol or an object that torch's safe loader "
                f'cannot read. {hint}'
            )
    if unsafe:
        return InputError(f'Checkpoint {path} holds {unsafe[0]}, which could run code. {hint}')
    cause = textwrap.shorten(str(error.__context__ or error), 80) or type(error).__name__
    return DamagedCheckpointError(
        f'{path} is not a torch checkpoint, is damaged, or holds an object that could run code '
        f'({cause}). {_COPY}'
    )


def copy_weights(
    model: torch.nn.Module,
    stored: Mapping[str, Any],
    name: str,
    hint: str = 'Use the config that it was trained with.',
) -> None:
    """Loads `stored` into `model`, and refuses it if a weight is missing or has another shape."""
    state = OrderedDict((str(key).removeprefix('module.'), value) for key, value in stored.items())
    # Modules rename the keys of their old versions by this.
    vars(state)['_metadata'] = getattr(stored, '_metadata', None)
    try:
        missing = model.load_state_dict(state, strict=False).missing_keys
        faults = [f'{key} is missing' for key in missing if 'num_batches_tracked' not in key]
    except RuntimeError as error:
        faults = [textwrap.shorten(str(error), 300).rstrip('.')]
    if faults:
        more = f' (and {len(faults) - 1} more)' if len(faults) > 1 else ''
        raise InputError(f'Checkpoint {name} does not fit the model: {faults[0]}{more}. {hint}')
