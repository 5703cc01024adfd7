"""JSON files, plain or gzipped: read without holding a long list, written whole or not at all."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath, replacing

_CHUNK = 1 << 20
_MAX_ENTRY_CHARACTERS = 1 << 26

_SEPARATOR = re.compile(r'[ \t\r\n]*([,\]])[ \t\r\n]*')


@contextmanager
def _reading(path: StrPath) -> Iterator[IO[str]]:
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f'{path} is not a regular file. Give a JSON file, plain or gzipped.')
    try:
        with open(path, 'rb') as raw:
            opener: Any = gzip.open if raw.read(2) == b'\x1f\x8b' else open
        with opener(path, 'rt', encoding='utf-8-sig') as stream:
            yield stream
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it as JSON in UTF-8.') from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f'{path} is a damaged gzip file ({error}). Write it again.') from None
    except OSError as error:
        raise InputError(f'Cannot read {path}: {error.strerror}. Check the path.') from None


def _without_outlines(entry: dict) -> dict:
    entry.pop('segmentation', None)
    return entry


def read_without_masks(path: StrPath) -> Any:
    """Parse a file, dropping each mask as it is read: they are most of an annotation file."""
    with _reading(path) as stream:
        try:
            return json.load(stream, object_hook=_without_outlines)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f'{path} is not valid JSON ({error}). Write it again.') from None


def _read_past_spaces(stream: IO[str], text: str) -> str:
    while not text.strip() and (text := stream.read(_CHUNK)):
        pass
    return text.lstrip()


def read_entries(path: StrPath) -> Iterator[Any]:
    """Yield the entries of a JSON list. As objects, COCO train's detections would fill 6 GB."""
    decode = json.JSONDecoder().raw_decode
    with _reading(path) as stream:
        text = _read_past_spaces(stream, '')
        if not text.startswith('['):
            raise InputError(
                f'{path} is not a JSON list. Give a COCO results file: '
                '[{"image_id": ..., "category_id": ..., "bbox": [x, y, w, h], "score": ...}, ...].'
            )
        text = _read_past_spaces(stream, text[1:])
        closed = text.startswith(']')
        position, count = int(closed), 0
        while not closed:
            try:
                entry, end = decode(text, position)
                separator = _SEPARATOR.match(text, end)
            except (ValueError, RecursionError):
                separator = None
            if separator:
                yield entry
                position, count, closed = separator.end(), count + 1, separator[1] == ']'
                continue
            # Either the chunk ends inside this entry, or the entry is broken.
            text = text[position:]
            more = len(text) < _MAX_ENTRY_CHARACTERS and stream.read(max(_CHUNK, len(text)))
            if not more:
                raise InputError(
                    f'{path}: entry {count} is cut short, too long or not valid JSON, at '
                    f'{text[:60]!r}. Write the file again.'
                )
            text, position = (text + more).lstrip(), 0
        if _read_past_spaces(stream, text[position:]):
            raise InputError(f'{path} goes on after its list ends. Join the lists into one.')


def write_entries(path: StrPath, entries: Iterable[Any]) -> None:
    """Write a JSON list, gzipped if the name ends in .gz."""
    opener: Any = gzip.open if os.fspath(path).endswith('.gz') else open
    with replacing(path) as scratch, opener(scratch, 'wt', encoding='utf-8') as stream:
        stream.write('[')
        for index, entry in enumerate(entries):
            stream.write((',\n' if index else '') + json.dumps(entry))
        stream.write(']\n')
