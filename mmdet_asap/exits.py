"""Ends a command with one line, for a user's mistake or a signal."""

import errno
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mmdet_asap.errors import ASAPError, chain

_STACK = ('torch', 'mmengine', 'mmcv', 'mmdet', 'cv2', 'pkg_resources')
_FOR_TABLES = ('matplotlib', 'pycocotools', 'rich', 'scipy')  # MMDetection brings them
_FILE_FAULTS = 'ENOSPC EDQUOT EFBIG EROFS EACCES EISDIR ENOTDIR EEXIST ENAMETOOLONG EIO'.split()


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Ends the process with one line, for whatever a user can cure."""
    try:
        with _stoppable():
            yield
    except ASAPError as error:
        _fail(str(error))
    except BrokenPipeError:  # As in `| head`. Python would flush the pipe again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(141)
    except OSError as error:
        if errno.errorcode.get(error.errno or 0) not in _FILE_FAULTS:
            raise
        where = f' ({error.filename})' if error.filename else ''
        _fail(f'{error.strerror}{where}. Check the path, its permissions and the free space.')
    except ImportError as error:
        package = (error.name or '').partition('.')[0]
        if package in _FOR_TABLES:
            _fail(f'{error}. Run `pip install {" ".join(_FOR_TABLES)}`.')
        if package not in _STACK:
            raise
        _fail(f'{error}. Run `mmdet-asap setup`, which builds or names what is missing.')


@contextmanager
def _stoppable() -> Iterator[None]:
    """A scheduler's stop or a closed terminal unwinds as Ctrl-C does, and all end in one line."""
    pid = os.getpid()
    received: list[float] = []

    def stop(number: int, _: object) -> None:
        if os.getpid() != pid:  # A forked worker has nothing to clean up, and its pool is waiting.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if received and time.monotonic() < received[0] + 5:
            return  # Launchers signal both a process and its group. Let the clean-up finish.
        received.append(time.monotonic())
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler reports each lost worker.
        raise KeyboardInterrupt

    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    for number in numbers:
        signal.signal(number, stop)
    try:
        yield
    except (KeyboardInterrupt, Exception) as error:
        # Libraries wrap the interrupt, or fail anew over workers that the same signal ended.
        if not received and not any(isinstance(e, KeyboardInterrupt) for e in chain(error)):
            raise
        print('mmdet-asap: interrupted.', file=sys.stderr)
        sys.exit(130)
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _fail(message: str) -> None:
    print('mmdet-asap: error:', ' '.join(message.splitlines()), file=sys.stderr)
    sys.exit(1)
