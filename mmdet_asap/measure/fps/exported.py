"""`benchmark fps --exported`: a config's model beside its exported files, on each runtime."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import mmcv
import numpy as np
import torch

import mmdet_asap
from mmdet_asap.errors import InputError
from mmdet_asap.export.scoring import load_for_scoring
from mmdet_asap.measure import configs, detectors
from mmdet_asap.measure.choices import choose
from mmdet_asap.measure.exported import rows_of
from mmdet_asap.measure.fps.compare import agreement_with
from mmdet_asap.measure.fps.table import Schedule, measure
from mmdet_asap.measure.inputs import Inputs
from mmdet_asap.measure.nms import peers
from mmdet_asap.measure.profiles import share_outside
from mmdet_asap.measure.report import Column, Report, Table, printable, progress
from mmdet_asap.measure.timed import LAYERS, TimedDetector
from mmdet_asap.measure.timed_mmdet import timed
from mmdet_asap.measure.timing import Call, finite, speed_up
from mmdet_asap.predict.exported import ExportedDetector, runtimes_for

_PROFILED = 2  # images
_PEERS = {'onnxruntime': 'ONNX Runtime', 'openvino': 'OpenVINO'}
_COLUMNS = (
    Column('model', 'Model'),
    Column('fps', 'FPS'),
    Column('ms', 'ms'),
    Column('speed_up', 'Speed-up', 2),
    Column('speed_up_margin', '+/-', 2),
    Column('ap', 'mAP', 2),
    Column('agreement', 'Same %', 1),
    Column('outside_layers', 'Outside %', 1),
)
_LEGEND = (
    'Each time starts from the resized image. Speed-up is against stock, and Same % against the '
    f"accelerated model. A file's Outside % is from its runtime's profiler, on {_PROFILED} images."
)


@torch.no_grad()
def run(inputs: Inputs, report: Report, schedule: Schedule, files: Sequence[str]) -> None:
    if inputs.device.type != 'cpu':
        raise InputError('Exported files run on the CPU. Give --device cpu.')
    (choice,) = choose(inputs, ['greedy_faster_rcnn.py'])
    stock, ours = detectors.load_pair(choice, inputs)
    report.protect([*detectors.files_read(choice, stock.dataset), *files])
    stock.name, ours.name = 'stock', 'accelerated'
    models = [timed(stock, inputs.device), timed(ours, inputs.device)]
    if network := configs.option(choice.cfg, 'network'):
        packed = ours.copy(f'network={network!r}')
        mmdet_asap.accelerate(packed.model, network=network)
        models.append(timed(packed, inputs.device))
    notes = configs.unmeasured(choice.cfg, 'fp16')
    shares, versions = {}, peers.installed()

    def picture(index: int) -> np.ndarray:
        return mmcv.imread(stock.dataset.get_data_info(index)['img_path'])

    for path in files:
        for runtime in runtimes_for(path):
            if runtime in _PEERS and not versions[_PEERS[runtime]]:
                notes.append(f'{_PEERS[runtime]} is not installed.')
                continue
            name = printable(f'{Path(path).name}, {_PEERS.get(runtime, runtime)}')
            progress(f'Loading and profiling {name}')
            threads = torch.get_num_threads() if runtime in _PEERS else None
            detector = load_for_scoring(path, runtime, threads)
            call = partial(_call, detector, picture)
            models.append(
                TimedDetector(name, stock.images, inputs.device, call, rows_of, [], models[0].truth)
            )
            batches = [detector.inputs([picture(i)]) for i in range(min(_PROFILED, stock.images))]
            shares[models[-1]] = share_outside(path, runtime, batches)
            if runtime in _PEERS:
                report.environment[runtime] = str(versions[_PEERS[runtime]])

    def write() -> None:
        rows = [_row(model, models[0], models[1], shares.get(model)) for model in models]
        report.put(Table('exported', 'Exported files', _COLUMNS, rows, [_LEGEND, *notes]))

    measure(models, report, schedule, write)


def _call(detector: ExportedDetector, picture: Any, index: int) -> Call:
    original = picture(index)
    inputs = detector.inputs([original])
    return lambda: detector.found(detector.runtime.run(*inputs), 0, original.shape[:2])


def _row(
    model: TimedDetector, stock: TimedDetector, ours: TimedDetector, share: float | None
) -> dict[str, Any]:
    ms = model.mean('ms')
    share = 1 - model.mean(*LAYERS) / ms if share is None else share
    row = dict(model=model.name, fps=1000 / ms, ms=ms, outside_layers=100 * share)
    if model.truth:
        row.update(model.truth.average_precision(model.detections))
    if model is not stock:
        ratio, noise = speed_up(stock.series('ms'), model.series('ms'))
        row.update(speed_up=ratio, speed_up_margin=finite(noise))
    return row if model is ours else {**row, **agreement_with(model, ours)}
