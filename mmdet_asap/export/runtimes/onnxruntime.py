"""An .onnx file on ONNX Runtime."""

from typing import Any

import numpy as np
import onnxruntime

from ..metadata import INPUTS, KEY, Metadata, unloadable

onnxruntime.disable_telemetry_events()  # in case the program imported it before us


class Session:
    def __init__(self, path: str, threads: int | None, options: Any = None) -> None:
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
