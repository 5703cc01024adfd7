"""A picture, a folder, a video or any iterable of pictures, as frames that are read ahead."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from .pictures import OnError, Video, is_video, pictures_in, read_picture, report


class Frame(NamedTuple):
    name: str | int  # a file's path, or else the picture's place in its video or iterable
    picture: np.ndarray


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def read_ahead(source: Any, on_error: OnError = None) -> Iterator[Frame]:
    """Yields a source's frames in order. A thread reads the next file while the caller works."""
    if is_path(source):
        source = _open(os.path.expanduser(source), on_error)
    elif isinstance(source, np.ndarray) and source.ndim != 4:
        source = [source]
    elif not isinstance(source, Iterable):
        raise InputError(f'Got a {type(source).__name__}: give a path, or an iterable of pictures.')
    frames = _frames(source)
    # A user's generator stays in its thread, and may reuse one array for all its pictures.
    for frame in _prefetched(frames) if isinstance(source, list | tuple | Video) else frames:
        if isinstance(frame, InputError):
            report(frame, on_error)
        else:
            yield frame


def _open(path: str, on_error: OnError) -> Iterable[Any]:
    if os.path.isdir(path):
        return pictures_in(path, on_error)
    return Video(path) if is_video(path) else [path]


def _frames(source: Iterable[Any]) -> Iterator[Frame | InputError]:
    try:
        for place, item in enumerate(source):
            try:
                yield Frame(str(item), read_picture(item)) if is_path(item) else Frame(place, item)
            except InputError as error:
                yield error
    except InputError as error:  # of a video that breaks off
        yield error


def _prefetched(items: Iterator[Any]) -> Iterator[Any]:
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item
