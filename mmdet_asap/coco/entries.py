"""Reads and writes COCO JSON, and checks the ids and boxes of annotations and results alike."""

import gzip
import json
import math
import os
import reprlib
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath, opener, replacing

Id = int | str

# Far beyond any image, and small enough that areas stay finite in fp32.
MAX_COORDINATE = 1e9
# Sound files have a few boxes that leave their image, and a few images with no detection.
NOTABLE_SHARE = 0.2


def read_json(path: StrPath, object_hook: Callable[[dict], Any] | None = None) -> Any:
    """The content of a JSON file, which is gzipped if its name ends in .gz."""
    file = os.path.expanduser(path)
    if os.path.exists(file) and not os.path.isfile(file):  # Some commands read it twice.
        raise InputError(f'{path} is not a regular file. Give a JSON file.')
    try:
        with opener(file)(file, 'rb') as stream:
            return json.load(stream, object_hook=object_hook)
    except (ValueError, RecursionError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(
            f'{path} is not valid JSON ({error}). Write it again in UTF-8, and end its name in .gz '
            'only if it is gzipped.'
        ) from None
    except OSError as error:
        raise InputError(f'Cannot read {path}: {error.strerror}. Check the path.') from None


def write_entries(path: StrPath, entries: Iterable[Any]) -> None:
    """Writes a JSON list with an entry on each line, gzipped if the name ends in .gz."""
    with replacing(path) as scratch, opener(path)(scratch, 'wt', encoding='utf-8') as stream:
        stream.write('[')
        for index, entry in enumerate(entries):
            stream.write((',\n' if index else '') + json.dumps(entry))
        stream.write(']\n')


class BadEntry(Exception):
    """What is wrong with an entry. `check_each` adds which entry, of which file."""


def check_each(
    path: StrPath, noun: str, entries: Any, take: Callable[[dict], None], key: str = 'id'
) -> None:
    """Gives each entry to `take`. An error names the entry by its place and its `key`."""
    if not isinstance(entries, list):
        raise InputError(f'{path} does not hold its {noun} entries in a list. Give a COCO file.')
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
    """Normalises an id. Tools disagree on the type, so 7, 7.0, "7" and "007" all give 7."""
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
    """Converts a value to a float, or to NaN if it is no number."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def overhangs(x: Any, y: Any, w: Any, h: Any, width: Any, height: Any) -> Any:
    """Whether a box ends over 10% past its image, or before it begins. Takes arrays too."""
    return (x + w > 1.1 * width) | (y + h > 1.1 * height) | (x + w < 0) | (y + h < 0)


def unknown_category(category: Id, known: Iterable[Id]) -> BadEntry:
    """Returns the error for an entry whose category is not listed."""
    return BadEntry(
        f'has the unknown category {category!r}. Use the ids that the annotations list under '
        f'"categories", {reprlib.repr(list(known))}, or list this one there too.'
    )
