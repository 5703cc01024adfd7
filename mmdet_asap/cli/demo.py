"""`mmdet-asap demo`: stock detectors beside ours, on generated scenes with shipped models."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mmdet_asap.errors import InputError
from mmdet_asap.files import make_folder, refuse_foreign
from mmdet_asap.stack.packages import require_stack

_DETECTORS = {
    'Faster R-CNN': 'greedy_faster_rcnn.py',
    'Cascade R-CNN': 'greedy_cascade_rcnn.py',
    'RetinaNet': 'retinanet.py',
}
_PICTURED = 'Cascade R-CNN'
_NOTES = """\
Times are medians in ms of {images} generated scenes, on one CPU thread.
The accelerated two-stage detectors use ASAP-NMS at gamma {gamma:g}.
Full-size layers also gain from network='fp32', 'bf16' or 'int8'. To tune yours:
mmdet-asap tune CONFIG CHECKPOINT --data-root DIR
"""


def main(argv: Sequence[str]) -> None:
    args = _parse(argv)
    picture = make_folder(args.work_dir, '--work-dir') / 'detections.png'

    from mmdet_asap.demo.compare import PICTURE_MARK, compare, print_table, save_picture

    refuse_foreign(picture, PICTURE_MARK, "the demo's picture")
    comparisons = {}
    for name, config in _DETECTORS.items():
        print(f'Running {name}...', flush=True)
        with _one_quiet_thread():
            comparisons[name] = compare(config, images=args.images, gamma=args.gamma)
    print_table(comparisons)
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
    require_stack()

    from mmdet_asap.demo.dataset import SPLITS

    if not 0 <= args.gamma <= 1:
        raise InputError(f'--gamma {args.gamma} is not an IoU. Give a value from 0 to 1.')
    if not 1 <= args.images <= len(SPLITS['val']):
        raise InputError(f'--images {args.images} is out of range. Give 1 to {len(SPLITS["val"])}.')
    return args


@contextmanager
def _one_quiet_thread() -> Iterator[None]:
    """Runs on one thread, as stock NMS does, and logs only warnings."""
    from mmengine import MMLogger

    from mmdet_asap.measure.timing import threads

    logger = MMLogger.get_current_instance()
    level = logger.level
    logger.setLevel('WARNING')
    try:
        with threads(1):
            yield
    finally:
        logger.setLevel(level)
