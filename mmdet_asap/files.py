"""Writing files without loss: a user's file is never replaced, and a write is whole or absent."""

import errno
import gzip
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mmdet_asap.errors import InputError

StrPath = str | os.PathLike[str]


def cache_folder() -> Path:
    """The folder for compiled ops and generated files. It may not exist yet."""
    default = Path(os.environ.get('XDG_CACHE_HOME') or '~/.cache', 'mmdet_asap')
    return Path(os.environ.get('MMDET_ASAP_CACHE') or default).expanduser().absolute()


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
    if is_input(path, inputs):
        raise InputError(f'The output {path} is also an input. Choose another path.')
    target = _resolved(path)
    make_folder(target.parent)
    if os.path.exists(target) and not os.path.isfile(target):
        cause = OSError(errno.EINVAL, 'it is not a regular file')
    elif os.path.exists(target) and not os.access(target, os.W_OK):
        cause = OSError(errno.EACCES, 'it is write-protected')
    else:
        return target
    raise _write_error(cause, path) from cause


def refuse_foreign(path: StrPath, mark: str, kind: str) -> None:
    """Stops a command whose output would replace a file that the command did not write.

    Args:
        mark: a regular expression that the command's files match, those of earlier releases too,
            and that a hand-written file would not.
        kind: what such a file is, as in 'a report of `mmdet-asap kernels`'.
    """
    target = _resolved(path)
    if not os.path.isfile(target) or not os.path.getsize(target):
        return
    with suppress(gzip.BadGzipFile, EOFError, zlib.error), opener(path)(target, 'rb') as file:
        if re.search(mark.encode(), file.read(), re.DOTALL):
            return
    raise InputError(f'{path} is not {kind}, so it stays. Move it, or write elsewhere.')


def is_input(path: StrPath, inputs: Iterable[StrPath | None]) -> bool:
    """Whether `path` is one of `inputs`, however either is spelt or linked."""
    files = _inodes(path)
    return bool(files) and any(other and files & _inodes(other) for other in inputs)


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
        raise _write_error(cause, path) from cause


@contextmanager
def scratch_folder(parent: StrPath) -> Iterator[Path]:
    """A hidden folder in `parent` that lasts for the block."""
    with tempfile.TemporaryDirectory('', '.mmdet_asap-', parent, ignore_cleanup_errors=True) as own:
        yield Path(own)


def opener(path: StrPath) -> Any:
    """The function that opens a file of this name: `gzip.open` for a .gz, or else `open`."""
    return gzip.open if os.fspath(path).lower().endswith('.gz') else open


def verify_checksums(path: StrPath) -> None:
    """Reads a file of torch.save against its checksums, which torch stores but never checks.

    A damaged archive can raise anything.
    """
    if not zipfile.is_zipfile(path):  # The format before torch 1.6 has none.
        return
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            with archive.open(entry) as stream:
                while entry.CRC and stream.read(1 << 22):  # torch can be told to write 0.
                    pass


def _resolved(path: StrPath) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _inodes(path: StrPath) -> set[tuple[int, int]]:
    """The files that `path` may mean: libraries differ on `~`, and on `..` after a link."""
    found = set()
    for spelling in (path, os.path.expanduser(path)):
        for meaning in (spelling, os.path.abspath(spelling)):
            with suppress(OSError):
                status = os.stat(os.path.realpath(meaning))
                found.add((status.st_dev, status.st_ino))
    return found


def _write_error(error: OSError, path: StrPath) -> InputError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    hint = 'Make room, or choose another path' if full else 'Choose another path'
    return InputError(f'Cannot write {path}: {error.strerror or error}. {hint}.')
