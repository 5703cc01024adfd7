import gzip
import json
import os

import pytest

from mmdet_asap.coco.entries import read_json, write_entries
from mmdet_asap.errors import InputError

ENTRIES = [{'score': index / 7, 'note': 'é' * index} for index in range(3)]


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16'])
def test_a_file_reads_as_windows_saves_it_plain_or_gzipped(tmp_path, encoding):
    data = json.dumps(ENTRIES, indent=4, ensure_ascii=False).replace('\n', '\r\n').encode(encoding)
    (tmp_path / 'a.json').write_bytes(data)
    (tmp_path / 'a.json.gz').write_bytes(gzip.compress(data))
    assert read_json(tmp_path / 'a.json') == read_json(tmp_path / 'a.json.gz') == ENTRIES


@pytest.mark.parametrize(
    ('name', 'data'),
    [
        ('a.json', b''),
        ('a.json', b'[{"a": 1}, {"a"'),
        ('a.json', '["é"]'.encode('cp1252')),
        ('a.json', gzip.compress(b'[]', mtime=0)),
        ('a.json.gz', b'[]'),
        ('a.json.gz', gzip.compress(b'[{"a": 1}]', mtime=0)[:-9]),
    ],
)
def test_a_broken_file_is_refused(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match='not valid JSON.*UTF-8.*gzipped'):
        read_json(tmp_path / name)


def test_a_pipe_is_refused_since_it_cannot_be_read_twice(tmp_path):
    os.mkfifo(tmp_path / 'pipe')
    with pytest.raises(InputError, match='not a regular file'):
        read_json(tmp_path / 'pipe')


def test_a_failed_write_keeps_the_old_file(tmp_path):
    def entries():
        yield {}
        raise KeyboardInterrupt

    (tmp_path / 'out.json').write_text('old')
    with pytest.raises(KeyboardInterrupt):
        write_entries(tmp_path / 'out.json', entries())
    assert [path.read_text() for path in tmp_path.iterdir()] == ['old']


def test_a_gzipped_output_stores_its_own_name(tmp_path):
    write_entries(tmp_path / 'out.json.gz', [])
    assert (tmp_path / 'out.json.gz').read_bytes()[10:].startswith(b'out.json\0')
