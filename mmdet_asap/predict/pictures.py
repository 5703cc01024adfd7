"""Finds and reads picture files and videos."""

import os
from collections.abc import Callable, Iterator, Set
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..files import StrPath

OnError = Callable[[InputError], None] | None  # takes what cannot be read. None: it is raised.

# With those that OpenCV cannot read, so that they are named and not passed over.
PICTURES = set(
    '.avif .bmp .gif .heic .heif .jfif .jp2 .jpe .jpeg .jpg .jxl .pbm .pgm .png .pnm .ppm .tif '
    '.tiff .webp'.split()
)
VIDEOS = set('.3gp .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv'.split())
DRAWN_MARK = '.mmdet_asap-drawn'  # a file in each folder of drawings, which are no inputs
_MOST_BYTES = 2**31 - 1  # that OpenCV decodes


def report(error: InputError, on_error: OnError) -> None:
    if on_error is None:
        raise error
    on_error(error)


def pictures_in(
    folder: StrPath, on_error: OnError = None, endings: Set[str] = PICTURES
) -> list[Path]:
    """The pictures under a folder, in order, without hidden ones and our own drawings."""

    def unreadable(error: OSError) -> None:
        report(_unreadable(error.filename, error.strerror), on_error)

    # Links are followed, unless one leads to a folder above it.
    files, above = [], {os.fspath(folder): {os.path.realpath(folder)}}
    for parent, folders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        ancestors = above.pop(parent)
        for name in list(folders):
            target = os.path.realpath(path := os.path.join(parent, name))
            is_drawn = os.path.exists(os.path.join(path, DRAWN_MARK))
            if name.startswith('.') or is_drawn or target in ancestors:
                folders.remove(name)
            else:
                above[path] = {*ancestors, target}
        files += [Path(parent, name) for name in names if not name.startswith('.')]
    return sorted(file for file in files if file.suffix.lower() in endings)


def read_picture(path: StrPath) -> np.ndarray:
    """Returns a file's picture upright, in 8-bit BGR, as MMDetection's pipelines read it."""
    import cv2

    path = _regular_file(path)
    if os.path.getsize(path) > _MOST_BYTES:
        raise InputError(f'{path} is past the limit of 2 GiB. Cut it into parts.')
    try:
        # imread would fill up a file that is cut short, and crash on a name that is not UTF-8.
        content = np.fromfile(path, np.uint8)
        picture = cv2.imdecode(content, cv2.IMREAD_COLOR) if content.size else None
    except OSError as error:
        raise _unreadable(path, error.strerror) from error
    except cv2.error as error:  # It checks the size in the header, before it decodes.
        raise InputError(
            f'{path} is too large for the memory, or past the limit of 2^30 pixels or 2^20 a side. '
            'Cut it into parts.'
        ) from error
    if picture is None:
        raise InputError(
            f'{path} is damaged, or in a format that OpenCV cannot read. Save it as a JPEG or PNG.'
        )
    return picture


def is_video(path: StrPath) -> bool:
    return Path(path).suffix.lower() in VIDEOS and not os.path.isdir(os.path.expanduser(path))


class Video:
    """A video file. Iterating gives its frames upright, in BGR."""

    def __init__(self, path: StrPath) -> None:
        import cv2

        self.path = _regular_file(path)
        self.capture = cv2.VideoCapture(video_path(self.path))
        self.capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        self.rate = self.capture.get(cv2.CAP_PROP_FPS)
        self.count = max(int(self.capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)  # 0: not stated

    def __iter__(self) -> Iterator[np.ndarray]:
        import cv2

        done, seconds = 0, 0.0
        while (frame := self.capture.read()[1]) is not None:
            done, seconds = done + 1, self.capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            yield frame
        self.capture.release()
        if not done:
            raise InputError(
                f'{self.path} is damaged, or in a format that OpenCV cannot read. Save it as H.264.'
            )
        # Some formats only give a duration, from which a varying rate gives too many frames.
        if max(done, seconds * self.rate + 1) < 0.9 * self.count:
            raise InputError(
                f'{self.path} ends after {done} of its {self.count} frames. Copy or save it again.'
            )


def video_path(path: StrPath) -> str:
    """A path as OpenCV's video classes need it. They crash on one that is not UTF-8."""
    whole = os.path.abspath(path)  # FFmpeg would read a name such as 'take:1.mp4' as a URL.
    try:
        whole.encode()
    except UnicodeEncodeError:
        raise InputError(f'OpenCV cannot open {whole!r}, as it is not UTF-8. Rename it.') from None
    return whole


def _regular_file(path: StrPath) -> str:
    path = os.path.expanduser(path)
    if not os.path.isfile(path):
        raise _unreadable(path, 'It is not a file' if os.path.exists(path) else 'No such file')
    if not os.access(path, os.R_OK):
        raise _unreadable(path, 'Permission denied')
    return path


def _unreadable(path: StrPath, cause: str | None) -> InputError:
    return InputError(f'Cannot read {path}: {cause}. Check the path and its permissions.')
