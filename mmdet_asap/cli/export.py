"""`mmdet-asap export`: writes a detector as one file, and compares that file with the model."""

import argparse
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mmdet_asap.cli.run_flags import add_cfg_options, parse_options
from mmdet_asap.errors import InputError
from mmdet_asap.files import check_output, refuse_foreign

if TYPE_CHECKING:
    from mmengine import Config

    from mmdet_asap.export.exporter import Exporter
    from mmdet_asap.measure.subjects import Subject

_COMPARED = {'fp32': 3, 'bf16': 20, 'int8': 20}  # pictures, by default
_CALIBRATED = 64
_MATCHED_MARGIN = 5  # percent
_LARGEST_SIDE = 8192


class _Pictures(NamedTuple):
    compared: list[str]
    origin: str  # of those, in words
    truth: Any  # their labels, if they are the test set's
    calibrated: list[str]


def main(argv: Sequence[str]) -> None:
    args = _parse(argv)

    from mmdet_asap.engine.checkpoints import choose_checkpoint
    from mmdet_asap.engine.config_errors import config_errors
    from mmdet_asap.engine.configs import input_files, load_config
    from mmdet_asap.export.writing import prefer_runtime
    from mmdet_asap.measure.configs import option
    from mmdet_asap.measure.exported import build_exporter, compare
    from mmdet_asap.measure.report import progress
    from mmdet_asap.predict.metadata import KEY, brief
    from mmdet_asap.predict.pictures import read_picture
    from mmdet_asap.predict.runtimes import installed_runtimes, runtimes_for

    args.is_onnx = 'torch' not in runtimes_for(args.out)
    options, splits = parse_options(args.cfg_options), ['test'] if args.data_root else []
    cfg = load_config(args.config, options=options, data_root=args.data_root, splits=splits)
    with config_errors(cfg):
        args.network = args.network or option(cfg, 'network') or 'fp32'
        exporter = build_exporter(cfg, args.size, args.exact_nms)
        exporter.check_format(args.out, args.network)
        pictures = _choose_pictures(cfg, args)
    source, files = choose_checkpoint(cfg, args.checkpoint), pictures.compared + pictures.calibrated
    check_output(args.out, [*input_files(cfg), source, *files])
    refuse_foreign(args.out, re.escape(KEY), 'from `mmdet-asap export`')
    for file in files:  # A bad one should not cost a whole trace.
        read_picture(file)
    exporter.load_weights(source)
    calibration = f', and calibrating it on {len(pictures.calibrated)} images'
    progress('Tracing and checking the detector' + calibration * bool(pictures.calibrated))
    with exporter.writing(args.out, args.network, pictures.calibrated or pictures.compared) as new:
        progress(f'Comparing the file with the model on {pictures.origin}')
        runtimes, fault = installed_runtimes(new), None
        runtimes = ['openvino'] if args.network == 'bf16' and 'openvino' in runtimes else runtimes
        try:
            model, *results = compare(exporter, new, runtimes, pictures.compared, pictures.truth)
        except (InputError, RuntimeError) as error:
            if 'openvino' not in runtimes:
                raise
            fault, runtimes = brief(error.__cause__ or error), ['onnxruntime']
            model, *results = compare(exporter, new, runtimes, pictures.compared, pictures.truth)
    print(f'Saved {args.out} ({os.path.getsize(args.out) / 1e6:.1f} MB, {args.network}).')
    print(*_notes(exporter, args), *_summary(model, results, args.network), sep='\n')
    if fault:
        print(f'OpenVINO cannot run it ({fault}).')
    if fault or len(results) > 1:
        prefer_runtime(args.out, name := _best_runtime(model, results))
        print(f'Detector will run it on {name}, where that is installed.')


def _best_runtime(model: 'Subject', files: list['Subject']) -> str:
    """The fastest, unless its detections match the model's clearly less than another's do."""
    matched = {file: file.row(model).get('matched', 100) for file in files}
    sound = [file for file in files if matched[file] >= max(matched.values()) - _MATCHED_MARGIN]
    return min(sound, key=lambda file: file.mean('ms')).name


def _choose_pictures(cfg: 'Config', args: argparse.Namespace) -> _Pictures:
    from mmdet_asap.demo import data_root
    from mmdet_asap.engine.configs import check_data
    from mmdet_asap.measure.images import build_dataset, ground_truth
    from mmdet_asap.measure.pictures import pictures_in

    count, calibrates = (
        args.compare or _COMPARED[args.network],
        args.is_onnx and args.network == 'int8',
    )
    own = [str(file) for file in pictures_in(Path(args.images))] if args.images else []
    files, origin, truth = own, f'pictures of {args.images}', None
    if args.data_root or not own:
        try:
            check_data(cfg, 'test')
        except InputError:
            if args.data_root:
                raise
            if calibrates:
                raise InputError(
                    'An .onnx file in int8 is calibrated on pictures like those that it will see. '
                    'Give --images.'
                ) from None
            files = [str(file) for file in pictures_in(Path(data_root(), 'val2017'))]
            origin = "the demo's scenes, for want of --images"
        else:
            dataset, origin = build_dataset(cfg, None), 'the test set'
            files = [dataset.get_data_info(index)['img_path'] for index in range(len(dataset))]
            truth = ground_truth(cfg, dataset, min(count, len(files)))
    if not calibrates:
        return _Pictures(files[:count], origin, truth, [])
    if not own or files is own:  # One set serves both, and no picture does if there are two.
        count = min(count, len(files) // 2) or 1
        own = files[count:] or files
    taken = min(len(own), _CALIBRATED)  # evenly, as a folder may be in the order of a video
    return _Pictures(
        files[:count], origin, truth, [own[i * len(own) // taken] for i in range(taken)]
    )


def _notes(exporter: 'Exporter', args: argparse.Namespace) -> Iterator[str]:
    import torch

    from mmdet_asap.layers import why_not_precision

    size, proposals = exporter.metadata.resize.size, exporter.graph.heads.proposals
    batch = 'one image' if exporter.metadata.batch_size else 'any batch'
    if size:
        why = '' if args.size else ', the one size that the test pipeline gives'
        yield f'Its graph takes {batch} at {size[0]} x {size[1]}{why}.'
    else:
        yield f'Its graph takes {batch} at any size.'
    if args.is_onnx and proposals and any(table.gamma for table in proposals.tables):
        yield 'In ONNX, ASAP-NMS is a loop, and slower than exact NMS. --exact-nms gives that.'
    if not args.is_onnx or args.network == 'bf16':
        if shortfall := why_not_precision(args.network, torch.device('cpu')):
            yield f'Here {shortfall}. Score the file on a CPU that has {args.network}.'


def _summary(model: 'Subject', files: list['Subject'], network: str) -> Iterator[str]:
    from mmdet_asap.measure.scoring import METRICS

    def figures(row: dict[str, Any]) -> str:
        scores = [key for key in ('ap', 'mask_ap') if key in row and network != 'fp32']
        return ', '.join([f'{row["ms"]:,.1f} ms', *(f'{METRICS[k]} {row[k]:.1f}' for k in scores)])

    images = f'{len(model.results)} image' + 's' * (len(model.results) > 1)
    yield f'The accelerated model in fp32, on {images}: {figures(model.row())}.'
    for file in files:
        yield f'The file on {file.name}: {figures(row := file.row(model))}.'
        if 'matched' not in row:
            yield '  Neither it nor the model finds anything in these images.'
            continue
        same = f", and {row['agreement']:.1f}% are the model's but for rounding" * (
            network == 'fp32'
        )
        yield f'  {row["matched"]:.1f}% of the detections match by label and IoU{same}.'
        if network != 'fp32' and file.truth and ('ap' in row or 'mask_ap' in row):
            metric, loss, margin = file.truth.loss(file.results, model.results)
            yield f'  {network} moves the {METRICS[metric]} by {-loss:+.1f} +/- {margin:.1f} here.'
        if network == 'bf16' and file.name == 'onnxruntime':
            yield '  It runs in fp32 there. bf16 needs OpenVINO.'


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog='mmdet-asap export', description='Write a detector as one .pt2 or .onnx file.'
    )
    path: Any = os.path.expanduser
    add = parser.add_argument
    add('config', help='a config file, or the name of a shipped one')
    add('checkpoint', nargs='?', help="a path or URL (default: the config's test_checkpoint)")
    add('--out', required=True, metavar='FILE', type=path, help='a name ending in .pt2 or .onnx')
    add('--size', nargs=2, type=int, metavar=('H', 'W'), help='fit every image into this one size')
    add('--exact-nms', action='store_true', help="give the RPN greedy NMS, whatever the config's")
    add('--network', choices=list(_COMPARED), help="the layers' precision (default: the config's)")
    add('--images', metavar='DIR', type=path, help='calibrate and compare on these pictures')
    add('--data-root', metavar='DIR', help='compare on the test set at this data_root')
    add(
        '--compare',
        metavar='N',
        type=int,
        help='pictures to compare on (default: 3, or 20 with a lower precision)',
    )
    add_cfg_options(parser)
    args = parser.parse_intermixed_args(argv)
    if args.size and not all(0 < side <= _LARGEST_SIDE for side in args.size):
        parser.error(f'--size takes two numbers from 1 to {_LARGEST_SIDE}')
    if args.compare is not None and args.compare < 1:
        parser.error('--compare takes 1 or more')
    args.size = args.size and tuple(args.size)
    return args
