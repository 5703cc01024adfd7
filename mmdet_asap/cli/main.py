"""Reads the name of a subcommand, and runs the module of that name."""

import argparse
import importlib
import io
import logging
import sys
import warnings
from collections.abc import Sequence

from mmdet_asap import __version__
from mmdet_asap.cli.exits import one_line_errors

_COMMANDS = {
    'setup': 'build what is missing, and report versions',
    'demo': 'compare greedy NMS with ASAP-NMS on generated scenes',
    'predict': 'detect in a picture, a folder or a video',
    'test': 'evaluate a detector',
    'train': 'train a detector',
    'explain': 'show what is accelerated in a model, and why not more',
    'export': 'write a detector as one .pt2 or .onnx file',
    'tune': "find a detector's fastest config and file on this machine",
    'benchmark': 'measure speed and accuracy against stock',
    'kernels': 'check and time the CUDA kernels, and write a report',
    'rescore': 'train or apply a contextual rescorer',
    'thresholds': 'choose a score threshold for each class',
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog='mmdet-asap',
        usage='%(prog)s [--version] COMMAND ...',
        description='commands:\n' + '\n'.join(f'  {k:<12}{v}' for k, v in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument('--version', action='version', version=f'%(prog)s {__version__}')
    parser.add_argument('command', choices=_COMMANDS, metavar='COMMAND', help='each takes --help')
    command = parser.parse_args(argv[:1]).command
    # mmengine sets this off at every `mmdet::` config, and a user can do nothing about it.
    warnings.filterwarnings('ignore', 'pkg_resources is deprecated')
    warnings.filterwarnings('ignore', '.?torch.(cuda.amp.autocast|meshgrid)')  # mmdet's own calls
    logging.raiseExceptions = False  # On a full disk, each line of a log would add a traceback.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors='backslashreplace')  # for names that a locale lacks
    with one_line_errors():
        importlib.import_module(f'mmdet_asap.cli.{command}').main(argv[1:])
