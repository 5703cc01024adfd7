"""`Detector`: one call from pictures to detections."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from ..files import StrPath
from .exported import open_file
from .found import Found


class Detector:
    """An exported file. Call it on a BGR picture, or on a list of them, from any thread.

    Args:
        runtime: 'torch' for a .pt2. For an .onnx, 'onnxruntime', the default, or 'openvino'.
        threads: for an .onnx. The default is the runtime's. A .pt2 uses torch's threads.
    """

    def __init__(
        self, source: StrPath, *, runtime: str | None = None, threads: int | None = None
    ) -> None:
        self.backend = open_file(source, runtime, threads)
        self.classes, self.final_score_thr = self.backend.classes, self.backend.final_score_thr

    @overload
    def __call__(self, pictures: np.ndarray) -> Found: ...
    @overload
    def __call__(self, pictures: Sequence[np.ndarray]) -> list[Found]: ...
    def __call__(self, pictures: Any) -> Any:
        if isinstance(pictures, list | tuple):
            return self.backend(pictures)
        return self.backend([pictures])[0]
