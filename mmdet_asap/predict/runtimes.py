"""Runs an exported file on ONNX Runtime, OpenVINO or torch. Each is imported on first use."""

import os
import sys
import threading
from typing import Any, Protocol

import numpy as np

from .metadata import INPUTS, KEY, Metadata, unloadable, verify_onnx_checksum

RUNTIMES = {'torch': '.pt2', 'onnxruntime': '.onnx', 'openvino': '.onnx'}

# ONNX Runtime reports its use unless this is set before its first import, which an export can make.
os.environ.setdefault('ORT_DISABLE_TELEMETRY', '1')


class Runtime(Protocol):
    metadata: Metadata

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """The graph's outputs, in order, as new arrays. Threads may call this at the same time."""


def open_session(path: str, runtime: str, threads: int | None) -> Runtime:
    if runtime == 'torch':
        from .pt2 import TorchSession

        return TorchSession(path)
    verify_onnx_checksum(path)
    return (OpenVINOSession if runtime == 'openvino' else ONNXRuntimeSession)(path, threads)


class ONNXRuntimeSession:
    def __init__(self, path: str, threads: int | None, options: Any = None) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # in case the program imported it before us
        options = options or onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        try:
            self.session = onnxruntime.InferenceSession(path, options, ['CPUExecutionProvider'])
        except Exception as error:  # Its errors have no base of their own.
            raise unloadable(path, 'onnxruntime', error) from error
        text = self.session.get_modelmeta().custom_metadata_map.get(KEY)
        self.metadata = Metadata.from_json(text, path)

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return self.session.run(None, dict(zip(INPUTS, inputs, strict=False)))


_cores: dict[str, Any] = {}


def openvino_core() -> Any:
    """Returns the process's one OpenVINO core, which is never freed.

    On a CPU with AMX, each core in use installs a stack for signal handlers. Freeing two cores in
    the order of their making leaves a freed stack installed, and Ctrl-C then crashes the process.
    """
    # OpenVINO reports its use as it is imported, unless it finds this package missing.
    sys.modules.setdefault('openvino_telemetry', None)  # type: ignore[arg-type]
    import openvino

    return _cores.get('core') or _cores.setdefault('core', openvino.Core())


class OpenVINOSession:
    def __init__(self, path: str, threads: int | None, profile: bool = False) -> None:
        core = openvino_core()
        try:
            model = core.read_model(path)
        except RuntimeError as error:
            raise unloadable(path, 'openvino', error) from error
        place = ['framework', KEY]
        text = model.get_rt_info(place).astype(str) if model.has_rt_info(place) else None
        self.metadata = Metadata.from_json(text, path)
        settings = {
            # Where it can, it would use bf16, which is too coarse for coordinates.
            'INFERENCE_PRECISION_HINT': 'f32',
            'INFERENCE_NUM_THREADS': threads or 0,
            'ENABLE_CPU_PINNING': False,
            'PERF_COUNT': profile,
        }
        self.request = core.compile_model(model, 'CPU', settings).create_infer_request()
        self._lock = threading.Lock()

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        with self._lock:  # A request holds one call's inputs and outputs, and uses all the threads.
            return list(self.request.infer(list(inputs), share_outputs=False).values())
