"""What annotation files and results files share: JSON text, and entries with ids and boxes."""

import gzip
import math
import os
import reprlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath

Id = int | str

# Far beyond any image, and small enough that areas stay finite in fp32.
MAX_COORDINATE = 1e9


@contextmanager
def reading(path: StrPath) -> Iterator[IO[str]]:
    """The text of a file, plain or gzipped."""
    file = os.path.expanduser(path)
    if os.path.exists(file) and not os.path.isfile(file):
        raise InputError(f'{path} is not a regular file. Give a JSON file, plain or gzipped.')
    try:
        with open(file, 'rb') as raw:
            opener: Any = gzip.open if raw.read(2) == b'\x1f\x8b' else open
        with opener(file, 'rt', encoding='utf-8-sig') as stream:
            yield stream
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it as JSON in UTF-8.') from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f'{path} is a damaged gzip file ({error}). Write it again.') from None
    except OSError as error:
        raise InputError(f'Cannot read {path}: {error.strerror}. Check the path.') from None


class BadEntry(Exception):
    """What is wrong with an entry. `check_each` adds which entry, of which file."""


def check_each(
    path: StrPath, noun: str, entries: Iterable[Any], take: Callable[[dict], None], key: str = 'id'
) -> None:
    """Gives each entry to `take`. An error names the entry by its place and its `key`."""
    for index, entry in enumerate(entries):
        try:
            if not isinstance(entry, dict):
                raise BadEntry(f'is {reprlib.repr(entry)}. Each must be a JSON object.')
            take(entry)
        except (KeyError, BadEntry) as error:
            problem = f'has no {error}. Add it.' if isinstance(error, KeyError) else error
            known = isinstance(entry, dict) and key in entry
            name = f' ({key} {reprlib.repr(entry[key])})' if known else ''
            raise InputError(f'{path}: {noun} {index}{name} {problem}') from None


def read_id(value: Any) -> Id:
    """7, 7.0, "7" and "007" are one id: tools disagree on the type."""
    if type(value) is int:
        return value
    if isinstance(value, str):
        return int(value) if value.removeprefix('-').isdecimal() and len(value) < 100 else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    raise BadEntry(f'has the id {reprlib.repr(value)}. Use whole numbers or strings.')


def read_box(value: Any) -> list[float]:
    try:
        x, y, w, h = box = list(map(float, value))
        if isinstance(value, list) and abs(x) + abs(y) + abs(w) + abs(h) < MAX_COORDINATE:
            return box
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadEntry(f'has the bbox {reprlib.repr(value)}. Give four finite numbers: x, y, w, h.')


def read_number(value: Any) -> float:
    """NaN for what is no number."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def overhangs(x: Any, y: Any, w: Any, h: Any, width: Any, height: Any) -> Any:
    """Whether boxes leave their image by more than a careless hand would. Takes arrays too."""
    return (x + w > 1.1 * width) | (y + h > 1.1 * height) | (x + w < 0) | (y + h < 0)


def unknown_category(category: Id, known: Iterable[Id]) -> BadEntry:
    """The fault of an entry whose category is not listed."""
    ids = sorted(key for key in known if isinstance(key, int))
    cure = 'Use the ids that the annotations list under "categories".'
    if ids and category in (ids[0] - 1, ids[-1] + 1):
        cure = f'The ids run from {ids[0]} to {ids[-1]}, so labels may be shifted by one. {cure}'
    return BadEntry(f'has the unknown category {category!r}. {cure}')
