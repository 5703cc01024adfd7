"""Names the faults of a data set that show only while it is read."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from mmdet_asap.errors import InputError


@contextmanager
def data_errors() -> Iterator[None]:
    """Turns a missing image or a damaged annotation file into one line."""
    try:
        yield
    except FileNotFoundError as error:
        # A data loader's worker puts its whole traceback in the message.
        cause = str(error).strip().splitlines()[-1]
        raise InputError(f'{cause}. Restore the file, or check --data-root.') from error
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f'An annotation file is not plain UTF-8 JSON ({error}). Save or download it again.'
        ) from error
