"""`mmdet-asap export`: writes a detector as one file, and compares that file with the model."""

import argparse
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmdet_asap.cli.run_flags import add_cfg_options, parse_options
from mmdet_asap.errors import InputError
from mmdet_asap.files import check_output, refuse_foreign, replacing

if TYPE_CHECKING:
    from mmengine import Config

    from mmdet_asap.export.graph import Graph
    from mmdet_asap.measure.exported import Comparison
    from mmdet_asap.predict.metadata import Metadata

_PICTURES = 3
_LARGEST_SIDE = 8192


def main(argv: Sequence[str]) -> None:
    args = _parse(argv)

    import mmcv

    from mmdet_asap.engine.checkpoints import choose_checkpoint, load_weights
    from mmdet_asap.engine.config_errors import config_errors
    from mmdet_asap.engine.configs import input_files, load_config
    from mmdet_asap.export import writing
    from mmdet_asap.export.configs import class_names, describe, resize_rule
    from mmdet_asap.measure.exported import compare
    from mmdet_asap.measure.report import progress
    from mmdet_asap.predict.exported import runtimes_for
    from mmdet_asap.predict.metadata import KEY

    runtimes_for(args.out)
    options, splits = parse_options(args.cfg_options), ['test'] if args.data_root else []
    cfg = load_config(args.config, options=options, data_root=args.data_root, splits=splits)
    with config_errors(cfg):
        graph = build_graph(cfg, args.exact_nms)
        rule = resize_rule(cfg, graph.model.data_preprocessor.pad_size_divisor, args.size)
        writing.check_format(graph, Path(args.out).suffix.lower())
        files, origin = _picture_files(cfg, args)
    source = choose_checkpoint(cfg, args.checkpoint)
    check_output(args.out, [*input_files(cfg), source, *files])
    refuse_foreign(args.out, re.escape(KEY), 'from `mmdet-asap export`')
    pictures = [mmcv.imread(file) for file in files]
    for file, picture in zip(files, pictures, strict=True):
        if picture is None:
            raise InputError(f'Cannot read the image {file}. Replace or remove it.')
    classes = class_names(cfg, load_weights(graph.model, source), graph.heads.classes)
    metadata = describe(graph, rule, classes)
    with replacing(args.out) as scratch:
        try:
            progress('Tracing the detector')
            detector = _write_and_check(graph, metadata, scratch, pictures[0])
        except InputError:
            if not rule.size:
                raise
            # Some layers, such as Swin's, turn the batch size into a constant as they are traced.
            progress('Tracing it again, for one image at a time')
            metadata = replace(metadata, batch_size=1)
            detector = _write_and_check(graph, metadata, scratch, pictures[0])
        progress(f'Comparing the file with the model on {origin}')
        result = compare(graph.model, detector, pictures)
    print(f'Saved {args.out} ({os.path.getsize(args.out) / 1e6:.1f} MB).')
    print(*_notes(cfg, graph, metadata, args), *_summary(result, len(pictures)), sep='\n')


def _write_and_check(graph: 'Graph', metadata: 'Metadata', path: Path, picture: Any) -> Any:
    """Writes the file and loads it. Raises InputError if its results differ from the model's."""
    from mmdet_asap.export import writing
    from mmdet_asap.measure.exported import find_difference
    from mmdet_asap.predict.exported import open_file

    writing.write(writing.trace(graph, metadata), graph, metadata, path)
    detector = open_file(path)
    if difference := find_difference(graph.model, detector, picture):
        hint = 'Check that no layer is random or reads a tensor as a Python number'
        if not metadata.resize.size:
            hint = f'If the layers depend on the size, give {writing.size_advice(metadata.resize)}'
        raise InputError(f'The file was not saved, as {difference}. {hint}.')
    return detector


def build_graph(cfg: 'Config', exact_nms: bool) -> 'Graph':
    """Builds the config's detector as an exportable graph. It loads no weights."""
    import torch
    from mmengine.registry import init_default_scope

    import mmdet_asap
    from mmdet_asap.export.graph import Graph
    from mmdet_asap.measure import configs, detectors

    init_default_scope(cfg.get('default_scope') or 'mmdet')
    cfg = configs.without(cfg, 'network')
    cfg = configs.with_exact_nms(cfg) if exact_nms else cfg
    return Graph(mmdet_asap.accelerate(detectors.build(cfg, {}, torch.device('cpu'))))


def _picture_files(cfg: 'Config', args: argparse.Namespace) -> tuple[list[str], str]:
    """The pictures to compare on, and where they come from, in words."""
    from mmdet_asap.demo import data_root
    from mmdet_asap.engine.configs import check_data
    from mmdet_asap.measure.images import build_dataset
    from mmdet_asap.measure.pictures import pictures_in

    folder, origin = args.images, f'pictures of {args.images}'
    if not folder:
        try:
            check_data(cfg, 'test')
        except InputError:
            folder, origin = Path(data_root(), 'val2017'), "the demo's scenes, for want of --images"
        else:
            dataset = build_dataset(cfg, None)
            indices = range(min(len(dataset), _PICTURES))
            return [dataset.get_data_info(index)['img_path'] for index in indices], 'the test set'
    return [str(file) for file in pictures_in(Path(folder))[:_PICTURES]], origin


def _notes(
    cfg: 'Config', graph: 'Graph', metadata: 'Metadata', args: argparse.Namespace
) -> Iterator[str]:
    from mmdet_asap.measure.configs import option

    size, proposals = metadata.resize.size, graph.heads.proposals
    if size:
        why = '' if args.size else ', the one size that the test pipeline gives'
        batch = 'one image' if metadata.batch_size else 'any batch'
        yield f'Its graph takes {batch} at {size[0]} x {size[1]}{why}.'
    else:
        yield 'Its graph takes any batch and image size.'
    if network := option(cfg, 'network'):
        yield f'It leaves out network={network!r}: its layers are fp32, and the runtime folds them.'
    if args.out.lower().endswith('.onnx') and proposals and any(t.gamma for t in proposals.tables):
        yield 'In ONNX, ASAP-NMS is a loop, and slower than exact NMS. --exact-nms gives that.'


def _summary(result: 'Comparison', pictures: int) -> Iterator[str]:
    if result.detections:
        yield (
            f"{result.same} of {result.detections} detections are the model's but for rounding. "
            f'{result.matched} match by label and IoU.'
        )
    else:
        yield 'Neither the file nor the model finds anything in these images.'
    model, file = result.model_ms / pictures, result.file_ms / pictures
    yield f'The accelerated model takes {model:,.1f} ms an image, and the file {file:,.1f} ms.'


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
    source = parser.add_mutually_exclusive_group().add_argument
    source('--images', metavar='DIR', type=path, help='compare on these, and not on the test set')
    source('--data-root', metavar='DIR', help="replaces the test set's data_root")
    add_cfg_options(parser)
    args = parser.parse_intermixed_args(argv)
    if args.size and not all(0 < side <= _LARGEST_SIDE for side in args.size):
        parser.error(f'--size takes two numbers from 1 to {_LARGEST_SIDE}')
    args.size = args.size and tuple(args.size)
    return args
