"""The flags and the set-up that `benchmark` and `tune` share."""

import argparse
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from mmdet_asap.cli.run_flags import add_cfg_options, parse_options
from mmdet_asap.stack.packages import require_stack

if TYPE_CHECKING:
    from mmdet_asap.measure.report import Report
    from mmdet_asap.measure.subjects import Inputs


@contextmanager
def measuring(
    name: str, args: argparse.Namespace, plots: Iterable[str]
) -> Iterator[tuple['Inputs', 'Report']]:
    """Sets the threads for the block, and saves and prints its report, however it ends."""
    if not (host := vars(args).get('host')):
        require_stack()

    import torch

    from mmdet_asap.measure import machine, timing
    from mmdet_asap.measure.hosts import literal_options
    from mmdet_asap.measure.report import Report
    from mmdet_asap.measure.subjects import Inputs

    inputs = Inputs(
        configs=args.configs,
        checkpoints=args.checkpoints,
        data_root=args.data_root,
        image_folder=args.images,
        options=(literal_options if host else parse_options)(args.cfg_options),
        device=machine.choose_device(args.device),
        max_images=args.max_iter,
        rounds=vars(args).get('repeat_num', 1),
        warm_up=vars(args).get('num_warmup', 1),
        log_interval=vars(args).get('log_interval', 50),
    )
    report = Report(name, args.work_dir, plots)
    try:
        with timing.threads(args.threads), torch.no_grad(), ExitStack() as stack:
            if not host:
                from mmdet_asap.engine.config_errors import config_errors

                stack.enter_context(config_errors(inputs.loaded))
                report.environment = machine.describe(inputs.device)
            yield inputs, report
        report.complete = True
    finally:
        if report.tables:
            report.save()
            report.print()


def add_data_flags(parser: argparse.ArgumentParser, threads: int | None = None) -> None:
    data = parser.add_mutually_exclusive_group()
    data.add_argument('--data-root', metavar='DIR', help="replaces the test set's data_root")
    data.add_argument('--images', metavar='DIR', help='a folder of pictures without labels')
    text = 'cpu, cuda or cuda:N (default: cuda if there is one)'
    add_flag(parser, '--device', str, None, text, 'DEVICE')
    text = 'CPU threads' + ('' if threads else " (default: torch's)")
    add_flag(parser, '--threads', ranged(int, 1, 1024), threads, text)
    add_cfg_options(parser)


def add_flag(
    parser: argparse.ArgumentParser,
    name: str,
    kind: Any,
    default: Any,
    text: str,
    metavar: Any = 'N',
    **more: Any,
) -> None:
    """Adds a flag whose help ends with its default."""
    shown = ' '.join(map(str, default)) if isinstance(default, list) else default
    text += f' (default: {shown})' if shown not in (None, '') else ''
    parser.add_argument(name, type=kind, default=default, help=text, metavar=metavar, **more)


def ranged(kind: Callable[[str], Any], low: float, high: float = 1e9) -> Callable[[str], Any]:
    """An argparse type for the numbers from `low` to `high`."""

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
