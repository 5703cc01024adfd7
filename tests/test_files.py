import errno
import os
from pathlib import Path

import pytest
import torch

from mmdet_asap.errors import InputError
from mmdet_asap.files import check_output, is_input, make_folder, refuse_foreign, replacing
from tests.runs import full_disk


@pytest.fixture(autouse=True)
def old(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv('HOME', str(tmp_path))
    Path('old').write_text('old')


@pytest.mark.parametrize(
    'spelling',
    ['old', 'old/', './/old/.', 'missing/../old', '~/old', 'soft', 'hard', 'deep/../old'],
)
def test_an_input_is_known_however_it_is_spelt(spelling):
    Path('soft').symlink_to('old')
    os.link('old', 'hard')
    Path('a/b').mkdir(parents=True)
    Path('deep').symlink_to('a/b')
    for out, source in [(spelling, 'old'), ('old', spelling)]:
        with pytest.raises(InputError, match='is also an input'):
            check_output(out, [None, 'absent', source])
    assert not is_input(spelling, ['a', 'absent'])


def test_a_file_is_replaced_through_its_link_and_keeps_its_permissions():
    Path('old').chmod(0o640)
    Path('soft').symlink_to('old')
    with replacing('~/soft') as scratch:
        scratch.write_text('new')
        assert Path('old').read_text() == 'old'
    assert (Path('old').read_text(), Path('old').stat().st_mode & 0o777) == ('new', 0o640)
    assert sorted(os.listdir()) == ['old', 'soft']


def test_a_full_disk_is_named_and_loses_nothing():
    with (
        pytest.raises(InputError, match='Cannot write old.*Make room') as error,
        full_disk(1 << 20),
    ):
        with replacing('old') as scratch, scratch.open('wb') as file:
            torch.save(torch.ones(1 << 20), file)
    assert error.value.__cause__.errno == errno.EFBIG
    assert (os.listdir(), Path('old').read_text()) == (['old'], 'old')


def test_only_a_marked_or_empty_file_may_be_replaced():
    Path('empty').touch()
    Path('ours').write_bytes(b'\x89 made\nby us')
    for path in 'absent', 'empty', '~/ours':
        refuse_foreign(path, 'made.by us', 'a report')
    with pytest.raises(InputError, match='~/old is not a report, so it stays'):
        refuse_foreign('~/old', 'made.by us', 'a report')


@pytest.mark.parametrize('path', ['.', 'old/inside', 'x' * 300 + '/a'])
def test_an_unusable_output_is_named(path):
    with pytest.raises(InputError, match='Cannot write') as error:
        check_output(path)
    assert isinstance(error.value.__cause__, OSError)


@pytest.mark.skipif(os.geteuid() == 0, reason='root may write anything')
def test_write_protection_is_respected():
    Path('old').chmod(0o444)
    Path('shut').mkdir(0o555)
    with pytest.raises(InputError, match='write-protected'), replacing('old'):
        pass
    with pytest.raises(InputError, match='Permission denied.*--work-dir'):
        make_folder('shut', '--work-dir')
