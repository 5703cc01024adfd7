"""A file for each runtime, named after its package. Each has a `Session(path, threads)`."""

import os
from typing import Protocol

import numpy as np

from ..metadata import Metadata

RUNTIMES = {'torch': '.pt2', 'onnxruntime': '.onnx', 'openvino': '.onnx'}

# ONNX Runtime reports its use unless this is set before its first import, which an export can make.
os.environ.setdefault('ORT_DISABLE_TELEMETRY', '1')


class Runtime(Protocol):
    metadata: Metadata

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """The graph's outputs, in order, as new arrays. Threads may call this at the same time."""
