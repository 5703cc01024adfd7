"""What opening a checkpoint takes in any framework: torch's safe loader, and a strict fit."""

import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from mmdet_asap.errors import InputError
from mmdet_asap.files import verify_checksums

_COPY = 'Copy or download the .pth file again.'
# The ways in which torch's restricted loader names what it refuses.
_REFUSED = re.compile(r"GLOBAL (\S+)|Unsupported global: (.+)|but got <class '(.+?)'>")


class DamagedCheckpointError(InputError):
    """The file is cut or garbled, as opposed to whole but refused."""


def load_file(path: str, weights_only: bool = True, **options: Any) -> dict[str, Any]:
    try:
        # Spelt out: an environment variable can turn the default off.
        checkpoint = torch.load(path, weights_only=weights_only, **options)
    except PermissionError as error:
        raise InputError(f'Cannot read {path}: {error.strerror}. Check its owner.') from error
    except Exception as error:  # A damaged pickle can raise anything.
        check_sums(path)
        raise refusal(path, error) from error
    if not isinstance(checkpoint, dict) or not isinstance(
        checkpoint.get('state_dict', {}), Mapping
    ):
        raise InputError(f"{path} holds no state_dict. Give a checkpoint of a detector's weights.")
    return checkpoint


def check_sums(path: str) -> None:
    try:
        verify_checksums(path)
    except Exception as error:
        raise DamagedCheckpointError(f'Checkpoint {path} is damaged ({error}). {_COPY}') from error


def refusal(path: str, error: Exception) -> InputError:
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


def copy_weights(
    model: torch.nn.Module,
    stored: Mapping[str, Any],
    name: str,
    cure: str = 'Use the config that it was trained with.',
) -> None:
    """Refuses to leave any of the model's own weights in place."""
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
        raise InputError(f'Checkpoint {name} does not fit the model: {faults[0]}{more}. {cure}')
