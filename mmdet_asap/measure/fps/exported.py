"""`benchmark fps --exported`: a config's model beside its exported files, on each runtime."""

from argparse import Namespace
from pathlib import Path

import torch

import mmdet_asap
from mmdet_asap.errors import InputError
from mmdet_asap.export.scoring import load_for_scoring
from mmdet_asap.measure import configs
from mmdet_asap.measure.choices import choose
from mmdet_asap.measure.detectors import Served, load_pair
from mmdet_asap.measure.nms import peers
from mmdet_asap.measure.profiles import share_outside
from mmdet_asap.measure.report import Column, Report, Table, printable, progress
from mmdet_asap.measure.scoring import shares
from mmdet_asap.measure.subjects import COLUMNS, LAYERS, Inputs, measure
from mmdet_asap.predict.pictures import read_picture
from mmdet_asap.predict.runtimes import runtimes_for

_PROFILED = 2  # images
_PEERS = {'onnxruntime': 'ONNX Runtime', 'openvino': 'OpenVINO'}
_COLUMNS = (Column('model', 'Model'), *COLUMNS, Column('outside_layers', 'Outside %', 1))
_LEGEND = (
    'Each time is that of a Detector, and includes resizing. Speed-up is against stock, and Same % '
    "against the accelerated model. A file's Outside % is from its runtime's profiler, on "
    f'{_PROFILED} images.'
)


def run(inputs: Inputs, report: Report, args: Namespace) -> None:
    if inputs.device.type != 'cpu':
        raise InputError('Exported files run on the CPU. Give --device cpu.')
    (choice,) = choose(inputs, ['greedy_faster_rcnn.py'])
    stock, ours = load_pair(choice, inputs)
    report.protect([*ours.files(), *args.exported])
    subjects = [Served('stock', ours, stock.model), Served('accelerated', ours, ours.model)]
    if network := configs.option(choice.cfg, 'network'):
        packed = mmdet_asap.accelerate(ours.copy('').model, network=network)
        subjects.append(Served(f'network={network!r}', ours, packed))
    notes, outside, versions = configs.unmeasured(choice.cfg, 'fp16'), {}, peers.installed()
    for path, runtime in ((file, own) for file in args.exported for own in runtimes_for(file)):
        title = _PEERS.get(runtime, runtime)
        if not versions.get(title, True):
            notes.append(f'{title} is not installed.')
            continue
        name = printable(f'{Path(path).name}, {title}')
        progress(f'Loading and profiling {name}')
        file = load_for_scoring(
            path, runtime, torch.get_num_threads() if runtime in _PEERS else None
        )
        subjects.append(own := Served(name, ours, path, runtime=runtime))
        batches = [
            file.inputs([read_picture(own.path(i))]) for i in range(min(_PROFILED, own.images))
        ]
        outside[own] = share_outside(path, runtime, batches)
        report.environment |= {runtime: str(versions[title])} if runtime in _PEERS else {}

    def write() -> None:
        rows = []
        for own in subjects:
            row = dict(model=own.name, **own.row(subjects[0]))
            row |= shares(own.results, subjects[1].results)
            row['outside_layers'] = 100 * outside.get(own, 1 - own.mean(*LAYERS) / row['ms'])
            rows.append(row)
        report.put(Table('exported', 'Exported files', _COLUMNS, rows, [_LEGEND, *notes]))

    measure(subjects, inputs, report, write)
