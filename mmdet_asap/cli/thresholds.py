"""`mmdet-asap thresholds`: chooses a score threshold for each class."""

import argparse
import os
from collections.abc import Sequence
from typing import Any


def main(argv: Sequence[str]) -> None:
    args = _parse(argv)

    from mmdet_asap.measure.thresholds.report import report_thresholds

    report_thresholds(
        args.detections,
        args.annotations,
        args.work_dir,
        precision=args.precision,
        iou=args.iou,
        least_objects=args.min_objects,
        classes=args.classes,
    )


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog='mmdet-asap thresholds',
        description="Find each class's score threshold for the best F1, or for a precision.",
    )
    path: Any = os.path.expanduser
    add = parser.add_argument
    add('--detections', required=True, help='COCO results, plain or gzipped')
    add('--annotations', required=True, help='COCO annotations of the same images')
    add('--precision', type=float, metavar='P', help='find the most objects at this precision')
    add('--iou', type=float, default=0.5, help='the IoU of a right detection (default: 0.5)')
    add('--min-objects', type=int, default=20, metavar='N', help='for a threshold of its own (20)')
    add('--classes', nargs='+', metavar='NAME', help="the detector's, in its order")
    add('--work-dir', type=path, default='work_dirs/thresholds', help='default: %(default)s')
    args = parser.parse_args(argv)
    if args.precision is not None and not 0 < args.precision <= 1:
        parser.error('--precision takes a share above 0 and up to 1, such as 0.9')
    if not 0.5 <= args.iou < 1:
        parser.error('--iou takes a number from 0.5 to below 1')
    return args
