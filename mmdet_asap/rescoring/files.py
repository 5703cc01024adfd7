"""JSON lists, plain or gzipped: read without holding them, written whole or not at all."""

import gzip
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from mmdet_asap.coco.entries import reading
from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath, replacing

_CHUNK = 1 << 20
_MAX_ENTRY_CHARACTERS = 1 << 26

_SEPARATOR = re.compile(r'[ \t\r\n]*([,\]])[ \t\r\n]*')


def _read_past_spaces(stream: IO[str], text: str) -> str:
    while not text.strip() and (text := stream.read(_CHUNK)):
        pass
    return text.lstrip()


def read_entries(path: StrPath) -> Iterator[Any]:
    """Yield the entries of a JSON list. As objects, COCO train's detections would fill 6 GB."""
    decode = json.JSONDecoder().raw_decode
    with reading(path) as stream:
        text = _read_past_spaces(stream, '')
        if not text.startswith('['):
            raise InputError(
                f'{path} is not a JSON list. Give a COCO results file: '
                '[{"image_id": ..., "category_id": ..., "bbox": [x, y, w, h], "score": ...}, ...]. '
                'Where predictions were exported as a data set, that is its "annotations".'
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
