"""`mmdet-asap tune`: finds the fastest config and exported file that keep a detector's accuracy."""

import argparse
import logging
from collections.abc import Sequence
from functools import partial

from mmdet_asap.cli.measuring import add_data_flags, add_flag, measuring, ranged


def main(argv: Sequence[str]) -> None:
    args = _parse(argv)
    with measuring('tune', args, ['speed']) as (inputs, report):
        from mmengine.logging import MMLogger

        from mmdet_asap.measure.tune.run import run

        logger = MMLogger.get_current_instance()
        level = logger.level
        logger.setLevel(logging.ERROR)  # Each candidate would log its parts again.
        try:
            run(inputs, report, args)
        finally:
            logger.setLevel(level)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog='mmdet-asap tune',
        description="Find the fastest config and exported file that keep a detector's accuracy, "
        'on this machine.',
    )
    parser.add_argument('config', help='a config file, or the name of a shipped one')
    parser.add_argument(
        'checkpoint', nargs='?', help="a path or URL (default: the config's test_checkpoint)"
    )
    add_data_flags(parser)
    flag = partial(add_flag, parser)
    flag('--max-ap-loss', ranged(float, 0, 100), 0.3, 'points of box or mask AP to give', 'AP')
    text = 'without labels, the share of confident detections to keep'
    flag('--min-agreement', ranged(float, 0, 100), 95, text, 'PERCENT')
    flag('--minutes', ranged(float, 0, 10_000), 15, 'the time budget', 'M')
    text = "smaller inputs to try, as shares of the config's size, such as 0.8 0.6"
    flag('--scales', ranged(float, 0.1, 1), [], text, 'S', nargs='+')
    formats = ['onnx', 'pt2']
    text = 'the kinds of file to try; with no value, none'
    flag('--formats', str, formats, text, 'FORMAT', nargs='*', choices=formats)
    text = 'as for `export`: the one size that the file takes'
    flag('--size', ranged(int, 1, 8192), None, text, ('H', 'W'), nargs=2)
    flag('--max-iter', ranged(int, 1), 5000, 'the most pictures to use')
    flag('--work-dir', str, 'work_dirs/tune', 'where the results go', 'DIR')
    args = parser.parse_intermixed_args(argv)
    args.configs, args.checkpoints = [args.config], [args.checkpoint] if args.checkpoint else []
    args.size = args.size and tuple(args.size)
    return args
