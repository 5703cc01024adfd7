"""`mmdet-asap setup`: builds what is missing, and reports what is installed."""

import argparse
import platform
from collections.abc import Sequence

from mmdet_asap import __version__
from mmdet_asap.stack import packages


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog='mmdet-asap setup',
        description='Build mmcv if it is missing, compile the ops, and report versions.',
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        '--rebuild-mmcv',
        action='store_true',
        help='replace the installed mmcv with one built for this torch and GPU',
    )
    choice.add_argument(
        '--ops-only',
        action='store_true',
        help='compile the ops alone, which needs torch and a compiler but no MMDetection',
    )
    args = parser.parse_args(argv)
    if args.ops_only:
        packages.require_frameworks(['torch'])
        stack = packages.versions(['torch'])
    else:
        stack = _complete_stack(parser, args.rebuild_mmcv)

    from mmdet_asap.ops.runtime import build, cuda

    build.load()
    report = {
        'mmdet_asap': __version__,
        'Python': platform.python_version(),
        **stack,
        **build.describe(),
        'CUDA kernels': cuda.status(),
    }
    width = max(map(len, report))
    for name, value in report.items():
        print(f'{name:<{width}}  {value}')


def _complete_stack(parser: argparse.ArgumentParser, rebuild_mmcv: bool) -> dict[str, str]:
    """Installs what MMDetection lacks. Returns the versions, and the device that it runs on."""
    packages.require_frameworks()
    packages.ensure_opencv()

    from mmdet_asap.stack.mmcv_build import build_mmcv, mmcv_is_missing

    if rebuild_mmcv or mmcv_is_missing():
        try:
            build_mmcv()
        except KeyboardInterrupt:
            parser.exit(130, '\nInterrupted. Run the same command again: it resumes.\n')
    versions = packages.versions()
    packages.ensure_config_lookup()

    from mmengine.device import get_device

    return {**versions, 'device': packages.mmcv_fault(get_device()) or get_device()}
