"""A file for each runtime, named after its package. Each has a `Session(path, threads)`."""

from typing import Protocol

import numpy as np

from ..metadata import Metadata

RUNTIMES = {'torch': '.pt2', 'onnxruntime': '.onnx', 'openvino': '.onnx'}


class Runtime(Protocol):
    metadata: Metadata

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """The graph's outputs, in order. The next call may write over them."""
