"""Files that lose nothing: no input is hit, a write is whole or absent, and damage is noticed."""

import errno
import fcntl
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mmdet_asap.errors import InputError

StrPath = str | os.PathLike[str]

_SCRATCH = '.mmdet_asap-'
# The file that proves a scratch folder ours. It is locked for as long as the folder is in use.
_MARK = '.made-by-mmdet_asap'


def is_input(path: StrPath, inputs: Iterable[StrPath | None]) -> bool:
    """Whether `path` is one of `inputs`, however either is spelt or linked."""
    files = _identities(path)
    return bool(files) and any(other and files & _identities(other) for other in inputs)


def refuse_to_overwrite(out: StrPath, inputs: Iterable[StrPath | None]) -> None:
    if is_input(out, inputs):
        raise InputError(f'The output {out} is also an input. Choose another path.')


def refuse_foreign(path: Path, mark: str, kind: str) -> None:
    """For a common name in a folder that may be the user's own. Our files hold `mark`."""
    path = path.expanduser()
    if path.is_file() and os.access(path, os.R_OK) and mark.encode() not in path.read_bytes():
        raise InputError(f'{path} is not {kind}. Give another --work-dir.')


def _identities(path: StrPath) -> set[tuple[int, int]]:
    """What `path` may mean: libraries differ on `~`, and on `..` after a link."""
    found = set()
    for spelling in (path, os.path.expanduser(path)):
        for meaning in (spelling, os.path.abspath(spelling)):
            with suppress(OSError):
                status = os.stat(os.path.realpath(meaning))
                found.add((status.st_dev, status.st_ino))
    return found


def verify_checksums(path: StrPath) -> None:
    """torch stores checksums but never reads them. A damaged archive can raise anything."""
    if not zipfile.is_zipfile(path):  # The format before torch 1.6 has none.
        return
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            with archive.open(entry) as stream:
                while entry.CRC and stream.read(1 << 22):  # torch can be told to write 0.
                    pass


def make_folder(path: StrPath, flag: str = 'path') -> Path:
    """Makes the folder, proves it writable, and returns it with `~` expanded.

    `flag` is what the user must change if that fails, such as '--work-dir'.
    """
    folder = Path(os.path.expanduser(path))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = 'it is not a folder' if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f'Cannot write to {folder} ({cause}). Give another {flag}.') from error
    return folder


def check_output(path: StrPath, inputs: Iterable[StrPath | None] = ()) -> Path:
    """Proves, before long work, that a file can be written. Makes its folder, and resolves it."""
    refuse_to_overwrite(path, inputs)
    target = Path(os.path.realpath(os.path.expanduser(path)))
    make_folder(target.parent)
    if os.path.exists(target) and not os.path.isfile(target):
        cause = OSError(errno.EINVAL, 'it is not a regular file')
    elif os.path.exists(target) and not os.access(target, os.W_OK):
        cause = OSError(errno.EACCES, 'it is write-protected')
    else:
        return target
    raise InputError(_write_fault(cause, path)) from cause


def _write_fault(error: OSError, path: StrPath) -> str:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    cure = 'Make room, or choose another path' if full else 'Choose another path'
    return f'Cannot write {path}: {error.strerror or error}. {cure}.'


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` if the block succeeds.

    A failed write is an InputError, caused by the OSError. Give torch.save an open file: with a
    path, it hides the OSError.
    """
    target = check_output(path)
    try:
        with scratch_folder(target.parent) as folder:
            # It has the final name, which gzip stores and from which libraries take the format.
            scratch = folder / Path(os.path.abspath(path)).name
            yield scratch
            with scratch.open('rb') as written:
                os.fsync(written.fileno())
            with suppress(OSError):  # The file is new, or its file system has no permissions.
                shutil.copymode(target, scratch)
            os.replace(scratch, target)
    except (OSError, RuntimeError) as error:
        # After a failed write, torch.save fails again as it closes the archive.
        cause = error.__context__ if type(error) is RuntimeError else error
        if not isinstance(cause, OSError):
            raise
        raise InputError(_write_fault(cause, path)) from cause


@contextmanager
def scratch_folder(parent: StrPath) -> Iterator[Path]:
    """A hidden folder in `parent` that lasts for the block. Clears those of killed runs."""
    for leftover in Path(parent).glob(f'{_SCRATCH}*'):
        with suppress(OSError), (leftover / _MARK).open('r+b') as mark:
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if mark.read(1):
                shutil.rmtree(leftover)
    folder = Path(parent, _SCRATCH + os.urandom(8).hex())
    try:
        folder.mkdir()
        with (folder / _MARK).open('wb', buffering=0) as mark:
            # An empty mark is never cleared: its owner has yet to lock it, or cannot lock here.
            with suppress(OSError):
                fcntl.flock(mark, fcntl.LOCK_EX)
                mark.write(b'\n')
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
