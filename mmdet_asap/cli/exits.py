"""Ends a command with one line, for a user's mistake or a signal."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mmdet_asap.errors import ASAPError

_STACK = ('torch', 'mmengine', 'mmcv', 'mmdet', 'cv2', 'numpy', 'pkg_resources')
_FOR_REPORTS = ('matplotlib', 'pycocotools', 'rich', 'scipy')  # MMDetection brings them
_FILE_FAULTS = 'ENOENT ENOSPC EDQUOT EFBIG EROFS EACCES EISDIR ENOTDIR EEXIST ENAMETOOLONG EIO'


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Prints an error that the user can fix as one line, and exits. A bug keeps its traceback."""
    try:
        with _stoppable():
            yield
    except ASAPError as error:
        _fail(str(error))
    except BrokenPipeError:  # As in `| head`. Python would flush the pipe again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(141)
    except OSError as error:
        if errno.errorcode.get(error.errno or 0) not in _FILE_FAULTS.split():
            raise
        where = f' ({error.filename})' if error.filename else ''
        _fail(f'{error.strerror}{where}. Check the path, its permissions and the free space.')
    except ImportError as error:
        package = (error.name or '').partition('.')[0]
        if package in (*_FOR_REPORTS, 'PIL'):
            _fail(f'{error}. Run `pip install {" ".join(_FOR_REPORTS)}`.')
        if package not in _STACK:
            raise
        _fail(f'{error}. Run `mmdet-asap setup`, which builds or names what is missing.')


@contextmanager
def _stoppable() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP unwind as Ctrl-C does, and ends all three with one line."""
    pid, stopped = os.getpid(), False

    def stop(number: int, _: object) -> None:
        nonlocal stopped
        if os.getpid() != pid:  # A forked worker has nothing to clean up, and its pool is waiting.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        # Launchers signal both a process and its group. Only Ctrl-C may cut the clean-up short.
        if not stopped or number == signal.SIGINT:
            stopped = True
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch would report each lost worker.
            raise KeyboardInterrupt

    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                before[number] = signal.signal(number, stop)
    try:
        yield
    except (KeyboardInterrupt, Exception) as error:
        # Libraries wrap the interrupt, or fail anew over workers that the same signal ended.
        if not (stopped or isinstance(error, KeyboardInterrupt)):
            raise
        print('mmdet-asap: interrupted.', file=sys.stderr)
        sys.exit(130)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _fail(message: str) -> None:
    print('mmdet-asap: error:', ' '.join(message.splitlines()), file=sys.stderr)
    sys.exit(1)
