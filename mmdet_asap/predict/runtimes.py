"""Runs an exported file on ONNX Runtime, OpenVINO or torch. Each is imported on first use."""

import os
import sys
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ..errors import BuildError, InputError
from ..files import StrPath
from .metadata import INPUTS, Metadata, read_onnx_metadata, unloadable
from .openvino_bf16 import convert_layers

RUNTIMES = {'torch': '.pt2', 'onnxruntime': '.onnx', 'openvino': '.onnx'}

# ONNX Runtime reports its use unless this is set before its first import, which an export can make.
os.environ.setdefault('ORT_DISABLE_TELEMETRY', '1')


class Runtime(Protocol):
    name: str
    metadata: Metadata

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """The graph's outputs, in order, as new arrays. Threads may call this at the same time."""


def runtimes_for(path: StrPath) -> list[str]:
    """Returns the runtimes that take a file of this name."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in RUNTIMES.values():
        raise InputError(f'{path} ends in neither .pt2 nor .onnx. Give a name that does.')
    return [name for name, own in RUNTIMES.items() if own == suffix]


def installed_runtimes(path: StrPath) -> list[str]:
    return list(filter(find_spec, runtimes_for(path)))


def open_session(path: str, runtime: str | None, threads: int | None) -> Runtime:
    """Loads a file. With no `runtime` it takes the one that the file names, or else any."""
    choices = runtimes_for(path)
    metadata = None if 'torch' in choices else read_onnx_metadata(path)
    if runtime is None:
        choices.sort(
            key=lambda name: (not find_spec(name), name != (metadata and metadata.runtime))
        )
        runtime = choices[0]
    try:
        if metadata is None:
            from .pt2 import TorchSession

            return TorchSession(path)
        kind = OpenVINOSession if runtime == 'openvino' else ONNXRuntimeSession
        return kind(path, metadata, threads)
    except ImportError as error:
        raise BuildError(
            f'{path} needs {runtime} ({error}). Run `pip install {runtime}`.'
        ) from None


def sums_saturate() -> bool:
    """Tells whether this is an x86 CPU without VNNI, on which fast sums of bytes overflow.

    There the runtimes are told to compute in fp32, on an int8 file's rounded values.
    """
    path = Path('/proc/cpuinfo')
    flags = set(path.read_text().split()) if path.exists() else set()
    return 'sse2' in flags and not flags & {'avx512_vnni', 'avx_vnni'}


def stop_intel_telemetry() -> None:
    """OpenVINO and NNCF report their use from their import on, unless this package is missing."""
    sys.modules.setdefault('openvino_telemetry', None)  # type: ignore[arg-type]


class ONNXRuntimeSession:
    name = 'onnxruntime'

    def __init__(
        self, path: str, metadata: Metadata, threads: int | None, options: Any = None
    ) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # in case the program imported it before us
        options = options or onnxruntime.SessionOptions()
        if metadata.network == 'int8' and sums_saturate():
            options.add_session_config_entry('session.disable_quant_qdq', '1')
        options.intra_op_num_threads = threads or 0
        try:
            self.session = onnxruntime.InferenceSession(path, options, ['CPUExecutionProvider'])
        except Exception as error:  # Its errors have no base of their own.
            raise unloadable(path, 'onnxruntime', error) from error
        self.metadata = metadata

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return self.session.run(None, dict(zip(INPUTS, inputs, strict=False)))


_cores: dict[str, Any] = {}


def openvino_core() -> Any:
    """Returns the process's one OpenVINO core, which is never freed.

    On a CPU with AMX, each core in use installs a stack for signal handlers. Freeing two cores in
    the order of their making leaves a freed stack installed, and Ctrl-C then crashes the process.
    """
    stop_intel_telemetry()
    import openvino

    return _cores.get('core') or _cores.setdefault('core', openvino.Core())


class OpenVINOSession:
    name = 'openvino'

    def __init__(
        self, path: str, metadata: Metadata, threads: int | None, profile: bool = False
    ) -> None:
        core, self.metadata = openvino_core(), metadata
        has_bf16 = 'BF16' in core.get_property('CPU', 'OPTIMIZATION_CAPABILITIES')
        uses_bf16 = has_bf16 and metadata.network == 'bf16'
        settings = {
            # Where it can, it would run everything in bf16, which is too coarse for coordinates.
            'INFERENCE_PRECISION_HINT': 'dynamic' if uses_bf16 else 'f32',
            'INFERENCE_NUM_THREADS': threads or 0,
            'ENABLE_CPU_PINNING': False,
            'PERF_COUNT': profile,
        }
        if metadata.network == 'int8' and sums_saturate():
            settings['LP_TRANSFORMS_MODE'] = False
        try:
            model = core.read_model(path)
            if uses_bf16:
                convert_layers(model)
            self.request = core.compile_model(model, 'CPU', settings).create_infer_request()
        except RuntimeError as error:
            raise unloadable(path, 'openvino', error) from error
        self._lock = threading.Lock()

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        with self._lock:  # A request holds one call's inputs and outputs, and uses all the threads.
            return list(self.request.infer(list(inputs), share_outputs=False).values())
