"""The share of an exported graph's time outside the network, by each runtime's profiler."""

import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmdet_asap.export.writing import is_layer, scopes_of
from mmdet_asap.predict.metadata import OUTSIDE, read_onnx_metadata
from mmdet_asap.predict.pt2 import TorchSession, call
from mmdet_asap.predict.runtimes import ONNXRuntimeSession, OpenVINOSession

Batches = Sequence[Sequence[np.ndarray]]
Times = Iterator[tuple[bool, float]]  # whether a step is outside, and its time in any unit


def share_outside(path: str, runtime: str, batches: Batches) -> float:
    """From 0 to 1. Each batch runs twice, and the second run counts: a new size costs more."""
    profile = dict(torch=_torch, onnxruntime=_onnxruntime, openvino=_openvino)[runtime]
    times = list(profile(path, batches))
    return sum(spent for outside, spent in times if outside) / sum(spent for _, spent in times)


class _Timed(torch.fx.Interpreter):
    times: list[tuple[bool, float]]

    def run_node(self, node: torch.fx.Node) -> Any:
        start = time.perf_counter()
        result = super().run_node(node)
        if node.op.startswith('call'):
            self.times.append((not is_layer(scopes_of(node)), time.perf_counter() - start))
        return result


def _torch(path: str, batches: Batches) -> Times:
    interpreter = _Timed(TorchSession(path).module)
    for batch in batches:
        for _ in range(2):
            interpreter.times = []
            call(interpreter.run, batch)
        yield from interpreter.times


def _onnxruntime(path: str, batches: Batches) -> Times:
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, f'{folder}/profile'
        session = ONNXRuntimeSession(
            path, read_onnx_metadata(path), torch.get_num_threads(), options
        )
        for batch in batches:
            session.run(*batch), session.run(*batch)
        events = json.loads(Path(session.session.end_profiling()).read_bytes())
    run, end = 0, 0
    for event in sorted(events, key=lambda event: (event['ts'], -event['dur'])):
        run += event['name'] == 'model_run'
        # The nodes of a loop's body lie within the loop's own time.
        if event['cat'] == 'Node' and run % 2 == 0 and event['ts'] >= end:
            end = event['ts'] + event['dur']
            yield event['name'].startswith(OUTSIDE), event['dur']


def _openvino(path: str, batches: Batches) -> Times:
    # Its counters are means over all runs.
    session = OpenVINOSession(path, read_onnx_metadata(path), torch.get_num_threads(), profile=True)
    for batch in batches:
        session.run(*batch), session.run(*batch)
    for node in session.request.profiling_info:
        yield node.node_name.startswith(OUTSIDE), node.real_time.total_seconds()
