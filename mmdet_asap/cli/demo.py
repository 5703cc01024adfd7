"""`mmdet-asap demo`: stock detectors beside ours, on generated scenes with shipped models."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mmdet_asap.errors import InputError
from mmdet_asap.files import make_folder

if TYPE_CHECKING:
    from mmdet_asap.demo.compare import Comparison, Outcome

_DETECTORS = {
    'Faster R-CNN': ('greedy_faster_rcnn.py', 'asap_faster_rcnn.py'),
    'Cascade R-CNN': ('greedy_cascade_rcnn.py', 'asap_cascade_rcnn.py'),
    'RetinaNet': ('retinanet.py', 'fast_retinanet.py'),
}
_PICTURED = 'Cascade R-CNN'
_NOTES = """\
Times are medians in ms of {images} generated scenes, on one CPU thread.
stock        MMDetection as it is
ours         our stages: proposals (ASAP-NMS, gamma {gamma:g}), RoI pooling, final NMS
Proposals run from the RPN's raw maps to its boxes. RetinaNet has no RPN:
there they run from its raw maps to its detections, with exact NMS.
"""


def main(argv: Sequence[str]) -> None:
    args = _parse(argv)
    picture = make_folder(args.work_dir, '--work-dir') / 'detections.png'

    from mmdet_asap.demo.compare import compare
    from mmdet_asap.demo.picture import save_picture

    comparisons = {}
    for name, (stock, fast) in _DETECTORS.items():
        print(f'Running {name}...', flush=True)
        gamma = args.gamma if fast.startswith('asap_') else None
        with _one_quiet_thread():
            comparisons[name] = compare(stock, fast, images=args.images, gamma=gamma)
    _print_table(comparisons)
    print(_NOTES.format(images=args.images, gamma=args.gamma))
    save_picture(comparisons[_PICTURED], _PICTURED, picture)
    print(f'Saved a picture of the detections to {picture}')


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog='mmdet-asap demo',
        description='Compare stock detectors with ours on generated scenes. Needs no download.',
    )
    parser.add_argument(
        '--gamma',
        type=float,
        default=0.3,
        help='the least anchor IoU at which proposals compete; 0 is greedy (default: %(default)s)',
    )
    parser.add_argument(
        '--images', type=int, default=50, metavar='N', help='scenes to run (default: %(default)s)'
    )
    parser.add_argument(
        '--work-dir',
        default='work_dirs/demo',
        metavar='DIR',
        help='where the picture goes (default: %(default)s)',
    )
    args = parser.parse_args(argv)

    from mmdet_asap.demo.dataset import SPLITS

    if not 0 <= args.gamma <= 1:
        raise InputError(f'--gamma {args.gamma} is not an IoU. Give a value from 0 to 1.')
    if not 1 <= args.images <= len(SPLITS['val']):
        raise InputError(f'--images {args.images} is out of range. Give 1 to {len(SPLITS["val"])}.')
    return args


@contextmanager
def _one_quiet_thread() -> Iterator[None]:
    """Stock NMS uses one thread, so ours gets no more. Warnings are still logged."""
    from mmengine import MMLogger

    from mmdet_asap.analysis.timing import threads

    logger = MMLogger.get_current_instance()
    level = logger.level
    logger.setLevel('WARNING')
    try:
        with threads(1):
            yield
    finally:
        logger.setLevel(level)


def _print_table(comparisons: dict[str, 'Comparison']) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table('Detector', 'Run', box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for heading in ('mAP', 'Proposals', 'RoI pooling', 'Whole model'):
        table.add_column(heading, justify='right')
    for name, comparison in comparisons.items():
        stock = comparison.stock
        runs = {'stock': stock, 'ours': comparison.fast}
        for run, outcome in runs.items():
            table.add_row(name, run, f'{outcome.ap:.1f}', *_times(outcome, stock))
    Console().print(table)


def _times(outcome: 'Outcome', stock: 'Outcome') -> Iterator[str]:
    for key, digits in (('stage_ms', 2), ('pooling_ms', 2), ('model_ms', 1)):
        ms, before = getattr(outcome, key), getattr(stock, key)
        if not ms:
            yield ''
        else:
            gain = '' if outcome is stock else f'{before / ms:.1f}x'
            yield f'{ms:.{digits}f} {gain:>5}'
