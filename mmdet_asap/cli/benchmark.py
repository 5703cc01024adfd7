"""`mmdet-asap benchmark`: speed and accuracy against stock, on the user's model and machine."""

import argparse
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from mmdet_asap.cli.run_flags import add_cfg_options, parse_options
from mmdet_asap.errors import InputError
from mmdet_asap.stack import packages

if TYPE_CHECKING:
    from mmdet_asap.measure.inputs import Inputs
    from mmdet_asap.measure.report import Report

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

    from mmdet_asap.measure import machine, timing
    from mmdet_asap.measure.hosts import host_of, literal_options
    from mmdet_asap.measure.inputs import Inputs
    from mmdet_asap.measure.report import Report

    host = _other_host(args, map(host_of, args.configs))
    if not host:
        packages.require_stack()
    inputs = Inputs(
        configs=args.configs,
        checkpoints=args.checkpoints,
        data_root=args.data_root,
        image_folder=args.images,
        options=(literal_options if host else parse_options)(args.cfg_options),
        device=machine.choose_device(args.device),
        max_images=args.max_iter,
        annotations=vars(args).get('annotations'),
    )
    report = Report(command, args.work_dir, _PLOTS.get(command) or args.parts)
    try:
        with timing.threads(args.threads):
            if host:
                _run_other_host(host, args, inputs, report)
            else:
                from mmdet_asap.engine.config_errors import config_errors

                with config_errors(inputs.loaded):
                    report.environment = machine.describe(inputs.device)
                    _run(command, args, inputs, report)
        report.complete = True
    finally:
        if report.tables:
            report.save()
            report.print()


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


def _run_other_host(
    host: str, args: argparse.Namespace, inputs: 'Inputs', report: 'Report'
) -> None:
    from mmdet_asap.measure.fps import other_hosts
    from mmdet_asap.measure.fps.table import Schedule

    schedule = Schedule(args.repeat_num, args.num_warmup, args.log_interval)
    other_hosts.run(host, inputs, report, schedule, gamma=args.gamma, networks=args.networks)


def _run(command: str, args: argparse.Namespace, inputs: 'Inputs', report: 'Report') -> None:
    if command == 'fps':
        from mmdet_asap.measure.fps import run as fps
        from mmdet_asap.measure.fps import steps
        from mmdet_asap.measure.fps.table import Schedule

        schedule = Schedule(args.repeat_num, args.num_warmup, args.log_interval)
        if args.exported:
            from mmdet_asap.measure.fps import exported

            exported.run(inputs, report, schedule, args.exported)
        elif args.compare:
            steps.run(inputs, report, schedule, gamma=args.gamma, networks=args.networks)
        else:
            fps.run(inputs, report, schedule, gamma=args.gamma, fuse=args.fuse_conv_bn)
    elif command == 'sweep':
        from mmdet_asap.measure.sweep import run as sweep
        from mmdet_asap.measure.sweep.advice import Bounds

        grid = sweep.Grid(args.gammas, args.kept, args.strided_above, args.alphas)
        bounds = Bounds(args.max_ap_loss, args.min_agreement)
        sweep.run(inputs, report, grid, bounds, args.log_interval)
    else:
        from mmdet_asap.measure.nms import run as nms

        nms.run(
            inputs,
            report,
            parts=args.parts,
            gamma=args.gamma,
            rounds=args.repeat_num,
            sizes=args.sizes,
            classes=args.classes,
            with_peers=not args.no_peers,
        )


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

    def flag(
        name: str, kind: Any, default: Any, text: str, metavar: str = 'N', **more: Any
    ) -> None:
        shown = ' '.join(map(str, default)) if isinstance(default, list) else default
        text += f' (default: {shown})' if default is not None else ''
        parser.add_argument(name, type=kind, default=default, help=text, metavar=metavar, **more)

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
    data = parser.add_mutually_exclusive_group()
    data.add_argument('--data-root', metavar='DIR', help="replaces the test set's data_root")
    data.add_argument('--images', metavar='DIR', help='a folder of pictures without labels')
    flag('--device', str, None, 'cpu, cuda or cuda:N (default: cuda if there is one)', 'DEVICE')
    threads = 1 if command == 'nms' else None
    text = 'CPU threads' + ('' if threads else " (default: torch's)")
    flag('--threads', _ranged(int, 1, 1024), threads, text)
    flag('--max-iter', _count, 8 if command == 'nms' else 100, 'images to use')
    flag('--work-dir', str, 'work_dirs/benchmark', 'where tables and plots go', 'DIR')
    add_cfg_options(parser)
    if command != 'nms':
        flag('--log-interval', _count, 50, 'most images between two lines of progress')


def _add_fps(parser: argparse.ArgumentParser, flag: Callable[..., None]) -> None:
    text = 'for the configs that have a gamma or, if none has, for the accelerated ones'
    flag('--gamma', _fraction, None, text, 'G')
    flag('--repeat-num', _count, 1, 'passes over each image')
    flag('--num-warmup', _ranged(int, 0), 2, 'untimed runs of each detector')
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
    flag('--max-ap-loss', _ranged(float, 0), 0.2, 'points of AP to give for speed', 'AP')
    flag('--min-agreement', _ranged(float, 0, 100), 95, 'takes its place without labels', 'PERCENT')


def _add_nms(parser: argparse.ArgumentParser, flag: Callable[..., None]) -> None:
    text = f'what to measure, of {", ".join(_PARTS)}'
    flag('--parts', str, list(_NMS_PARTS), text, 'PART', nargs='+', choices=_PARTS)
    flag('--gamma', _fraction, 0.3, "ASAP's gamma", 'G')
    flag('--repeat-num', _count, 5, 'rounds')
    sizes = [10, 100, 1000, 12_000, 100_000]
    flag('--sizes', _ranged(int, 2, 1_000_000), sizes, 'boxes in', nargs='+')
    flag('--classes', _ranged(int, 2, 20_000), [20, 80, 365, 1203], 'class counts', nargs='+')
    parser.add_argument('--no-peers', action='store_true', help='compare with stock only')


def _ranged(kind: Callable[[str], Any], low: float, high: float = 1e9) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            noun = 'whole number' if kind is int else 'number'
            raise argparse.ArgumentTypeError(f'{text!r} is not a {noun} from {low} to {high:,.0f}')
        return value

    return read


_count, _fraction, _positive = _ranged(int, 1), _ranged(float, 0, 1), _ranged(float, 0.001)
