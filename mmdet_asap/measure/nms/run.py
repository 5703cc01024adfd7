"""`benchmark nms`: races each case, and writes a table and a plot for each part."""

from argparse import Namespace

from mmdet_asap.files import make_folder
from mmdet_asap.measure import configs, detectors, plots
from mmdet_asap.measure.choices import choose
from mmdet_asap.measure.nms import dense_heads, generated, peers, real_boxes, stages, tiles  # noqa: F401
from mmdet_asap.measure.nms.bench import PARTS, Bench
from mmdet_asap.measure.nms.recording import record, remove_stale
from mmdet_asap.measure.report import Column, Report, Table, progress
from mmdet_asap.measure.subjects import Inputs

_DEFAULTS = ('greedy_rpn_15_anchors.py', 'greedy_faster_rcnn.py', 'retinanet.py')
_WITH_PEERS = {'pooling', 'boxes', 'kept', 'classes', 'ops', 'scattered'}
_COLUMNS = (
    Column('case', 'Case'),
    Column('candidates', 'Candidates'),
    Column('method', 'Method'),
    Column('ms', 'ms'),
    Column('spread_ms', '+/-'),
    Column('speed_up', 'Speed-up'),
    Column('over_floor', 'Over floor'),
    Column('growth', 'Growth', 1),
    Column('agreement', 'Same %', 1),
)
_LEGEND = (
    "Speed-up and Same % are against each case's first method. +/- is half the range of the "
    'rounds. The floor is one amax over the logits, or for masks the zeroing of the output.'
)


def run(inputs: Inputs, report: Report, args: Namespace) -> None:
    recordings, notes = [], []
    if any(PARTS[name].needs for name in args.parts):
        folder = report.folder / 'recordings'
        for choice in choose(inputs, _DEFAULTS):
            detectors.refuse_two_scales(choice)
            stock, ours = detectors.load_pair(choice, inputs)
            report.protect(ours.files())
            recordings.append(record(stock, ours.model, make_folder(folder, '--work-dir')))
            notes += [
                f'{choice.name}: {n}' for n in configs.unmeasured(choice.cfg, 'fp16', 'network')
            ]
        remove_stale(folder, recordings)
        report.environment['images'] = str(min(len(own.images) for own in recordings))
    elif inputs.configs or inputs.checkpoints or inputs.data_root or inputs.image_folder:
        report.protect([*inputs.configs, *inputs.checkpoints])
        notes.append('These parts use no config, checkpoint or image.')
    versions = {} if args.no_peers or _WITH_PEERS.isdisjoint(args.parts) else peers.installed()
    report.environment |= {name: own or 'does not import' for name, own in versions.items()}
    if versions and not versions['OpenVINO']:
        progress('`pip install openvino onnx onnxruntime lsnms` adds those peers.')
    present = list(filter(versions.get, versions))
    bench = Bench(
        recordings,
        present,
        args.gamma,
        sorted(args.sizes),
        sorted(args.classes),
        inputs.device,
        notes,
    )
    for name in dict.fromkeys(args.parts):
        _run_part(name, bench, inputs.rounds, report)


def _run_part(name: str, bench: Bench, rounds: int, report: Report) -> None:
    cases, title, needs, axis = PARTS[name]
    table = Table(name, title, _COLUMNS)
    try:
        for case in cases(bench):
            progress(f'{name}: {case.name}')
            smaller = {
                r['method']: r['ms'] for r in table.rows if r['case'] == case.facts.get('enlarges')
            }
            for row in case.rows(rounds, bench.device):
                if row['method'] in smaller:
                    row['growth'] = row['ms'] / smaller[row['method']]
                table.rows.append(row)
            report.put(table)
    finally:
        if table.rows:
            report.plot(
                name, plots.time_curves(table.rows, *axis) if axis else plots.time_bars(table.rows)
            )
    table.notes = [_LEGEND if table.rows else f'Left out: this part needs {needs}.', *bench.notes]
    bench.notes.clear()  # Each is said once.
    report.put(table)
