"""`mmdet-asap benchmark`: speed and accuracy against stock, on the user's model and machine."""

import argparse
import importlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from mmdet_asap.cli.measuring import add_data_flags, add_flag, measuring, ranged
from mmdet_asap.errors import InputError
from mmdet_asap.stack import packages

_COMMANDS = {
    'fps': 'FPS, mAP and time per stage of several configs, or of one step by step',
    'sweep': "time and accuracy of one config's proposals, over gamma and proposals kept",
    'nms': 'each op and stage against stock, and against other libraries',
}
_NMS_PARTS = ('proposals', 'detections', 'boxes', 'kept', 'classes', 'ops', 'threads', 'scattered')
_PARTS = (*_NMS_PARTS, 'heads', 'pooling', 'masks', 'growth', 'tiles')
_PLOTS = {'fps': ('stages', 'map'), 'sweep': ('gamma', 'pairs')}  # Those of `nms` are its parts.


def main(argv: Sequence[str]) -> None:
    command, args = _parse(argv)

    packages.require_frameworks(['torch'])

    from mmdet_asap.measure.hosts import host_of

    args.host = _other_host(args, map(host_of, args.configs))
    module = (
        'hosts.base'
        if args.host
        else 'fps.exported'
        if vars(args).get('exported')
        else f'{command}.run'
    )
    with measuring(command, args, _PLOTS.get(command) or args.parts) as (inputs, report):
        importlib.import_module(f'mmdet_asap.measure.{module}').run(inputs, report, args)


def _other_host(args: argparse.Namespace, hosts: Iterable[str | None]) -> str | None:
    """The framework of the command's detector, if that is not MMDetection."""
    for name, host in zip(args.configs, hosts, strict=True):
        if host and not vars(args).get('compare'):
            raise InputError(f'{name} is a model of {host}. Use `benchmark fps --compare` for it.')
        if host:
            return host
    if vars(args).get('annotations'):
        raise InputError(
            '--annotations is for Detectron2 and torchvision. Name the file in the config, as '
            'test_dataloader.dataset.ann_file.'
        )
    return None


def _parse(argv: Sequence[str]) -> tuple[str, argparse.Namespace]:
    chooser = argparse.ArgumentParser(
        prog='mmdet-asap benchmark',
        usage='%(prog)s COMMAND ...',
        description='commands:\n' + '\n'.join(f'  {k:<7}{v}' for k, v in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    chooser.add_argument('command', choices=_COMMANDS, metavar='COMMAND', help='each takes --help')
    command = chooser.parse_args(argv[:1]).command
    parser = argparse.ArgumentParser(
        prog=f'mmdet-asap benchmark {command}', description=f'Measure {_COMMANDS[command]}.'
    )
    flag = partial(add_flag, parser)
    _add_shared(parser, flag, command)
    {'fps': _add_fps, 'sweep': _add_sweep, 'nms': _add_nms}[command](parser, flag)
    args = parser.parse_intermixed_args(argv[1:])
    single = 'sweep' if command == 'sweep' else '--compare' if vars(args).get('compare') else None
    single = '--exported' if vars(args).get('exported') else single
    if single == '--exported' and args.gamma is not None:
        parser.error('--gamma cannot change an exported file')
    if single and len(args.configs) > 1:
        parser.error(f'{single} takes one config; give its weights with --checkpoint')
    if vars(args).get('annotations') and not args.images:
        parser.error('--annotations needs --images, the folder of its pictures')
    if any(name.endswith(('.pth', '.pkl')) for name in args.configs):
        parser.error('give weights with --checkpoints, after the configs')
    return command, args


def _add_shared(parser: argparse.ArgumentParser, flag: Callable[..., None], command: str) -> None:
    text = 'files, or names of shipped configs'
    if command == 'fps':
        text += "; with --compare, also a Detectron2 config or a torchvision model's name"
    parser.add_argument('configs', nargs='*', metavar='CONFIG', help=text)
    parser.add_argument(
        '--checkpoints',
        '--checkpoint',
        nargs='+',
        default=[],
        metavar='FILE',
        help='one for each config or one for all; with no config, each picks the default configs '
        'that it fits (default: test_checkpoint)',
    )
    add_data_flags(parser, threads=1 if command == 'nms' else None)
    flag('--max-iter', _count, 8 if command == 'nms' else 100, 'images to use')
    flag('--work-dir', str, 'work_dirs/benchmark', 'where tables and plots go', 'DIR')
    if command != 'nms':
        flag('--log-interval', _count, 50, 'most images between two lines of progress')


def _add_fps(parser: argparse.ArgumentParser, flag: Callable[..., None]) -> None:
    text = 'for the configs that have a gamma or, if none has, for the accelerated ones'
    flag('--gamma', _fraction, None, text, 'G')
    flag('--repeat-num', _count, 1, 'passes over each image')
    flag('--num-warmup', ranged(int, 0), 2, 'untimed runs of each detector')
    mode = parser.add_mutually_exclusive_group()
    text = 'take one config from stock to its fastest, step by step, and give the lines to paste'
    mode.add_argument('--compare', action='store_true', help=text)
    mode.add_argument('--fuse-conv-bn', action='store_true', help='fold batch norm into convs')
    text = "time these files of `mmdet-asap export` beside the config's model, on each runtime"
    mode.add_argument('--exported', nargs='+', metavar='FILE', help=text)
    networks = ['fp32', 'bf16', 'int8']
    text = 'the `network` steps of --compare; with no value, none'
    flag('--networks', str, networks, text, 'NETWORK', nargs='*', choices=networks)
    text = 'COCO annotations of --images, for a Detectron2 or torchvision model'
    flag('--annotations', str, None, text, 'FILE')
    parser.add_argument('--task', choices=['inference'], help="as in MMDetection's benchmark.py")


def _add_sweep(parser: argparse.ArgumentParser, flag: Callable[..., None]) -> None:
    gammas = [tenths / 10 for tenths in range(1, 9)]
    flag('--gammas', _fraction, gammas, 'values of gamma', 'G', nargs='+')
    flag('--kept', _count, [100, 300], "proposals kept, beside the config's own", nargs='*')
    flag('--strided-above', _positive, 20, 'strided placement starts above this many strides', 'S')
    flag('--alphas', _positive, [0.3], "MaxpoolNMS's window sizes", 'A', nargs='*')
    flag('--max-ap-loss', ranged(float, 0), 0.2, 'points of AP to give for speed', 'AP')
    flag('--min-agreement', ranged(float, 0, 100), 95, 'takes its place without labels', 'PERCENT')


def _add_nms(parser: argparse.ArgumentParser, flag: Callable[..., None]) -> None:
    text = f'what to measure, of {", ".join(_PARTS)}'
    flag('--parts', str, list(_NMS_PARTS), text, 'PART', nargs='+', choices=_PARTS)
    flag('--gamma', _fraction, 0.3, "ASAP's gamma", 'G')
    flag('--repeat-num', _count, 5, 'rounds')
    sizes = [10, 100, 1000, 12_000, 100_000]
    flag('--sizes', ranged(int, 2, 1_000_000), sizes, 'boxes in', nargs='+')
    flag('--classes', ranged(int, 2, 20_000), [20, 80, 365, 1203], 'class counts', nargs='+')
    parser.add_argument('--no-peers', action='store_true', help='compare with stock only')


_count, _fraction, _positive = ranged(int, 1), ranged(float, 0, 1), ranged(float, 0.001)
