"""A whole detector in one file. Writing one needs MMDetection, and `load` does not."""

from ..files import StrPath
from ..predict.detector import Detector
from ..predict.found import Found
from ..predict.runtimes import runtimes_for

__all__ = ['Found', 'load']


def load(path: StrPath, runtime: str | None = None, threads: int | None = None) -> Detector:
    """Opens a file of `mmdet-asap export`, as `Detector` does, but takes no other source."""
    runtimes_for(path)
    return Detector(path, runtime=runtime, threads=threads)
