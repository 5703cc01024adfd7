"""`mmdet-asap kernels`: checks and times the CUDA kernels, and writes a report."""

import argparse
import sys
from collections.abc import Sequence

from mmdet_asap.errors import InputError
from mmdet_asap.files import check_output, refuse_foreign

_MOST_BOXES = 200_000  # the peers' memory grows with its square
_MARK = r'\A# mmdet-asap kernels\n\n(Every result is|Only the CPU ops|FAILED: |UNFINISHED: )'


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog='mmdet-asap kernels',
        description='Compare each CUDA kernel with the CPU op, and time it against mmcv and '
        'torchvision if they are installed. The report names no user, host or folder.',
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument('--device', default='cuda', help='cuda, cuda:N, or cpu for times alone')
    parser.add_argument('--out', default='work_dirs/kernels.md', help='the report')
    parser.add_argument('--seconds', type=float, default=0.3, help='for each timing')
    parser.add_argument(
        '--boxes', type=int, nargs='*', default=[2000, 20_000, 100_000], help='sizes for NMS'
    )
    args = parser.parse_args(argv)
    if not 0 <= args.seconds <= 60:
        raise InputError(f'--seconds is {args.seconds}: give 0 to 60.')
    if not all(0 < count <= _MOST_BOXES for count in args.boxes):
        raise InputError(f'--boxes has {args.boxes}: give sizes from 1 to {_MOST_BOXES}.')

    from mmdet_asap.measure.kernels.run import Run
    from mmdet_asap.measure.machine import choose_device
    from mmdet_asap.measure.report import printable
    from mmdet_asap.measure.timing import TURN

    refuse_foreign(args.out, _MARK, 'a report of `mmdet-asap kernels`')
    run = Run(
        choose_device(args.device), max(1, round(args.seconds / TURN)), check_output(args.out)
    )
    print(run.everything(args.boxes))
    print(printable(f'Saved {args.out}. Nothing was sent.'))
    if run.failed:
        sys.exit(1)
