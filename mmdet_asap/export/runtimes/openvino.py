"""An .onnx file on OpenVINO."""

import sys
import threading

import numpy as np

from ..metadata import KEY, Metadata, unloadable

# OpenVINO reports its use as it is imported, unless it finds this package missing.
sys.modules.setdefault('openvino_telemetry', None)  # type: ignore[arg-type]
import openvino  # noqa: E402


class Session:
    def __init__(self, path: str, threads: int | None, profile: bool = False) -> None:
        core = openvino.Core()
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
